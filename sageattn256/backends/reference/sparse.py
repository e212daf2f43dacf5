"""What `density` computes in full, in plain torch. csrc/sparse does the same steps by name.

Similar keys are brought together, so that one pooled key can stand in for POOL of them and the
heavy weights gather in few tiles. Nothing here waits for the device.

Tensors are float32 (batch, KV heads, tokens, channels). Q has one more axis after the KV heads,
for the query heads that share one.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from ...core import recipe, sparsity
from ...core.sparsity import DIRECTION_SAMPLES, DIRECTIONS, POOL, Selection, Sparsity

_TINY = torch.finfo(torch.float32).tiny


class Sample(NamedTuple):
    tokens: Tensor  # centred, over `spread`; zeros where one was left out
    mean: Tensor
    spread: Tensor  # the root mean square distance from the mean


def select(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, wanted: Sparsity
) -> Selection:
    """`q`, `k` and `v` are HND. `mask` is bool and broadcasts to (batch, KV heads, 1, tokens).

    A masked token's Q, K and V have no say in the result.
    """
    k_dtype, v_dtype = k.dtype, v.dtype
    unmasked = torch.ones_like(k[..., :1], dtype=torch.bool)
    if mask is not None:
        unmasked = unmasked & mask.mT
    q = q.float().unflatten(1, (k.shape[1], -1)).where(unmasked[:, :, None], 0)
    k, v = k.float().where(unmasked, 0), v.float().where(unmasked, 0)

    order, bounds = arrange(unmasked[..., 0], wanted.dense_tokens)
    queries, keys = sample(q, order, bounds), sample(k[:, :, None], order, bounds)
    centred = (k - keys.mean) / keys.spread
    features = project(centred, find_directions(queries.tokens, keys.tokens))
    for samples in wanted.part_samples():
        order, bounds = halve(features, order, bounds, samples, wanted.units)

    def pools(x: Tensor, fill: float = 0) -> Tensor:
        index = order[:, :, None, :, None] if x.ndim == 5 else order[..., None]
        return _runs(x.take_along_dim(index, -2), POOL, fill)

    logits = centred @ (queries.mean * scale * keys.spread).mT
    weights, bias = pool_weights(pools(logits.where(unmasked, -math.inf), -math.inf))
    pooled_k, pooled_v = (_nan_if_infinite((weights * pools(x)).sum(-2)) for x in (k, v))
    pooled_centred = (weights * pools(centred)).sum(-2)

    deviation = pools(centred) - _mean_of(pools(centred), pools(unmasked))
    variance = _mean_of(deviation.square(), pools(unmasked)).sum((-2, -1))
    step = sparsity.QUERY_STRIDE
    pooled_q = _mean_of(pools(q)[..., ::step, :], pools(unmasked)[:, :, None, :, ::step])[..., 0, :]
    pooled_q = pooled_q * (scale * keys.spread)[:, :, None]
    priority = estimate(pooled_q, pooled_centred, bias, variance, wanted)
    chosen = choose(priority, bounds[..., -1], wanted).flatten(1, 2)
    return Selection(order.int(), pooled_k.to(k_dtype), pooled_v.to(v_dtype), bias, chosen)


def arrange(unmasked: Tensor, dense_tokens: range) -> tuple[Tensor, Tensor]:
    """Dense tokens first and masked ones last, and the bounds of those in between."""
    rank = 2 - unmasked.int()
    rank[..., dense_tokens.start : dense_tokens.stop] = 0
    bounds = torch.stack([(rank < 1).sum(-1), (rank < 2).sum(-1)], -1)
    return rank.argsort(stable=True), bounds


def sample(x: Tensor, order: Tensor, bounds: Tensor) -> Sample:
    """Tokens from between the bounds and from each head in turn, without outliers."""
    slot = torch.arange(DIRECTION_SAMPLES, device=x.device)
    token = _spaced(order, bounds, DIRECTION_SAMPLES)[:, :, 0]
    x = x.flatten(2, 3).take_along_dim((slot % x.shape[2] * x.shape[3] + token)[..., None], 2)

    size = x.abs().amax(-1, keepdim=True).log2()
    typical = _mean_of(size, size.isfinite()).clamp(-100, 100)
    kept = size <= typical + recipe.OUTLIER_LOG2
    x = x / typical.exp2()  # so that no square overflows
    mean = _mean_of(x, kept)
    x = (x - mean).where(kept, 0)
    spread = _mean_of(x.square().sum(-1, keepdim=True), kept).sqrt().clamp(min=2**-16)
    return Sample(x / spread, mean * typical.exp2(), spread * typical.exp2())


def find_directions(q: Tensor, k: Tensor) -> Tensor:
    """The directions in which keys differ most, as these queries see them.

    This is subspace iteration on the sample's logits. Each direction is a mix of queries, so a
    distance between projected keys is a difference between logits.
    """
    mix = torch.eye(DIRECTION_SAMPLES, device=q.device)[:, :: DIRECTION_SAMPLES // DIRECTIONS]
    for _ in range(sparsity.DIRECTION_ROUNDS):
        mix = orthonormalize(q @ (k.mT @ (k @ (q.mT @ mix))))
    directions = q.mT @ mix
    leading = (k @ directions).square().mean(-2, keepdim=True).amax(-1, keepdim=True).sqrt()
    return directions * (sparsity.FEATURE_RMS / leading.clamp(min=1e-20))


def orthonormalize(x: Tensor) -> Tensor:
    """Gram-Schmidt on the columns."""
    columns = []
    while x.shape[-1]:
        column, x = normalize(x[..., :1], dim=-2), x[..., 1:]
        x = x - column * (column.mT @ x)
        columns.append(column)
    return torch.cat(columns, -1)


def project(k: Tensor, directions: Tensor) -> Tensor:
    """Each key's INT8 features."""
    return (k @ directions).nan_to_num(0).round().clamp(-128, 127)


