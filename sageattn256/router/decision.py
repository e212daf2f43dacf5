"""The routing decision, as a pure function."""

from typing import NamedTuple

import torch

from ..backends.features import features_of
from ..utils.tracing import replaced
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
    sparse_ms: float | None = None  # at the density that was asked for

    def scaled(self, factor: float) -> "Timing":
        return Timing(*(ms and ms * factor for ms in self))  # type: ignore[arg-type]


class Route(NamedTuple):
    """Quantize the call if there is no `reason` to leave it."""

    reason: str | None = None
    refused: bool = False  # it cannot be quantized, as opposed to not being worth it
    guessed: bool = False  # a timing could change this route
    speedup: float = 0.0  # as measured, if it was
    saved_ms: float = 0.0
    sparse: bool = False  # at the request's density
    detail: str = ""  # of a quantized call, for the report


def decide(
    call: Call, request: Request, target: Target, strict: bool, timing: Timing | None = None
) -> Route:
    """How to run a call. Unless `strict`, one that is not worth quantizing is never refused."""
    route = _choose(call, request, target, strict, timing)
    if route.reason is not None:
        return route
    detail = f"{target.backend} {target.precision}"
    if route.sparse:
        detail += f", density {request.density}"
    elif request.density is not None:
        detail += f", dense: {why_dense(call, request, target) or 'sparse is no faster'}"
    return replaced(route, detail=detail)


def _choose(
    call: Call, request: Request, target: Target, strict: bool, timing: Timing | None
) -> Route:
    if target.obstacle is not None:
        return Route(target.obstacle, refused=True)
    pointless = None if request.always else _why_pointless(call, target)
    if call.obstacle is not None and (strict or pointless is None):
        return Route(call.obstacle, refused=True)
    if pointless is not None:
        return Route(pointless)
    density = None if why_dense(call, request, target) else request.density
    if request.always:
        return Route(sparse=density is not None)

    # A profile's choice was itself timed. It yields only to a timing that shows a clear loss.
    chosen = request.precision is not None
    if timing is None:
        sparse = density is not None and tables.expects_sparse_gain(call, density)
        gain = chosen or sparse or tables.expects_gain(call, target, request.train)
        return Route(None if gain else SLOWER, guessed=target.installed, sparse=sparse)
    rival_ms, ms, sparse_ms = timing
    if ms is None:
        return Route(SLOWER)
    if sparse_ms is not None and MARGIN * sparse_ms <= min(ms, rival_ms):
        return Route(speedup=rival_ms / sparse_ms, saved_ms=rival_ms - sparse_ms, sparse=True)
    if rival_ms / ms < (1 / MARGIN if chosen else MARGIN):
        return Route(SLOWER, speedup=rival_ms / ms)
    return Route(speedup=rival_ms / ms, saved_ms=rival_ms - ms)


def why_dense(call: Call, request: Request, target: Target) -> str | None:
    """Why a call cannot take the density that is asked for, if one is and it cannot."""
    if request.density is None:
        return None
    if request.return_lse:  # a chunk's queries meet other chunks' keys, which share no order
        return "ring attention"
    if call.queries != call.keys:
        return "not self-attention"
    mask = call.mask
    if call.causal or (mask and (mask.dtype != torch.bool or mask.by_query or mask.by_head)):
        return "a mask other than bool key padding"
    if target.backend and not features_of(target.backend).sparse:
        return f"{target.backend.title()} takes no density"
    return None


def _why_pointless(call: Call, target: Target) -> str | None:
    if target.capability is None:
        return REFERENCE if call.device.type == "cuda" else NO_GPU
    return None if tables.WORTH_TIMING.met_by(call) else SLOWER
