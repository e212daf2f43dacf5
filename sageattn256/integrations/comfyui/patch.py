"""`patch_comfyui`: quantized attention for one ComfyUI model."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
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
from .hooks import OUTSIDE, REPLACED, STOPPED, attach
from .layers import DENOISER
from .profiles import ByName, ByOrder, matcher
from .report import summary
from .text import text_note

logger = logging.getLogger("sageattn256")

FULL_PRECISION = "the model asks for full precision"


def patch_comfyui(
    model: Any,
    *,
    always: bool = False,
    exact_first_steps: int = 0,
    exact_last_steps: int = 0,
    exact_blocks: str = "",
    density: float | None = None,
    dense_first_steps: int | None = None,
    profile: Profile | str | os.PathLike[str] | None = None,
    denoiser: str | None = None,
    on_sampled: Callable[[Stats], object] | None = None,
    on_report: Callable[[str], object] | None = None,
    **sageattn_options: str | None,
) -> Any:
    """A clone of `model`, a ComfyUI ModelPatcher, with quantized attention.

    Args:
        always: quantize also where ComfyUI's own attention is faster.
        exact_first_steps, exact_last_steps: steps of each sampling that stay exact.
        exact_blocks: blocks that stay exact, as in "0, 47-49" or "single_blocks.3".
        density: as in `sageattn`, for the calls that it makes faster. Text tokens stay dense.
        dense_first_steps: steps of each sampling without a density. None is the first fifth.
        profile: each layer's precision from tuning, or the path of a saved one.
        denoiser: which of the profile's models this is, if it has several.
        on_sampled: is given the counts of each sampling when it ends. They are logged as well.
        on_report: is given a few lines of plain text about each sampling, warnings included.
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
    policy = Policy(steps, blocks, profile, density, **flags, **sageattn_options)
    layers = None if profile is None else matcher(profile, denoiser, network)
    return attach(model, _Quantizer(policy, layers, on_sampled, on_report, Stats(HOST)))


@dataclass
class _Quantizer:
    policy: Policy
    profile: ByName | ByOrder | None
    on_sampled: Callable[[Stats], object] | None
    on_report: Callable[[str], object] | None
    stats: Stats  # of the latest sampling
    density_note: str | None = None

    def start(self) -> None:
        self.stats, self.density_note = Stats(HOST), None
        if self.policy.steps.dense_first_steps is not None and not self.policy.sparse:
            self.density_note = "No density is set, so dense_first_steps does nothing"

    def attend(self, call: HostCall, forward: Forward | None) -> Tensor:
        layer = OUTSIDE if forward is None else forward.layer
        request = self._request(call, layer, forward)
        leave = FULL_PRECISION if call.wants_full_precision else None
        if request.keep_exact == NOT_TUNED or (leave and request.keep_exact is None):
            self.miss(layer, leave or NOT_TUNED)
            return call.leave()
        caller = Caller(request, layer, self.stats)
        keywords: dict[str, Any] = {"scale": call.scale, "enable_gqa": call.enable_gqa}
        out = attend(caller, call.baseline(), call.q, call.k, call.v, call.mask, **keywords)
        if out is not None:
            return call.output(out)
        return call.leave() if request.keep_exact is None else call.exact()

    def _request(self, call: HostCall, layer: str, forward: Forward | None) -> Request:
        policy = self.policy
        # Finding the step waits for the GPU.
        step = forward.step if forward and (policy.steps.any_exact or policy.sparse) else None
        phase, tokens, tuned = policy.steps.phase(step), NO_TOKENS, None
        if forward is None:  # neither the layer nor the text is known
            phase = DENSE if phase == ORDINARY else phase
            if policy.exact_blocks:
                return Request(keep_exact=CHOSEN_BLOCK)
        elif self.profile is not None:
            tuned = self.profile.layer(forward, call.q.size(-3), call.q.size(-1))
        if policy.sparse and forward is not None and phase == ORDINARY:
            self.density_note = text_note(forward.denoiser, forward.text)
            tokens = NO_TOKENS if forward.text is None else (forward.text.start, forward.text.stop)
        elif policy.sparse and step is None:
            self.density_note = f"No density: {UNKNOWN_STEP}"
        elif policy.sparse:  # until a later step is an ordinary one
            self.density_note = self.density_note or "No density: every step was dense or exact"
        return policy.request(layer, phase, tokens, in_profile=tuned or "")

    def miss(self, layer: str, reason: str) -> None:
        self.stats.add(layer, Outcome((), 0, LEFT, reason))

    def end_forward(self, forward: Forward) -> None:
        if self.profile is not None:
            self.profile.end_forward(forward)

    def finish(self, failure: str | None) -> None:
        stats = self.stats
        warnings = [text for text in (failure, self.profile and self.profile.warning) if text]
        notes = [self.density_note] if self.density_note else []
        if failure is None:
            logger.info("[sageattn256] %s", "\n".join([str(stats), *notes]))
        for warning in warnings:
            logger.warning("[sageattn256] %s", warning)
        if self.on_report is not None:
            self.on_report("\n".join(warnings if failure else [summary(stats), *notes, *warnings]))
        if self.on_sampled is not None and failure not in (REPLACED, STOPPED):
            self.on_sampled(stats)
