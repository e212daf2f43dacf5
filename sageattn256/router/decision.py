"""The routing decision, as a pure function."""

from typing import NamedTuple

import torch

from ..backends.features import features_of
from ..utils.tracing import replaced
from . import tables
from .request import Request, count_dense
from .workload import Target, Workload

SLOWER = "torch is faster at this size"
REFERENCE = "torch is faster than the reference backend"
NO_GPU = "not on an NVIDIA GPU"
UNKNOWN_LAYOUT = "text not kept dense: the model's layout is unknown"

# Quantizing costs accuracy, so it must gain this much.
MARGIN = 1.03


class Timing(NamedTuple):
    """Milliseconds of one call, each way."""

    baseline_ms: float
    quantized_ms: float | None = None  # None if the baseline is too quick for our kernels to beat
    sparse_ms: float | None = None  # at the density that was asked for

    def scaled(self, factor: float) -> "Timing":
        return Timing(*(ms and ms * factor for ms in self))  # type: ignore[arg-type]


class Route(NamedTuple):
    """The call is quantized unless there is a `reason` to leave it to the host."""

    reason: str | None = None
    refused: bool = False  # it cannot be quantized, as opposed to not being worth it
    guessed: bool = False  # a timing could change this route
    settled: bool = False  # by the request, the device and the sizes of Q and K alone
    speedup: float = 0.0  # as measured, if it was
    saved_ms: float = 0.0
    sparse: bool = False  # at the request's density, or within its budget
    lacks_linear: bool = False  # as in the target
    detail: str = ""  # of a quantized call, for the report
    layout: str | None = None  # of the output's memory, "HND" or "NHD"; None follows Q's


def decide(work: Workload, request: Request, target: Target, timing: Timing | None = None) -> Route:
    """How to run a call. One that is not worth quantizing is refused only for a strict request."""
    route = _choose(work, request, target, timing)
    if route.reason is not None:
        return route
    detail = f"{target.backend} {target.precision}" + ", exact softmax" * target.lacks_linear
    if route.sparse:
        name = "density" if request.max_error is None else "max_error"
        detail += f", {name} {request.density or request.max_error}"
        detail += f", {UNKNOWN_LAYOUT}" * request.unknown_layout
    elif request.selects():
        otherwise = "too short to gain" if request.density is None else "sparse is no faster"
        detail += f", dense: {why_dense(work, request, target) or otherwise}"
    return replaced(route, detail=detail, lacks_linear=target.lacks_linear)


def _choose(work: Workload, request: Request, target: Target, timing: Timing | None) -> Route:
    if target.refusal is not None:
        return Route(target.refusal, refused=True)
    pointless = None if request.always else _why_pointless(work, target)
    if work.refusal is not None and (request.strict or pointless is None):
        return Route(work.refusal, refused=True)
    if pointless is not None:
        return Route(pointless, settled=not request.strict)
    selects = request.selects() and not why_dense(work, request, target)
    if request.always:
        return Route(sparse=selects)
    sparse = selects and tables.expects_sparse_gain(work, request)
    if sparse and request.max_error is not None:
        return Route(sparse=True)  # its time follows its data, so no timing could answer for it

    # A profile's choice was itself timed. It yields only to a timing that shows a clear loss.
    if timing is None:
        gain = request.tuned or sparse or tables.expects_gain(work, target, request.train)
        return Route(None if gain else SLOWER, guessed=True, sparse=sparse)
    baseline_ms, ms, sparse_ms = timing
    if ms is None:
        return Route(SLOWER)
    if sparse_ms is not None and MARGIN * sparse_ms <= min(ms, baseline_ms):
        return Route(speedup=baseline_ms / sparse_ms, saved_ms=baseline_ms - sparse_ms, sparse=True)
    if baseline_ms / ms < (1 / MARGIN if request.tuned else MARGIN):
        return Route(SLOWER, speedup=baseline_ms / ms)
    return Route(speedup=baseline_ms / ms, saved_ms=baseline_ms - ms)


def why_dense(work: Workload, request: Request, target: Target) -> str | None:
    """Why a call cannot be sparse, if that is asked for and it cannot."""
    if not request.selects():
        return None
    if request.return_lse:  # chunks are merged by their LSE, whose error nothing bounds
        return "ring attention"
    is_cached = work.queries < work.keys and tables.CACHED_PREFIX.met_by(work)
    if work.queries != work.keys and not is_cached:
        return "not self-attention"
    if count_dense(request, work.keys) == work.keys:
        return "all its tokens are dense ones"
    additive = work.mask_dtype not in (None, torch.bool)
    if work.causal or additive or work.mask_by_query or work.mask_by_head:
        return "a mask other than bool key padding"
    if target.backend and not features_of(target.backend).sparse:
        return f"{target.backend.title()} has no sparse attention"
    return None


def _why_pointless(work: Workload, target: Target) -> str | None:
    if target.capability is None:
        return REFERENCE if work.device.type == "cuda" else NO_GPU
    return None if tables.WORTH_TIMING.met_by(work) else SLOWER
