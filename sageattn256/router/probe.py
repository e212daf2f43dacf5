"""A small call that makes a kernel take its self-check now.

Neither a compiled graph nor a backward pass can fall back once it runs.
"""

from functools import partial

import torch

from ..errors import SelfCheckError
from ..tracing import trace_time
from .call import Call, Mask, Options, Request, Target, padded
from .decision import BROKEN, Route
from .run import forward_and_backward, quantized, report_broken

_TOKENS = 256


def checked(route: Route, call: Call, request: Request, target: Target, options: Options) -> Route:
    """This route, unless it leads to a kernel that fails."""
    if route.reason is not None or target.capability is None:
        return route
    mask = None if call.mask is None else tuple(call.mask)
    kind = call.device, call.dtype, padded(call.head_dim), mask, call.causal
    density = request.density if route.sparse else None
    broken = _is_broken(*kind, density, request.train, options)
    return Route(BROKEN, refused=True) if broken else route


@trace_time
def _is_broken(
    device: torch.device,
    dtype: torch.dtype,
    head_dim: int,
    mask_fields: tuple | None,
    causal: bool,
    density: float | None,
    train: bool,
    options: Options,
) -> bool:
    attend = partial(
        quantized, causal=causal, scale=None, request=Request(density=density), options=options
    )
    with torch.inference_mode(False):
        x, mask = torch.zeros(1, 1, _TOKENS, head_dim, dtype=dtype, device=device), None
        if mask_fields is not None:
            kind = Mask(*mask_fields)
            rows = _TOKENS if kind.by_query else 1
            mask = torch.ones(rows, _TOKENS, dtype=kind.dtype, device=device)
        try:
            if train:
                forward_and_backward(attend, (x, x, x, mask))
            else:
                attend((x, x, x, mask))
        except SelfCheckError as error:
            report_broken(error)
            return True
    return False
