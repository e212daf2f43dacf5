"""`patch_comfyui`: quantized attention for one ComfyUI model."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...core.recipe import Precision
from ...profile import NOT_TUNED, Profile, as_profile
from ...router import Router
from ...router.stats import LEFT, Stats
from ...router.steps import Steps, check_density
from .call import HostCall
from .forward import Forward
from .hooks import OUTSIDE, REPLACED, STOPPED, attach
from .layers import DENOISER, Blocks
from .profiles import ByName, ByOrder, matcher
from .report import HOST, summary
from .text import describe_text

logger = logging.getLogger("sageattn256")

CHOSEN_BLOCK = "in exact_blocks"
UNKNOWN_STEP = "the sampler does not tell the step"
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
        sageattn_options: `backend`, `qk_dtype`, `pv_dtype` and `pv_accum_dtype` of `sageattn`.
    """
    steps = Steps(exact_first_steps, exact_last_steps, dense_first_steps)
    density = check_density(density)
    router = Router(always=always, strict=False, stats=Stats(HOST), **sageattn_options)
    network = model.get_model_object(DENOISER)
    layers = None
    if profile is not None:
        router.refuse_precision_options()
        layers = matcher(as_profile(profile), denoiser, network)
    elif denoiser is not None:
        raise ValueError(
            f"denoiser={denoiser!r} names a part of a profile, but there is no profile"
        )
    if layers is not None and layers.profile.densities and density is not None:
        raise ValueError(
            f"the profile gives its layers densities, so density={density} would do nothing;"
            " pass one or the other"
        )
    blocks = Blocks(exact_blocks, network)
    return attach(model, _Quantizer(router, steps, blocks, density, layers, on_sampled, on_report))


@dataclass
class _Quantizer:
    router: Router
    steps: Steps
    exact_blocks: Blocks
    density: float | None
    profile: ByName | ByOrder | None
    on_sampled: Callable[[Stats], object] | None
    on_report: Callable[[str], object] | None
    density_note: str | None = None

    def start(self) -> None:
        self.router.stats, self.density_note = Stats(HOST), None
        if self.steps.dense_first_steps is not None:
            self.density_note = "No density is set, so dense_first_steps does nothing"

    def attend(self, call: HostCall, forward: Forward | None) -> Tensor:
        layer = OUTSIDE if forward is None else forward.layer
        keep_exact = self._asked_exact(forward)
        leave = FULL_PRECISION if call.wants_full_precision else None
        precision: Precision | None = None
        density: float | None = self.density
        if self.profile is not None:
            heads, head_dim = call.q.size(-3), call.q.size(-1)
            tuned = None if forward is None else self.profile.layer(forward, heads, head_dim)
            if tuned is None:
                leave = leave or NOT_TUNED
            else:
                precision, chosen_exact = self.profile.profile.choice(tuned)
                keep_exact = keep_exact or chosen_exact
                density = self.profile.profile.densities.get(tuned, density)
        if leave is not None and keep_exact is None:
            self.miss(layer, leave)
            return call.leave()

        out = self.router.attend(
            call.q,
            call.k,
            call.v,
            call.mask,
            scale=call.scale,
            enable_gqa=call.enable_gqa,
            layer=layer,
            precision=precision,
            keep_exact=keep_exact,
            rival=call.rival(),
            **({} if density is None else self._sparsity(density, forward)),
        )
        if out is not None:
            return call.output(out)
        return call.leave() if keep_exact is None else call.exact()

    def _asked_exact(self, forward: Forward | None) -> str | None:
        if forward is None:  # any call may be one of those that were asked for
            return UNKNOWN_STEP if self.steps.any_exact or self.exact_blocks else None
        if self.steps.any_exact:
            reason = UNKNOWN_STEP if forward.step is None else self.steps.why_exact(*forward.step)
            if reason is not None:
                return reason
        return CHOSEN_BLOCK if forward.layer in self.exact_blocks else None

    def _sparsity(self, density: float, forward: Forward | None) -> dict[str, Any]:
        if forward is None or (forward.step is None and self.steps.dense_first_steps != 0):
            self.density_note = f"No density: {UNKNOWN_STEP}"
            return {}
        if forward.step is not None and self.steps.is_dense(*forward.step):
            self.density_note = "No density: every step was a dense one"  # until a later one is not
            return {}
        self.density_note = describe_text(forward.denoiser, forward.text)
        return {"density": density, "dense_tokens": forward.text}

    def miss(self, layer: str, reason: str) -> None:
        self.router.stats.count(layer, LEFT, reason)

    def end_forward(self, forward: Forward) -> None:
        if self.profile is not None:
            self.profile.end_forward(forward)

    def finish(self, obstacle: str | None) -> None:
        stats = self.router.stats
        warnings = [text for text in (obstacle, self.profile and self.profile.warning) if text]
        notes = [self.density_note] if self.density_note else []
        if obstacle is None:
            logger.info("[sageattn256] %s", "\n".join([str(stats), *notes]))
        for warning in warnings:
            logger.warning("[sageattn256] %s", warning)
        if self.on_report is not None:
            self.on_report("\n".join(warnings if obstacle else [summary(stats), *notes, *warnings]))
        if self.on_sampled is not None and obstacle not in (REPLACED, STOPPED):
            self.on_sampled(stats)
