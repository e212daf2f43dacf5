"""Finds the route of a new kind of call, alike for eager calls and while one is traced.

The functions marked `trace_time` run on real tensors even during a trace. They take constants only.
"""

import operator
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from ..utils.torch_private import choose_kernel, trace_time
from ..utils.tracing import replaced
from . import measure, run, samples, sdpa
from .decision import Route, Timing, decide, why_dense
from .measure import TORCH, Baseline
from .request import NO_TOKENS, Options, Request, as_dense, with_softmax
from .workload import Target, Workload, find_target, workload_of

MATH_ONLY = "only torch's math kernel is enabled"
_SMALL = {"batch": 1, "kv_heads": 1, "queries": 256, "keys": 256}
# torch's other kernels lay their output out like Q, as ours do.
_LAYOUTS = {SDPBackend.EFFICIENT_ATTENTION.value: "NHD", SDPBackend.MATH.value: "HND"}


def find_route(
    request: Request,
    baseline: Baseline,
    tensors: sdpa.Tensors,
    causal: bool,
    enable_gqa: bool,
    refusal: str | None,
    traced: bool = False,
) -> Route:
    if request.keep_exact is not None:
        return Route(request.keep_exact, settled=True)
    if (reason := sdpa.why_unreadable(tensors)) is not None:
        return Route(reason, refused=True)
    tensors = tensors if refusal else sdpa.autocast(*tensors)
    work = workload_of(tensors, causal, enable_gqa, refusal)
    target = Target(*find_target(work.device, tuple(request.options), request.train))
    route = decide(work, request, target)
    if not route.settled and sdpa.only_math_is_enabled():
        return Route(MATH_ONLY)  # as for second derivatives, which our kernels lack
    if route.reason is not None and not route.guessed:
        return route

    if target.lacks_linear:
        request = with_softmax(request, None)
    heads = 1 if work.heads == work.kv_heads else 2
    small = tuple(replaced(work, heads=heads, head_dim=operator.index(work.head_dim), **_SMALL))
    tried = as_dense(request) if why_dense(work, request, target) else request
    if traced:  # the dense tokens may be symbolic, and a trace cannot raise our errors
        tried = replaced(tried, dense_tokens=NO_TOKENS, strict=False)
    # Before any timing is looked up: torch settles its order of kernels when it first chooses one.
    layout, failure = _torchs_layout(small, request.train), None
    # Symbolic sizes stay with the table, which splits them among few graphs.
    if route.guessed and (not traced or _is_static(work)):
        timed = replaced(tried, max_error=None)
        real = () if traced else (baseline, tensors)
        failure, timing = _timing(tuple(work), _fields(timed), tuple(target), *real)
        route = decide(work, request, target, None if timing is None else Timing(*timing))
    runs_kernels = failure is None and route.reason is None and target.capability is not None
    if runs_kernels and (traced or request.train):
        tried = tried if route.sparse else as_dense(tried)
        failure = _trial(small, _fields(replaced(tried, return_lse=False)))
    return replaced(route, layout=layout) if failure is None else Route(failure, refused=True)


def _fields(request: Request) -> tuple:
    return tuple(replaced(request, options=tuple(request.options)))


def _is_static(work: Workload) -> bool:
    # The compiler has imported this module. Importing it ourselves would take a second.
    is_static = torch.fx.experimental.symbolic_shapes.has_static_value
    sizes = work.batch, work.heads, work.kv_heads, work.queries, work.keys
    return all([is_static(size) for size in sizes])


@trace_time
def _torchs_layout(small: tuple, train: bool) -> str | None:
    """The memory layout of torch's output for such a call, on which a caller's `view` may rely."""

    def ask(work: Workload) -> int:
        *tensors, mask = samples.placeholders(work)
        q, k, v = (torch.empty_like(x, device=work.device, requires_grad=train) for x in tensors)
        return choose_kernel(q, k, v, mask, 0.0, work.causal, enable_gqa=work.heads > 1)

    try:
        return _LAYOUTS.get(run.unrecorded(ask, Workload(*small)))
    except RuntimeError:  # none of torch's enabled kernels takes the call
        return None


@trace_time
def _timing(
    sizes: tuple, fields: tuple, target: tuple, baseline: Baseline = TORCH, tensors: Any = None
) -> tuple[str | None, tuple | None]:
    """Why our kernels failed, or else the call's timing if there is one."""
    work, request = Workload(*sizes), Request(Options(*fields[0]), *fields[1:])
    # What a mask with a row for each query costs depends on its values, which a trace lacks.
    if tensors is None and not work.mask_by_query:
        tensors = run.unrecorded(samples.placeholders, work)
    try:
        timing = measure.find_timing(work, request, Target(*target), baseline, tensors)
    except run.FAILURES as error:
        return run.report_failure(error, request.strict), None
    return None, timing and tuple(timing)


@trace_time
def _trial(small: tuple, fields: tuple) -> str | None:
    request = Request(Options(*fields[0]), *fields[1:])
    try:
        run.unrecorded(run.try_kernels, Workload(*small), request)
    except run.FAILURES as error:
        return run.report_failure(error, request.strict)
    return None