def halve(
    features: Tensor, order: Tensor, bounds: Tensor, samples: int, units: list[int]
) -> tuple[Tensor, Tensor]:
    """Sort each part from one of its two clusters to the other, and cut it in two."""
    tokens = _spaced(order, bounds, samples)
    x = features[:, :, None].take_along_dim(tokens[..., None], 3)
    directions = two_means_direction(x - x.mean(-2, keepdim=True))[..., 0, :]

    position = torch.arange(order.shape[-1], device=order.device).expand_as(order).contiguous()
    part = torch.searchsorted(bounds, position, right=True)
    # Dense tokens lie before the first bound and masked ones after the last, and stay in place.
    direction = pad(directions, (0, 0, 1, 1)).take_along_dim(part[..., None], 2)
    along = (features.take_along_dim(order[..., None], 2) * direction).sum(-1).argsort(stable=True)
    order = order.gather(-1, along.gather(-1, part.gather(-1, along).argsort(stable=True)))

    start, end = bounds[..., :-1], bounds[..., 1:]
    middle = end
    for unit in reversed(units):
        first, last = start // unit, -(-end // unit)
        middle = ((first + last) // 2 * unit).where(last - first > 1, middle)
    return order, torch.cat([bounds, middle], -1).sort().values


def two_means_direction(x: Tensor) -> Tensor:
    """From one cluster's centre to the other's. `x` is centred, so either one's sum points there.

    The halves are tighter than those across the principal direction: a tenth less error.
    """
    direction = x[..., :1, :]
    for _ in range(sparsity.HALVING_ROUNDS):
        direction = (direction @ x.mT > 0).float() @ x
    return direction


def pool_weights(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The mean query's softmax over each pool, and its entropy.

    With that as a bias, the pooled key and value are exact for this query.
    """
    empty = (logits == -math.inf).all(-2, keepdim=True)
    weights = logits.clamp(max=1e38).softmax(-2).masked_fill(empty, 0)
    entropy = -(weights * weights.clamp(min=_TINY).log()).sum(-2, keepdim=True)
    return weights, entropy.masked_fill(empty, -math.inf)[..., 0, 0]


def estimate(q: Tensor, k: Tensor, bias: Tensor, variance: Tensor, wanted: Sparsity) -> Tensor:
    """Each tile's priority, from pooled queries and keys. The last axes are blocks and tiles."""
    share = (q @ k[:, :, None].mT + bias[:, :, None, None]).softmax(-1)
    unlikeness = variance.clamp(max=sparsity.VARIANCE_LIMIT) ** sparsity.VARIANCE_POWER
    harm = (share * unlikeness[:, :, None, None]).nan_to_num(0)
    by_block = _runs(harm, wanted.cta_q // POOL).sum(-2)
    return _runs(by_block.mT, wanted.cta_k // POOL).sum(-2).mT


def choose(priority: Tensor, first_masked: Tensor, wanted: Sparsity) -> Tensor:
    """Full rows and columns, the diagonal, then each head's tiles of highest priority."""
    query = torch.arange(wanted.query_blocks, device=priority.device)[:, None] * wanted.cta_q
    key = torch.arange(wanted.key_tiles, device=priority.device) * wanted.cta_k
    first_masked = first_masked[..., None, None, None]
    diagonal = (key < query + wanted.cta_q) & (query < key + wanted.cta_k)
    dense = torch.minimum(query, key) < len(wanted.dense_tokens)
    masked_row = (query + wanted.cta_q).clamp(max=wanted.tokens) > first_masked
    seen = key < first_masked
    contested = seen & ~dense & ~masked_row

    priority = priority.masked_fill(diagonal, math.inf).where(contested, -math.inf)
    rank = priority.flatten(-2).argsort(descending=True, stable=True).argsort().view(priority.shape)
    budget = (wanted.density * contested.sum((-2, -1), keepdim=True)).round()
    return ((rank < budget) | diagonal | dense | (masked_row & seen)).to(torch.uint8)


def _spaced(order: Tensor, bounds: Tensor, samples: int) -> Tensor:
    """Tokens spread over each part. The jitter keeps them off the same few columns of an image."""
    slot = torch.arange(samples, device=order.device)
    jitter = slot * recipe.SAMPLE_JITTER % samples
    start, count = bounds[..., :-1, None], bounds.diff()[..., None]
    position = start + (slot * count + jitter * count // samples) // samples
    return order[:, :, None].take_along_dim(position.clamp(max=order.shape[-1] - 1), -1)


def _runs(x: Tensor, length: int, fill: float = 0) -> Tensor:
    """The second last axis, cut into runs."""
    return pad(x, (0, 0, 0, -x.shape[-2] % length), value=fill).unflatten(-2, (-1, length))


def _mean_of(x: Tensor, chosen: Tensor) -> Tensor:
    return x.where(chosen, 0).sum(-2, keepdim=True) / chosen.sum(-2, keepdim=True).clamp(min=1)


def _nan_if_infinite(x: Tensor) -> Tensor:
    return x + 0 * x
