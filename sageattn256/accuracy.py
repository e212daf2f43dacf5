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
) -> Tensor:
    """Attention over (batch, heads, tokens, head_dim) tensors, a band of queries at a time."""
    batch, heads, queries, head_dim = q.shape
    keys = k.shape[2]
    scale = head_dim**-0.5 if sm_scale is None else sm_scale
    k, v = (x.double().repeat_interleave(heads // max(x.shape[1], 1), 1) for x in (k, v))
    out = q.new_empty((batch, heads, queries, v.shape[-1]), dtype=torch.float64)
    band = max(1, _SCORES_AT_ONCE // max(1, batch * heads * keys))
    for first in range(0, queries, band):
        rows = slice(first, first + band)
        scores = q[:, :, rows].double() @ k.mT * scale
        if attn_mask is not None:
            mask = attn_mask.expand(batch, heads, queries, keys)[:, :, rows]
            is_bool = mask.dtype == torch.bool
            scores = scores.masked_fill(~mask, -math.inf) if is_bool else scores + mask
        if is_causal:
            later = scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(first + 1)
            scores = scores.masked_fill(later, -math.inf)
        blind = (scores == -math.inf).all(-1, keepdim=True)
        out[:, :, rows] = scores.softmax(-1).masked_fill(blind, 0) @ v
    return out


def relative_error(out: Tensor, expected: Tensor) -> float:
    """The L2 error as a fraction of the expected norm; absolute where that is zero."""
    expected = expected.double()
    return float((out.double() - expected).norm() / (expected.norm() or 1))
