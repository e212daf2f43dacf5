"""The pools that each block of queries takes in full: those above one priority for the head.

The last two axes are blocks and pools.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ....core import sparsity
from ....core.sparsity import BINS, POOL, Sparsity
from .pool import Pools, runs

NEVER, ALWAYS = 0, BINS - 1  # the bins of pools that have no need of a priority
_BLOCKS_AT_ONCE = 16  # which bounds the memory


class Grid(NamedTuple):
    seen: Tensor  # all but the pools of masked keys
    contested: Tensor  # what `density` is a share of
    always: Tensor

    @classmethod
    def of(cls, masked_key: Tensor, masked_query: Tensor, wanted: Sparsity) -> "Grid":
        """Takes the first positions of masked tokens."""
        query = torch.arange(wanted.query_blocks, device=masked_key.device)[:, None] * wanted.cta_q
        key = torch.arange(wanted.pools, device=masked_key.device) * POOL
        end = (query + wanted.cta_q).clamp(max=wanted.queries)
        dense = (query < len(wanted.dense_queries)) | (key < len(wanted.dense_tokens))
        dense = dense | (end > masked_query[..., None, None, None])
        seen = key < masked_key[..., None, None, None]
        diagonal = (query <= key) & (key < end) & wanted.shares_order
        return cls(seen, seen & ~dense, dense | diagonal)


def estimate(q: Tensor, pools: Pools, grid: Grid, wanted: Sparsity) -> Tensor:
    """The bin of each pool's priority, from each query's softmax over the pooled keys."""

    def squared_shares(rows: Tensor) -> Tensor:
        shares = pools.pooled_logits(rows).softmax(-1).nan_to_num(0)
        return runs(shares.square(), wanted.cta_q).sum(-2)

    priority = torch.cat([squared_shares(x) for x in q.split(_BLOCKS_AT_ONCE * wanted.cta_q, 3)], 3)
    priority = priority * pools.unlikeness[:, :, None, None].square()
    bins = (priority.log2() - sparsity.LOWEST_PRIORITY_LOG2) * sparsity.BINS_AN_OCTAVE
    bins = bins.clamp(NEVER + 1, ALWAYS - 1).to(torch.uint8)
    return bins.masked_fill(grid.always, ALWAYS).where(grid.seen, NEVER)


def pooled_below(bins: Tensor) -> Tensor:
    """For each threshold, and one above all, how many of a head's pools lie below it."""
    flat = bins.flatten(-2).long()
    counts = flat.new_zeros(*flat.shape[:-1], BINS + 1)
    return counts.scatter_add(-1, flat + 1, (flat != NEVER).long()).cumsum(-1)


def threshold_of_density(bins: Tensor, grid: Grid, wanted: Sparsity) -> tuple[Tensor, Tensor]:
    """The lowest bin that is chosen from, and the share of it."""
    assert wanted.density is not None
    of_block = (1 - wanted.density) * grid.contested.sum(-1)
    # Filling a block's last tile chooses some more, which are taken off here.
    pooled = (of_block + of_block.clamp(max=(wanted.tile_pools - 1) / 2)).sum(-1, keepdim=True)
    below = pooled_below(bins)
    threshold = (below[..., 1:BINS] <= pooled).sum(-1, keepdim=True)
    before, through = below.gather(-1, threshold), below.gather(-1, threshold + 1)
    share = (through - pooled) / (through - before).clamp(min=1)
    return threshold, share.where(threshold < ALWAYS, 1)


def threshold_of_budget(bins: Tensor, errors: Tensor, wanted: Sparsity) -> tuple[Tensor, Tensor]:
    """The highest threshold up to which a head's `errors` keep to the budget, and its error."""
    assert wanted.max_error is not None
    threshold = (errors[..., 1:] <= wanted.max_error).cumprod(-1).sum(-1, keepdim=True)
    below = pooled_below(bins)
    saves = below.gather(-1, threshold) > (1 - sparsity.DENSE_ABOVE) * below[..., -1:]
    threshold = threshold.where(saves, NEVER + 1)
    return threshold, errors.gather(-1, threshold)[..., 0]


def choose(bins: Tensor, threshold: Tensor, share: Tensor | float, wanted: Sparsity) -> Tensor:
    """Each block's pools from the threshold up, and the next best until its last tile is full."""
    above, within = ((x(bins, threshold[..., None])).sum(-1) for x in (torch.gt, torch.eq))
    count = ((above + share * within).round() / wanted.tile_pools).ceil() * wanted.tile_pools
    return bins.argsort(descending=True, stable=True).argsort() < count[..., None]
