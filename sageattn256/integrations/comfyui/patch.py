"""`patch_comfyui`: quantized attention for one ComfyUI model."""

import logging
import os
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...profile import NOT_TUNED, Profile, as_profile
from ...router import Caller, attend
from ...router.blocks import Blocks
from ...router.policy import CHOSEN_BLOCK, Policy
from ...router.request import NO_TOKENS, Request
from ...router.stats import LEFT, Outcome, Stats
from ...router.steps import DENSE, ORDINARY, UNKNOWN_STEP, Steps
from .call import HOST, HostCall
from .forward import Forward
from .hooks import NO_CALLS, NO_FORWARD, OUTSIDE, TAKEN, attach
from .layers import DENOISER
from .profiles import ByName, ByOrder, matcher
from .report import Sampling, describe, sparsity
from .text import text_note

logger = logging.getLogger("sageattn256")

IDLE = "Neither density nor max_error is set, so dense_first_steps does nothing"
DISPLACED = (
    "Exact calls ran torch's attention in place of the checkpoint's preferred one."
    " That may cost time, which the gain leaves out."
)


def patch_comfyui(
    model: Any,
    *,
    always: bool = False,
    exact_first_steps: int = 0,
    exact_last_steps: int = 0,
    exact_blocks: str = "",
    density: float | None = None,
    max_error: float | None = None,
    dense_first_steps: int | None = None,
    profile: Profile | str | os.PathLike[str] | None = None,
    denoiser: str | None = None,
    on_sampled: Callable[[Stats], object] | None = None,
    on_report: Callable[[str], object] | None = None,
    on_finished: Callable[[Sampling], object] | None = None,
    **sageattn_options: str | None,
) -> Any:
    """A clone of `model`, a ComfyUI ModelPatcher, with quantized attention.

    Args:
        always: quantize also where ComfyUI's own attention is faster.
        exact_first_steps, exact_last_steps: steps of each sampling that stay exact.
        exact_blocks: blocks that stay exact, as in "0, 47-49" or "single_blocks.3".
        density: as in `sageattn`, for the calls that it makes faster. Text tokens stay dense.
        max_error: as in `sageattn`, in place of a density.
        dense_first_steps: steps of each sampling that are not sparse. None is the first fifth.
        profile: each layer's precision from tuning, or the path of a saved one.
        denoiser: which of the profile's models this is, if it has several.
        on_sampled: is given the counts of each sampling when it ends. They are logged as well.
        on_report: is given a few lines of plain text about each sampling, warnings included.
        on_finished: is given each sampling's record. `describe` makes one report of several.
        sageattn_options: `backend`, `qk_dtype`, `pv_dtype`, `pv_accum_dtype` and `softmax` of
            `sageattn`. A call that cannot have the linear softmax gets the exact one.
    """
    network = model.get_model_object(DENOISER)
    if profile is None and denoiser is not None:
        raise ValueError(
            f"denoiser={denoiser!r} names a part of a profile, but there is no profile"
        )
    profile = None if profile is None else as_profile(profile)
    steps = Steps(exact_first_steps, exact_last_steps, dense_first_steps)
    blocks = Blocks(exact_blocks, {DENOISER: network})
    flags = {"always": always, "strict": False, "train": False}
    density = None if density == 1 else density  # off, also beside a profile or a budget
    policy = Policy(steps, blocks, profile, density, max_error, **flags, **sageattn_options)
    layers = None if profile is None else matcher(profile, denoiser, network)

    def finished(sampling: Sampling, stats: Stats) -> None:
        if on_finished is not None:
            on_finished(sampling)
        if on_report is not None:
            on_report(describe([sampling]))
        if on_sampled is not None and sampling.failure in (None, NO_CALLS, NO_FORWARD):
            on_sampled(stats)

    return attach(model, _Quantizer(policy, layers, finished))


class _Quantizer:
    def __init__(
        self,
        policy: Policy,
        profile: ByName | ByOrder | None,
        finished: Callable[[Sampling, Stats], object],
    ) -> None:
        self._policy, self._profile, self._finished = policy, profile, finished
        self.start()

    def start(self) -> None:
        self._stats = Stats(HOST)
        self._why_dense: str | None = None
        self._text_note: str | None = None
        self._displaced = False

    def attend(self, call: HostCall, forward: Forward | None) -> Tensor:
        layer = OUTSIDE if forward is None else forward.layer
        request = self._request(call, layer, forward)
        exact = request.keep_exact not in (None, NOT_TUNED) and not call.unknown
        if not exact and (reason := call.why_leave or request.keep_exact):
            self.miss(layer, reason)
            return call.leave()
        caller = Caller(request, layer, self._stats, call.gives_up_query)
        keywords: dict[str, Any] = {"scale": call.scale, "enable_gqa": call.enable_gqa}
        out = attend(caller, call.baseline(), call.q, call.k, call.v, call.mask, **keywords)
        if out is not None:
            return call.output(out)
        self._displaced |= exact and call.preferred is not None
        return call.exact() if exact else call.leave()

    def _request(self, call: HostCall, layer: str, forward: Forward | None) -> Request:
        policy = self._policy
        # Finding the step waits for the GPU.
        step = forward.step if forward and (policy.steps.any_exact or policy.sparse) else None
        phase, tokens, tuned = policy.steps.phase(step), NO_TOKENS, None
        if forward is None:  # neither the layer nor the text is known
            phase = DENSE if phase == ORDINARY else phase
            if policy.exact_blocks:
                return Request(keep_exact=CHOSEN_BLOCK)
        elif self._profile is not None:
            tuned = self._profile.layer(forward, call.q.size(-3), call.q.size(-1))
        if policy.sparse and forward is not None and phase == ORDINARY:
            self._text_note = text_note(forward.denoiser, forward.text)
            tokens = NO_TOKENS if forward.text is None else (forward.text.start, forward.text.stop)
        elif policy.sparse:
            self._why_dense = UNKNOWN_STEP if step is None else "every step was dense or exact"
        return policy.request(layer, phase, tokens, in_profile=tuned or "")

    def miss(self, layer: str, reason: str) -> None:
        self._stats.add(layer, Outcome((), 0, LEFT, reason))

    def end_forward(self, forward: Forward) -> None:
        if self._profile is not None:
            self._profile.end_forward(forward)

    def finish(self, failure: str | None) -> None:
        policy, stats = self._policy, self._stats
        idle = policy.steps.dense_first_steps is not None and not policy.sparse
        doubts = IDLE * idle, DISPLACED * self._displaced, self._profile and self._profile.warning
        notes = [text for text in doubts if text]
        # A GPU that has failed cannot be read.
        findings = [] if failure else list(stats.findings().values())
        why_dense = self._why_dense or (TAKEN if policy.sparse else None)
        sampling = Sampling(stats.rows(), findings, failure, notes, why_dense, self._text_note)
        if failure is None:
            logger.info("[sageattn256] %s", "\n".join([str(stats), *sparsity([sampling])]))
        for warning in filter(None, (failure, *notes)):
            logger.warning("[sageattn256] %s", warning)
        self._finished(sampling, stats)
