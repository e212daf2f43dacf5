"""A small call that makes a kernel take its self-check now.

Neither a compiled graph nor a backward pass can fall back once it runs.
"""

import torch

from . import sdpa
from .call import Call, Mask, Options, Request, padded
from .decision import Route
from .run import forward_and_backward, quantized

_TOKENS = 256


def arguments(route: Route, call: Call, request: Request, options: Options) -> tuple:
    """For `run`. They are constants, even where the call's sizes are symbolic."""
    mask = None if call.mask is None else tuple(call.mask)
    kind = call.device, call.dtype, padded(call.head_dim), mask, call.causal
    return *kind, request.density if route.sparse else None, request.train, options


def run(
    device: torch.device,
    dtype: torch.dtype,
    head_dim: int,
    mask_fields: tuple | None,
    causal: bool,
    density: float | None,
    train: bool,
    options: Options,
) -> None:
    """Raise SelfCheckError if a kernel of such calls is broken."""

    def attend(tensors: sdpa.Tensors) -> torch.Tensor:
        return quantized(tensors, causal, None, Request(density=density), options)

    with torch.inference_mode(False):
        x, mask = torch.zeros(1, 1, _TOKENS, head_dim, dtype=dtype, device=device), None
        if mask_fields is not None:
            kind = Mask(*mask_fields)
            rows = _TOKENS if kind.by_query else 1
            mask = torch.ones(rows, _TOKENS, dtype=kind.dtype, device=device)
        if train:
            forward_and_backward(attend, (x, x, x, mask))
        else:
            attend((x, x, x, mask))
