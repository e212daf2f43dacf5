"""The routing decision, as a pure function."""

from typing import NamedTuple

from . import tables
from .call import Call, Request, Target

SLOWER = "torch is faster at this size"
REFERENCE = "torch is faster than the reference backend"
NO_GPU = "not on an NVIDIA GPU"
BROKEN = "the kernel failed its self-check"

# Quantizing costs accuracy, so it must gain this much.
MARGIN = 1.03


class Timing(NamedTuple):
    """Milliseconds of one call, each way."""

    rival_ms: float
    quantized_ms: float | None  # None if the rival is too quick for any kernel of ours to beat

    def scaled(self, factor: float) -> "Timing":
        return Timing(*(ms and ms * factor for ms in self))  # type: ignore[arg-type]


class Route(NamedTuple):
    """Quantize the call if there is no `reason` to leave it."""

    reason: str | None = None
    refused: bool = False  # it cannot be quantized, as opposed to not being worth it
    guessed: bool = False  # a timing could change this route
    speedup: float = 0.0  # as measured, if it was
    saved_ms: float = 0.0


def decide(
    call: Call, request: Request, target: Target, strict: bool, timing: Timing | None = None
) -> Route:
    """How to run a call. Unless `strict`, one that is not worth quantizing is never refused."""
    if target.obstacle is not None:
        return Route(target.obstacle, refused=True)
    pointless = None if request.always else _why_pointless(call, target)
    if call.obstacle is not None and (strict or pointless is None):
        return Route(call.obstacle, refused=True)
    if pointless is not None or request.always:
        return Route(pointless)

    # A profile's choice was itself timed. It yields only to a timing that shows a clear loss.
    chosen = request.precision is not None
    if timing is None:
        gain = chosen or tables.expects_gain(call, target)
        return Route(None if gain else SLOWER, guessed=target.installed)
    if timing.quantized_ms is None:
        return Route(SLOWER)
    speedup = timing.rival_ms / timing.quantized_ms
    if speedup < (1 / MARGIN if chosen else MARGIN):
        return Route(SLOWER, speedup=speedup)
    return Route(speedup=speedup, saved_ms=timing.rival_ms - timing.quantized_ms)


def _why_pointless(call: Call, target: Target) -> str | None:
    if target.capability is None:
        return REFERENCE if call.device.type == "cuda" else NO_GPU
    return None if tables.WORTH_TIMING.met_by(call) else SLOWER
