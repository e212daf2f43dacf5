"""`patch_diffusers`: quantized attention in a pipeline's denoisers."""

import os
from collections.abc import Callable
from typing import Any

from torch import nn

from ...profile import Profile, as_profile
from ...router import USUAL, Request, Router
from ...router.stats import Stats
from ...router.steps import Steps, check_density
from ...utils.torch_private import disable_dynamo
from . import parallel
from .clock import Clock, argument_reader
from .hooks import Interception, denoisers
from .layer import Layer, TrainingLayer
from .text import NO_TEXT, Span, text_finder

UNKNOWN_STEP = "the scheduler does not tell the step"


class Patch(Interception):
    """What `patch_diffusers` returns: `stats`, `undo()`, and a context manager that undoes."""

    def __init__(
        self, pipe: Any, stats: Stats, layer_for: Callable[[str], Layer], steps: Steps
    ) -> None:
        layers: dict[str, Layer] = {}
        super().__init__(pipe, lambda name: layers.setdefault(name, layer_for(name)))
        self.stats = stats
        self._release = parallel.install()
        clock = None
        sparse = any(layer.usual.density for layer in layers.values())
        if _has_scheduler(pipe) and (steps.any_exact or (sparse and steps.dense_first_steps != 0)):
            clock = Clock(pipe)
        for name, denoiser in denoisers(pipe).items():
            own = [layer for path, layer in layers.items() if path.split(".")[0] == name]
            find_text = text_finder(denoiser) if sparse else None
            if clock is not None or find_text is not None:
                layers[name].begin = _step_setter(denoiser, own, clock, steps, find_text)

    def undo(self) -> None:
        super().undo()
        self._release()
        self.stats.retire()


def _step_setter(
    denoiser: nn.Module,
    layers: list[Layer],
    clock: Clock | None,
    steps: Steps,
    find_text: Callable[[Any, Any], Span] | None,
) -> Callable[[Any, Any], None]:
    timestep = argument_reader(denoiser, "timestep")

    @disable_dynamo  # a graph that held the step's number would serve that step alone
    def begin(args: Any, kwargs: Any) -> None:
        why_exact, dense = None, False
        if clock is not None and (now := clock.read(timestep(args, kwargs))) is not None:
            why_exact, dense = steps.why_exact(*now), steps.is_dense(*now)
        elif clock is not None:
            why_exact, dense = UNKNOWN_STEP if steps.any_exact else None, True
        text = NO_TEXT if find_text is None else find_text(args, kwargs)
        for layer in layers:
            layer.enter_step(why_exact, dense, text)

    return begin


def _has_scheduler(pipe: Any) -> bool:
    return getattr(pipe, "scheduler", None) is not None


def patch_diffusers(
    pipe: Any,
    *,
    always: bool = False,
    strict: bool = False,
    profile: Profile | str | os.PathLike[str] | None = None,
    exact_first_steps: int = 0,
    exact_last_steps: int = 0,
    density: float | None = None,
    dense_first_steps: int | None = None,
    train: bool = False,
    **sageattn_options: str | None,
) -> Patch:
    """Quantize attention in the denoisers of `pipe`, a diffusers pipeline or a bare module.

    A call runs quantized where that is supported and faster, and in torch's attention otherwise.

    Args:
        always: quantize also where torch is faster, as on a CPU or with few tokens.
        strict: raise UnsupportedError for a call that cannot be quantized.
        profile: each layer's precision from `tune`, or the path of a saved one.
        exact_first_steps, exact_last_steps: steps of each generation that stay exact.
        density: as in `sageattn`, for self-attention where that is faster.
        dense_first_steps: steps of each generation without it; the first fifth by default.
        train: also quantize calls that need gradients, where forward plus backward is faster.
        sageattn_options: `backend`, `qk_dtype`, `pv_dtype` and `pv_accum_dtype` of `sageattn`.
    """
    router = Router(always=always, strict=strict, stats=Stats(), **sageattn_options)
    steps = Steps(exact_first_steps, exact_last_steps, dense_first_steps)
    densities: dict[str, float] = {}
    if profile is not None:
        router.refuse_precision_options()
        profile = as_profile(profile)
        profile.check(denoisers(pipe))
        densities = profile.densities
    _check_together(pipe, steps, density, densities, train)
    for_all = USUAL if density is None else Request(density=check_density(density))

    def layer_for(name: str) -> Layer:
        usual = for_all
        if profile is not None:
            precision, why_exact = profile.choice(name)
            own_density = check_density(densities.get(name, density))
            usual = Request(precision, why_exact, density=own_density)
        return (TrainingLayer if train else Layer)(name, router, usual)

    return Patch(pipe, router.stats, layer_for, steps)


def _check_together(
    pipe: Any, steps: Steps, density: float | None, densities: dict[str, float], train: bool
) -> None:
    """Raise for an argument that would be ignored beside the others."""
    if not isinstance(train, bool):
        raise TypeError(f"train must be True or False, got {train!r}")
    counted = ", ".join(f"{name}={count}" for name, count in vars(steps).items() if count)
    sparse = densities or check_density(density) is not None
    if train and (counted or sparse):
        given = counted or (f"density={density}" if density else "a profile with densities")
        raise ValueError(f"train=True has neither steps nor sparse gradients, got {given}")
    if counted and not _has_scheduler(pipe):
        raise ValueError(
            f"{counted} needs a pipeline, whose scheduler tells the step;"
            f" got a {type(pipe).__name__} without one"
        )
    if density is not None and densities:
        raise ValueError(
            f"the profile sets every layer's density, so density={density} would do nothing;"
            " pass one or the other"
        )
    if steps.dense_first_steps is not None and density is None and not densities:
        raise ValueError(f"dense_first_steps={steps.dense_first_steps} needs a density")
