"""A head's error at every threshold, from a few of its queries that attend exactly.

The kernels take the norms here along a few directions of V, and not along all.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ....core import sparsity
from ....core.sparsity import BINS, PROBES, Sparsity
from .order import Sample, spaced
from .pool import Pools


def probe(
    q: Tensor,
    order: Tensor,
    bounds: Tensor,
    queries: Sample,
    keys: Sample,
    pools: Pools,
    bins: Tensor,
    wanted: Sparsity,
) -> Tensor:
    """For each bin, the relative error if the pools below it are pooled, rounding included."""
    position = spaced(bounds, PROBES).clamp(max=wanted.queries - 1)[..., None]
    q = q.take_along_dim(order[:, :, None, :, None].take_along_dim(position, 3), 3)
    q = q.where((bounds.diff() > 0)[..., None, None], 0)
    bins = bins.take_along_dim(position // wanted.cta_q, 3)

    logits = torch.einsum("bhmqc,bhpkc->bhmqpk", q, pools.k)
    logits = logits.where(pools.unmasked[:, :, None, None, ..., 0], -math.inf)
    lse = logits.logsumexp((-2, -1))[..., None].clamp(min=torch.finfo(q.dtype).min)
    weights, pooled_weights = (logits - lse[..., None]).exp(), (pools.pooled_logits(q) - lse).exp()
    # A last channel of ones carries the sum of the weights.
    v, pooled_v = (pad(x, (0, 1), value=1) for x in (pools.v, pools.pooled_v))
    exact = torch.einsum("bhmqpk,bhpkc->bhmqpc", weights, v)
    changes = pooled_weights[..., None] * pooled_v[:, :, None, None] - exact
    out = exact.sum(-2, keepdim=True)

    bins, rank = bins.long().sort(stable=True)
    changes = pad(changes.take_along_dim(rank[..., None], -2), (0, 0, 1, 0)).cumsum(-2)
    thresholds = torch.arange(BINS, device=q.device).repeat(*bins.shape[:-1], 1)
    sums = out + changes.take_along_dim(torch.searchsorted(bins, thresholds)[..., None], -2)
    sparse, out = sums[..., :-1] / sums[..., -1:].clamp(min=1e-6), out[..., :-1]
    pooling = (sparse - out).square().sum((-3, -1))

    noise = rounding(weights, pools.v, queries, keys, wanted)
    size = out.square().sum((-3, -1)).clamp(min=torch.finfo(q.dtype).tiny)
    return ((pooling + noise) / size + sparsity.ROUNDING_FLOOR**2).sqrt()


def rounding(weights: Tensor, v: Tensor, queries: Sample, keys: Sample, wanted: Sparsity) -> Tensor:
    """The squared error that rounding gives the probes, if it gives each term its own noise."""
    of_q, of_k = (x.tokens.square().mean(-2, keepdim=True) for x in (queries, keys))
    of_q = of_q + (queries.mean / queries.spread).square()  # Q is rounded with its mean
    # Channels are balanced before they are rounded, so it is their products that count.
    spread = (of_q * of_k).sqrt().sum(-1, keepdim=True) * queries.spread * keys.spread
    by_spread, limit = sparsity.LOGIT_NOISE[wanted.precision.qk]
    logit_noise = (by_spread * spread / v.shape[-1] ** 0.5).clamp(max=limit)

    terms = torch.einsum("bhmqpk,bhpk->bhmq", weights.square(), v.square().sum(-1))
    # A logit's noise cancels in a row that has all its weight on one key.
    unpeaked = 1 - weights.square().sum((-2, -1))
    noise = sparsity.term_noise(wanted.precision) ** 2 + logit_noise.square() * unpeaked
    return (terms * noise).sum(-1, keepdim=True)
