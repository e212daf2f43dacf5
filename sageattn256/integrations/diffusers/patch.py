"""`patch_diffusers`: quantized attention in a pipeline's denoisers."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ...profile import Profile, as_profile
from ...router import Router
from ...stats import Stats
from ..steps import Steps
from . import parallel
from .clock import Clock, argument_reader
from .hooks import Interception, denoisers
from .layer import Layer

UNKNOWN_STEP = "the scheduler does not tell the step"


class Patch(Interception):
    """What `patch_diffusers` returns: `stats`, `undo()`, and a context manager that undoes."""

    def __init__(self, pipe: Any, router: Router, profile: Profile | None, steps: Steps) -> None:
        layers: dict[str, Layer] = {}
        self.stats: Stats = router.stats
        super().__init__(pipe, lambda name: layers.setdefault(name, Layer(name, router, profile)))
        self._release = parallel.install()
        if steps.any_exact:
            clock = Clock(pipe)
            for name, denoiser in denoisers(pipe).items():
                own = [layer for path, layer in layers.items() if path.split(".")[0] == name]
                layers[name].begin = _step_setter(denoiser, own, clock, steps)

    def undo(self) -> None:
        super().undo()
        self._release()
        self.stats.retire()


def _step_setter(
    denoiser: nn.Module, layers: list[Layer], clock: Clock, steps: Steps
) -> Callable[[Any, Any], None]:
    timestep = argument_reader(denoiser, "timestep")

    @torch._disable_dynamo  # a graph that held the step's number would serve that step alone
    def begin(args: Any, kwargs: Any) -> None:
        now = clock.read(timestep(args, kwargs))
        why_exact = UNKNOWN_STEP if now is None else steps.why_exact(*now)
        for layer in layers:
            layer.enter_step(why_exact)

    return begin


def patch_diffusers(
    pipe: Any,
    *,
    always: bool = False,
    strict: bool = False,
    profile: Profile | str | os.PathLike[str] | None = None,
    exact_first_steps: int = 0,
    exact_last_steps: int = 0,
    **sageattn_options: str | None,
) -> Patch:
    """Quantize attention in the denoisers of `pipe`, a diffusers pipeline or a bare module.

    A call runs quantized where that is supported and faster, and in torch's attention otherwise.

    Args:
        always: quantize also where torch is faster, as on a CPU or with few tokens.
        strict: raise UnsupportedError for a call that cannot be quantized.
        profile: each layer's precision from `tune`, or the path of a saved one.
        exact_first_steps, exact_last_steps: steps of each generation that stay exact.
        sageattn_options: `backend`, `qk_dtype`, `pv_dtype` and `pv_accum_dtype` of `sageattn`.
    """
    router = Router(always=always, strict=strict, stats=Stats(), **sageattn_options)
    steps = Steps(exact_first_steps, exact_last_steps)
    if steps.any_exact and getattr(pipe, "scheduler", None) is None:
        raise ValueError(
            f"exact_first_steps={exact_first_steps} and exact_last_steps={exact_last_steps} need a"
            f" pipeline, whose scheduler tells the step; got a {type(pipe).__name__} without one"
        )
    if profile is not None:
        router.refuse_precision_options()
        profile = as_profile(profile)
        profile.check(denoisers(pipe))
    return Patch(pipe, router, profile, steps)
