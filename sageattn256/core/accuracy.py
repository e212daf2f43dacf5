"""Attention in float64, and the error measure that every figure uses."""

import math

import torch
from torch import Tensor

_SCORES_AT_ONCE = 1 << 25


def exact_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    is_causal: bool = False,
    sm_scale: float | None = None,
    attn_mask: Tensor | None = None,
    positions: Tensor | None = None,
) -> Tensor:
    """Attention over (batch, heads, tokens, head_dim) tensors, a band of queries at a time.

    Where `q` is a sample of a call's rows, `positions` gives their places for the causal mask.
    """
    batch, heads, queries, head_dim = q.shape
    keys = k.shape[2]
    scale = head_dim**-0.5 if sm_scale is None else sm_scale
    k, v = (x.double().repeat_interleave(heads // max(x.shape[1], 1), 1) for x in (k, v))
    out = q.new_empty((batch, heads, queries, v.shape[-1]), dtype=torch.float64)
    if positions is None:
        positions = torch.arange(queries, device=q.device)
    band = max(1, _SCORES_AT_ONCE // max(1, batch * heads * keys))
    for first in range(0, queries, band):
        rows = slice(first, first + band)
        scores = q[:, :, rows].double() @ k.mT * scale
        if attn_mask is not None:
            mask = attn_mask.expand(batch, heads, queries, keys)[:, :, rows]
            is_bool = mask.dtype == torch.bool
            scores = scores.masked_fill(~mask, -math.inf) if is_bool else scores + mask
        if is_causal:
            later = torch.arange(keys, device=q.device) > positions[rows, None]
            scores = scores.masked_fill(later, -math.inf)
        fully_masked = (scores == -math.inf).all(-1, keepdim=True)
        out[:, :, rows] = scores.softmax(-1).masked_fill(fully_masked, 0) @ v
    return out


def relative_error(out: Tensor, expected: Tensor) -> float:
    """The L2 error as a fraction of the expected norm; absolute where that is zero."""
    expected = expected.double()
    return float((out.double() - expected).norm() / (expected.norm() or 1))
