"""What `density` and `max_error` compute in full. csrc/sparse does the same steps by name.

Similar keys are brought together, so that one pooled key can stand in for POOL of them and the
heavy weights gather in few pools. Nothing here waits for the device.

Tensors are float32 (batch, KV heads, tokens, channels). Q has one more axis after the KV heads,
for the query heads that share one.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ....core.sparsity import Sparsity
from .choose import Grid, choose, estimate, threshold_of_budget, threshold_of_density
from .order import arrange, order_by, project, sample
from .pool import pool
from .probes import probe


class Selection(NamedTuple):
    """Pools and blocks are runs of positions: position i holds token order[i]."""

    order: Tensor  # (batch, KV heads, keys): dense tokens first, masked ones last
    query_order: Tensor  # (batch, KV heads, queries)
    pooled_k: Tensor  # (batch, KV heads, pools, head_dim), in K's dtype
    pooled_v: Tensor  # the same in V's
    pooled_bias: Tensor  # float32 (batch, KV heads, pools), added to the logit; -inf if all masked
    chosen: Tensor  # bool (batch, heads, query blocks, pools): in full, or else by the pooled key
    found: Tensor | None  # under a budget, as `Tensors.found`


def select(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, wanted: Sparsity
) -> Selection:
    """`q`, `k` and `v` are HND. `mask` is bool and broadcasts to (batch, KV heads, 1, keys).

    A masked token has no say in the result.
    """
    k_dtype, v_dtype = k.dtype, v.dtype
    unmasked = torch.ones_like(k[..., :1], dtype=torch.bool)
    if mask is not None:
        unmasked = unmasked & mask.mT
    q = q.float().unflatten(1, (k.shape[1], -1)) * scale
    k, v = k.float().where(unmasked, 0), v.float().where(unmasked, 0)

    order, bounds = query_order, query_bounds = arrange(unmasked[..., 0], wanted.dense_tokens)
    if not wanted.shares_order:
        every = torch.ones_like(q[:, :, 0, :, 0], dtype=torch.bool)
        query_order, query_bounds = arrange(every, wanted.dense_queries)
    queries, keys = sample(q, query_order, query_bounds), sample(k[:, :, None], order, bounds)
    features = project(k, keys, queries)
    order = order_by(features, order, bounds, wanted)
    if wanted.shares_order:
        query_order = order
    else:  # the first of the query heads that share a KV head orders them all
        features_of_q = project(q[:, :, 0], queries, keys)
        query_order = order_by(features_of_q, query_order, query_bounds, wanted)

    pools = pool(k - keys.mean, v, unmasked, features, queries.mean, order)
    grid = Grid.of(bounds[..., 1], query_bounds[..., 1], wanted)
    bins = estimate(q.take_along_dim(query_order[:, :, None, :, None], 3), pools, grid, wanted)
    if wanted.max_error is None:
        chosen, found = choose(bins, *threshold_of_density(bins, grid, wanted), wanted), None
    else:
        errors = probe(q, query_order, query_bounds, queries, keys, pools, bins, wanted)
        threshold, error = threshold_of_budget(bins, errors, wanted)
        chosen = choose(bins, threshold, 1.0, wanted)
        taken, seen = ((x & grid.seen).sum((-2, -1)) for x in (chosen, chosen | True))
        found = torch.stack([(taken / seen).nan_to_num(1), error], -1).flatten(1, 2)
    pooled_k = (pools.pooled_k + keys.mean).where(pools.unmasked.any(-2), 0)
    pooled = pooled_k.to(k_dtype), pools.pooled_v.to(v_dtype), pools.bias
    return Selection(order, query_order, *pooled, chosen.flatten(1, 2), found)
