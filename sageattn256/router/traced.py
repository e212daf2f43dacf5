"""What stands in for a timing while torch.compile traces a call, whose tensors hold no data."""

from functools import partial
from typing import Any

import torch

from ..errors import SelfCheckError
from ..tracing import trace_time
from . import measure
from .call import Call, Mask, Options, Request, Target, padded
from .decision import BROKEN, Route, Timing, decide
from .run import quantized, report_broken

_PROBE_TOKENS = 256


def settle(route: Route, call: Call, request: Request, target: Target, options: Options) -> Route:
    """The route that a graph is to keep.

    A call of fixed sizes is timed on made-up tensors, and shares its answer with eager calls.
    Symbolic sizes stay with the table, which splits them among few graphs.
    """
    mask = None if call.mask is None else tuple(call.mask)
    if route.guessed and _is_static(call):
        fields = (*call[:8], mask, call.causal)
        wishes = request.return_lse, request.density, request.train
        if (timing := _timing(fields, wishes, tuple(target), options)) is not None:
            route = decide(call, request, target, False, Timing(*timing))
    # A graph cannot fall back once it runs, so the kernel has its self-check now.
    if route.reason is None and target.capability is not None:
        head_dim, density = padded(call.head_dim), request.density if route.sparse else None
        if _is_broken(call.device, call.dtype, head_dim, mask, call.causal, density, options):
            return Route(BROKEN, refused=True)
    return route


def _is_static(call: Call) -> bool:
    # The compiler has imported this module. Importing it ourselves would take a second.
    is_static = torch.fx.experimental.symbolic_shapes.has_static_value
    return all([is_static(size) for size in call[2:8]])


@trace_time
def _timing(fields: tuple, wishes: tuple, target: tuple, options: Options) -> Any:
    request = Request(return_lse=wishes[0], density=wishes[1], train=wishes[2])
    call = Call(*fields)
    call = call._replace(mask=call.mask and Mask(*call.mask))
    # What such a mask costs depends on its values, which only an eager call can show.
    unknown = call.mask is not None and call.mask.by_query
    tensors = None if unknown else partial(measure.made_up, call)
    try:
        timing = measure.find_timing(
            call, request, Target(*target), options, measure.TORCH, tensors
        )
    except SelfCheckError as error:
        report_broken(error)
        return None
    return timing and tuple(timing)


@trace_time
def _is_broken(
    device: torch.device,
    dtype: torch.dtype,
    head_dim: int,
    mask: Any,
    causal: bool,
    density: float | None,
    options: Options,
) -> bool:
    x = torch.zeros(1, 1, _PROBE_TOKENS, head_dim, dtype=dtype, device=device)
    if mask is not None:
        kind = Mask(*mask)
        rows = _PROBE_TOKENS if kind.by_query else 1
        mask = torch.ones(rows, _PROBE_TOKENS, dtype=kind.dtype, device=device)
    try:
        quantized((x, x, x, mask), causal, None, Request(density=density), options)
    except SelfCheckError as error:
        report_broken(error)
        return True
    return False
