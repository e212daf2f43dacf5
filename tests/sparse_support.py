"""Inputs that sparse attention has something to find in, and a judge for a selection."""

import math

import torch

from sageattn256.core.sparsity import POOL


def clustered(tokens, head_dim=64, *, batch=1, heads=2, kv_heads=None, dtype=torch.bfloat16):
    """HND tokens that lie in no order on a curved sheet, and attend to their neighbours."""
    kv_heads = kv_heads or heads
    place = torch.rand(batch, kv_heads, tokens, 2)

    def waves():
        return (place @ (4 * torch.randn(2, head_dim)) + 7 * torch.rand(head_dim)).cos()

    k, v = waves() * (16 / head_dim**0.25) ** 0.5 * 1.5, waves()
    q = k.repeat_interleave(heads // kv_heads, 1)
    return tuple(
        (x + 0.2 * torch.randn_like(x) + torch.randn(head_dim)).to(dtype) for x in (q, k, v)
    )


def attend_selected(q, k, v, mask, scale, wanted, selection):
    """Attention to the chosen pools and to the pooled keys of the others, in float64."""
    unmasked = torch.ones_like(k[..., :1], dtype=torch.bool) & (True if mask is None else mask.mT)
    k, v, unmasked, order, query_order, pooled_k, pooled_v, bias = (
        x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v, unmasked, *selection[:5])
    )
    rows = selection.chosen.take_along_dim(query_order.argsort()[..., None] // wanted.cta_q, 2)
    in_full = rows.take_along_dim(order.argsort()[:, :, None] // POOL, 3) & unmasked.mT

    k = torch.cat([k.where(unmasked, 0), pooled_k], 2).double()
    v = torch.cat([v.where(unmasked, 0), pooled_v], 2).double()
    logits = q.double() @ k.mT * scale
    logits[..., wanted.keys :] += bias[:, :, None]
    return logits.where(torch.cat([in_full, ~rows], 3), -math.inf).softmax(-1) @ v
