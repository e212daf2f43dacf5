"""One key and one value for each POOL positions."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from ....core import sparsity
from ....core.sparsity import POOL
from .order import Features, mean_of

_TINY = torch.finfo(torch.float32).tiny


class Pools(NamedTuple):
    k: Tensor  # (batch, KV heads, pools, POOL, channels), less the mean key
    v: Tensor
    unmasked: Tensor
    pooled_k: Tensor  # (batch, KV heads, pools, channels), less the mean key
    pooled_v: Tensor
    bias: Tensor  # (batch, KV heads, pools), which is added to a pooled key's logit
    unlikeness: Tensor  # of a pool's keys: the power of their variance

    def pooled_logits(self, q: Tensor) -> Tensor:
        return q @ self.pooled_k[:, :, None].mT + self.bias[:, :, None, None]


def pool(
    k: Tensor, v: Tensor, unmasked: Tensor, features: Features, mean_query: Tensor, order: Tensor
) -> Pools:
    """`k` is less its mean, and `mean_query` has the softmax's scale."""
    k, v, unmasked, x = (
        runs(tokens.take_along_dim(order[..., None], 2), POOL)
        for tokens in (k, v, unmasked, features.values)
    )
    centre, unit = mean_of(x, unmasked), features.unit[..., None]
    logits = k @ mean_query[:, :, None].mT + sparsity.TILT * unit * x @ normalize(centre, dim=-1).mT
    weights, entropy = pool_weights(logits.where(unmasked, -math.inf))

    def average(terms: Tensor) -> Tensor:
        mean = (weights * terms).sum(-2)
        return mean + 0 * mean  # infinity becomes NaN

    of_logits = (
        average((x - average(x)[..., None, :]).square()).sum(-1) * features.unit[..., 0] ** 2
    )
    lift = (sparsity.LIFT_SHARE * of_logits).nan_to_num(0).clamp(max=sparsity.LIFT_LIMIT)
    variance = mean_of((x - centre).square(), unmasked).sum((-2, -1)) / features.variance[..., 0]
    variance = variance.nan_to_num(0).clamp(sparsity.VARIANCE_FLOOR, sparsity.VARIANCE_LIMIT)
    unlikeness = variance**sparsity.VARIANCE_POWER
    return Pools(k, v, unmasked, average(k), average(v), entropy + lift, unlikeness)


def pool_weights(logits: Tensor) -> tuple[Tensor, Tensor]:
    """One query's softmax over each pool, and its entropy.

    With that as a bias, the pooled key and value are exact for this query.
    """
    empty = (logits == -math.inf).all(-2, keepdim=True)
    weights = logits.clamp(max=1e38).softmax(-2).masked_fill(empty, 0)
    entropy = -(weights * weights.clamp(min=_TINY).log()).sum(-2, keepdim=True)
    return weights, entropy.masked_fill(empty, -math.inf)[..., 0, 0]


def runs(x: Tensor, length: int) -> Tensor:
    """The second last axis, cut into runs, of which the last is filled with zeros."""
    return pad(x, (0, 0, 0, -x.shape[-2] % length)).unflatten(-2, (-1, length))
