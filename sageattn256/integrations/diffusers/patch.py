"""`patch_diffusers`: quantized attention in a pipeline's denoisers."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from ...ops.sparse import span_of
from ...profile import Profile, as_profile
from ...router import scope
from ...router.blocks import Blocks
from ...router.policy import Policy
from ...router.request import NO_TOKENS, Span
from ...router.stats import Stats
from ...router.steps import ORDINARY, UNKNOWN_STEP, Step, Steps
from ...utils.torch_private import disable_dynamo, starts_no_graph
from . import parallel
from .clock import running_step, scheduler_reader
from .hooks import Interception
from .models import argument_reader, denoisers
from .text import hides_text, is_split_whole, text_finder

_ADVICE = "keeps attention exact or dense outside `with patch.step(index, count)`"


class Patch(Interception):
    """What `patch_diffusers` returns: `stats`, `step()` and `undo()`. As a context, it undoes."""

    def __init__(self, pipe: Any, policy: Policy, dense_tokens: Span | None) -> None:
        self.stats, self._steps = Stats(), policy.steps
        counted = any(vars(self._steps).values())
        # By default a bare module has no dense steps, unless `step` says where they are.
        by_default = self._steps.dense_first_steps is None and not isinstance(pipe, nn.Module)
        follows_steps = counted or (policy.sparse and by_default)
        self._progress = scope.Progress(self._steps.phase(None) if follows_steps else ORDINARY)
        roots = denoisers(pipe)
        unknown = {name for name in roots if dense_tokens is None and hides_text(roots[name])}

        def layer_for(name: str, module: nn.Module) -> scope.Layer:
            tokens = dense_tokens or NO_TOKENS
            requests = {phase: policy.request(name, phase, tokens) for phase in scope.PHASES}
            if requests[ORDINARY].selects():
                root = name.partition(".")[0]
                requests[ORDINARY] = requests[ORDINARY]._replace(
                    unknown_layout=root in unknown, split_whole=is_split_whole(roots[root])
                )
            arguments = name, self.stats, requests, self._progress
            find_text = text_finder(module) if policy.sparse and dense_tokens is None else None
            if not follows_steps and find_text is None:
                return scope.Layer(*arguments)
            find_phase = self._phase_finder(pipe, module) if follows_steps else None
            return _SteppedLayer(arguments, name in roots, find_phase, find_text)

        super().__init__(pipe, layer_for)
        self._release = parallel.install()

    @contextmanager
    def step(self, index: int, count: int) -> Iterator[None]:
        """Say that this thread is at step `index`, from 0, of `count`, whatever schedulers say."""
        if not (isinstance(index, int) and isinstance(count, int) and 0 <= index < count):
            raise ValueError(
                f"step needs whole numbers, 0 <= index < count; got {index!r}, {count!r}"
            )
        progress = self._progress
        phase, told = progress.phase, progress.told
        try:
            progress.enter(self._steps.phase(Step(index, count)))
            progress.told = True
            yield
        finally:
            progress.enter(phase)
            progress.told = told

    def undo(self) -> None:
        super().undo()
        self._release()
        self.stats.retire()

    def _phase_finder(self, pipe: Any, module: nn.Module) -> Callable[[Any, Any], str]:
        timestep, scheduler = argument_reader(module, "timestep"), scheduler_reader(pipe)
        steps, stats = self._steps, self.stats

        def find(args: Any, kwargs: Any) -> str:
            if (step := running_step(timestep(args, kwargs), scheduler())) is None:
                stats.log_once(UNKNOWN_STEP, warn=True, message=_ADVICE)
            return steps.phase(step)

        return find


class _SteppedLayer(scope.Layer):
    """A denoiser finds each forward pass's phase and text, for the layers within it. So does an
    attention layer that runs eagerly outside any denoiser, as when blocks are called alone."""

    def __init__(
        self,
        arguments: tuple,
        is_denoiser: bool,
        find_phase: Callable[[Any, Any], str] | None,
        find_text: Callable[[Any, Any], Span] | None,
    ) -> None:
        super().__init__(*arguments)
        self._is_denoiser, self._find_phase, self._find_text = is_denoiser, find_phase, find_text

    @starts_no_graph
    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._is_denoiser:
            begins = scope.thread.layer is not self
        else:
            begins = not is_dynamo_compiling() and scope.thread.layer is None
        if not begins or (self._find_text is None and self.progress.told):
            return super().run(function, args, kwargs)
        before = self.progress.phase, scope.thread.text
        try:
            self._begin(args, kwargs)
            return super().run(function, args, kwargs)
        finally:
            self._enter(*before)

    @disable_dynamo  # a graph that held the step would serve that step alone
    def _begin(self, args: Any, kwargs: Any) -> None:
        phase = self.progress.phase
        if self._find_phase is not None and not self.progress.told:
            phase = self._find_phase(args, kwargs)
        self._enter(phase, NO_TOKENS if self._find_text is None else self._find_text(args, kwargs))

    @disable_dynamo
    def _enter(self, phase: str, text: Span) -> None:
        self.progress.enter(phase)
        scope.thread.text = text


def patch_diffusers(
    pipe: Any,
    *,
    always: bool = False,
    strict: bool = False,
    profile: Profile | str | os.PathLike[str] | None = None,
    exact_first_steps: int = 0,
    exact_last_steps: int = 0,
    exact_blocks: str | None = None,
    max_error: float | None = None,
    density: float | None = None,
    dense_first_steps: int | None = None,
    dense_tokens: slice | None = None,
    train: bool = False,
    **sageattn_options: str | None,
) -> Patch:
    """Quantize attention in the denoisers of `pipe`, a diffusers pipeline or a bare module.

    A call runs quantized where that is supported and faster, and in torch's attention otherwise.

    Args:
        always: quantize also where torch is faster, as on a CPU or with few tokens.
        strict: raise for a call that cannot be quantized.
        profile: each layer's precision from `tune`, or the path of a saved one.
        exact_first_steps, exact_last_steps: steps of each generation that stay exact.
        exact_blocks: blocks that stay exact, as in "0, 47-49" or "single_transformer_blocks.3".
        max_error, density: as in `sageattn`, for calls that are long enough to gain.
        dense_first_steps: steps of each generation without them; the first fifth by default.
        dense_tokens: tokens that are computed in full under them; by default a joint
            model's text, audio and references.
        train: also quantize calls that need gradients, where forward plus backward is faster.
        sageattn_options: `backend`, `qk_dtype`, `pv_dtype`, `pv_accum_dtype` and `softmax` of
            `sageattn`. A call that cannot have the linear softmax gets the exact one.
    """
    models = denoisers(pipe)
    if profile is not None:
        profile = as_profile(profile)
    steps = Steps(exact_first_steps, exact_last_steps, dense_first_steps)
    blocks = () if exact_blocks is None else Blocks(exact_blocks, models)
    flags = {"always": always, "strict": strict, "train": train}
    policy = Policy(steps, blocks, profile, density, max_error, **flags, **sageattn_options)
    if profile is not None:
        profile.check(models)
    for name, given in (("dense_first_steps", dense_first_steps), ("dense_tokens", dense_tokens)):
        if given is not None and density is None and not policy.sparse:
            raise ValueError(f"{name}={given} needs a density or a max_error")
    return Patch(pipe, policy, None if dense_tokens is None else span_of(dense_tokens))
