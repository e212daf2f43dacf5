"""An order of the tokens in which similar ones lie together."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from ....core import recipe, sparsity
from ....core.sparsity import DIRECTION_SAMPLES, DIRECTIONS, Sparsity


class Sample(NamedTuple):
    tokens: Tensor  # centred, over `spread`; zeros where one was left out
    mean: Tensor
    spread: Tensor  # the root mean square distance from the mean


class Features(NamedTuple):
    values: Tensor  # by token
    variance: Tensor  # of the sample's, summed over the directions
    unit: Tensor  # the typical difference in q . k between two tokens whose features are 1 apart


def arrange(unmasked: Tensor, dense_tokens: range) -> tuple[Tensor, Tensor]:
    """Dense tokens first and masked ones last, and the bounds of those in between."""
    rank = 2 - unmasked.int()
    rank[..., dense_tokens.start : dense_tokens.stop] = 0
    bounds = torch.stack([(rank < 1).sum(-1), (rank < 2).sum(-1)], -1)
    return rank.argsort(stable=True), bounds


def sample(x: Tensor, order: Tensor, bounds: Tensor) -> Sample:
    """Tokens from between the bounds and from each head in turn, without outliers."""
    slot = torch.arange(DIRECTION_SAMPLES, device=x.device)
    token = _spaced_tokens(order, bounds, DIRECTION_SAMPLES)[:, :, 0]
    x = x.flatten(2, 3).take_along_dim((slot % x.shape[2] * x.shape[3] + token)[..., None], 2)

    size = x.abs().amax(-1, keepdim=True).log2()
    typical = mean_of(size, size.isfinite()).clamp(-100, 100)
    kept = size <= typical + recipe.OUTLIER_LOG2
    x = x / typical.exp2()  # so that no square overflows
    mean = mean_of(x, kept)
    x = (x - mean).where(kept, 0)
    spread = mean_of(x.square().sum(-1, keepdim=True), kept).sqrt().clamp(min=2**-16)
    return Sample(x / spread, mean * typical.exp2(), spread * typical.exp2())


def find_directions(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """The directions in which keys differ most, as these queries see them, and their scale.

    This is subspace iteration on the sample's logits. Each direction is a mix of queries, so a
    distance between projected keys is a difference between logits.
    """
    mix = torch.eye(DIRECTION_SAMPLES, device=q.device)[:, :: DIRECTION_SAMPLES // DIRECTIONS]
    for _ in range(sparsity.DIRECTION_ROUNDS):
        mix = orthonormalize(q @ (k.mT @ (k @ (q.mT @ mix))))
    directions = q.mT @ mix
    leading = (k @ directions).square().mean(-2, keepdim=True).amax(-1, keepdim=True).sqrt()
    scale = sparsity.FEATURE_RMS / leading.clamp(min=1e-20)
    return directions * scale, scale


def orthonormalize(x: Tensor) -> Tensor:
    """Gram-Schmidt on the columns."""
    columns = []
    while x.shape[-1]:
        column, x = normalize(x[..., :1], dim=-2), x[..., 1:]
        x = x - column * (column.mT @ x)
        columns.append(column)
    return torch.cat(columns, -1)


def project(k: Tensor, keys: Sample, queries: Sample) -> Features:
    """Each key's INT8 features. With the sides exchanged, each query's."""
    directions, scale = find_directions(queries.tokens, keys.tokens)
    values = ((k - keys.mean) / keys.spread @ directions).nan_to_num(0).round().clamp(-128, 127)
    variance = (keys.tokens @ directions).square().sum(-1, keepdim=True).mean(-2, keepdim=True)
    return Features(values, variance, queries.spread * keys.spread / scale / DIRECTION_SAMPLES**0.5)


def order_by(features: Features, order: Tensor, bounds: Tensor, wanted: Sparsity) -> Tensor:
    """Halve the tokens between the bounds until each part fits a pool."""
    for samples in wanted.part_samples():
        order, bounds = halve(features.values, order, bounds, samples, wanted.units)
    return order


def halve(
    features: Tensor, order: Tensor, bounds: Tensor, samples: int, units: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """Sort each part from one of its two clusters to the other, and cut it in two."""
    tokens = _spaced_tokens(order, bounds, samples)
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


def spaced(bounds: Tensor, samples: int) -> Tensor:
    """Positions spread over each part. A jitter keeps them off the same few columns of an image."""
    slot = torch.arange(samples, device=bounds.device)
    jitter = slot * recipe.SAMPLE_JITTER % samples
    start, count = bounds[..., :-1, None], bounds.diff()[..., None]
    return start + (slot * count + jitter * count // samples) // samples


def _spaced_tokens(order: Tensor, bounds: Tensor, samples: int) -> Tensor:
    position = spaced(bounds, samples).clamp(max=order.shape[-1] - 1)
    return order[:, :, None].take_along_dim(position, -1)


def mean_of(x: Tensor, chosen: Tensor) -> Tensor:
    return x.where(chosen, 0).sum(-2, keepdim=True) / chosen.sum(-2, keepdim=True).clamp(min=1)
