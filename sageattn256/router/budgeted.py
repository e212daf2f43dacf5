"""A routed call with `max_error`, which tells its caller's `Stats` what it found.

To a compiler its operator is plain attention: the findings are neither an input nor an output.
"""

from typing import Any

import torch
from torch import Tensor

from ..ops import forward, in_place
from ..ops.arguments import SCHEMA, Arguments
from ..utils.tracing import is_recorded
from . import sdpa, stats
from .request import Caller, Options, Request


def attend(
    tensors: sdpa.Tensors, scale: float | None, request: Request, caller: Caller, over_query: bool
) -> Tensor:
    """On 4-D HND tensors. The router gives no budget to a call that is causal or wants its LSE."""
    options: dict[str, Any] = dict(zip(Options._fields, request.options, strict=True))
    call = Arguments(
        *tensors,
        sm_scale=None if scale is None else float(scale),
        max_error=request.max_error,
        dense_start=request.dense_tokens[0],
        dense_stop=request.dense_tokens[1],
        **options,
    )
    token = caller.stats.token if isinstance(caller.stats, stats.Stats) else caller.stats or ""
    if (
        torch.compiler.is_compiling()
        or type(call.q) is not Tensor
        or call.q.is_meta
        or is_recorded()
    ):
        return _operator(token, caller.layer, *call)
    return _run(token, caller.layer, *call, out=call.q if over_query else None)


def _run(token: str, layer: str, *arguments: Any, out: Tensor | None = None) -> Tensor:
    call, counts = Arguments(*arguments), stats.by_token(token)
    found = call.q.new_empty((*call.q.shape[:2], 2), dtype=torch.float32)
    if out is None:
        out, _ = forward.run(call, found=found)
    else:
        in_place.run(call, out, found)
    # A captured graph would go on writing to the totals after they are freed.
    if counts is not None and not forward.is_capturing(out):
        counts.add_found(layer, found)
    return out


def _fake(token: str, layer: str, *arguments: Any) -> Tensor:
    return forward.fake(*arguments)[0]


_NAME = "sageattn256::budgeted_attention"  # it has no derivative
torch.library.define(_NAME, f"(str token, str layer, {SCHEMA}) -> Tensor", tags=forward.TAGS)
torch.library.impl(_NAME, "default", _run)
torch.library.register_fake(_NAME, _fake)
_operator = torch.ops.sageattn256.budgeted_attention.default
