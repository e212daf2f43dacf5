"""What stands in for a timing while torch.compile traces a call, whose tensors hold no data."""

from functools import partial
from typing import Any

import torch

from ..errors import SelfCheckError
from ..utils.torch_private import trace_time
from ..utils.tracing import replaced
from . import measure, probe
from .call import Call, Mask, Options, Request, Target
from .decision import BROKEN, Route, Timing, decide
from .run import report_broken


def settle(route: Route, call: Call, request: Request, target: Target, options: Options) -> Route:
    """The route that a graph is to keep.

    A call of fixed sizes is timed on made-up tensors, and shares its answer with eager calls.
    Symbolic sizes stay with the table, which splits them among few graphs.
    """
    if route.guessed and _is_static(call):
        # Only plain tuples pass into a function that runs at trace time.
        fields = tuple(replaced(call, mask=None if call.mask is None else tuple(call.mask)))
        wishes = request.return_lse, request.density, request.train
        if (timing := _timing(fields, wishes, tuple(target), options)) is not None:
            route = decide(call, request, target, False, Timing(*timing))
    runs_a_kernel = route.reason is None and target.capability is not None
    if runs_a_kernel and _is_broken(probe.arguments(route, call, request, options)):
        return Route(BROKEN, refused=True)
    return route


def _is_static(call: Call) -> bool:
    # The compiler has imported this module. Importing it ourselves would take a second.
    is_static = torch.fx.experimental.symbolic_shapes.has_static_value
    sizes = call.batch, call.heads, call.kv_heads, call.queries, call.keys, call.head_dim
    return all([is_static(size) for size in sizes])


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
def _is_broken(arguments: tuple) -> bool:
    try:
        probe.run(*arguments)
    except SelfCheckError as error:
        report_broken(error)
        return True
    return False
