"""Paged decode in plain torch: the same plan, KV splits and merge as the kernels, on any device."""

import itertools
import math

import torch

from .config import CONFIG
from .plan import DecodePlan, static_splits


def fill_plan(plan: DecodePlan, kv_lengths: torch.Tensor) -> None:
    """Cut a batch of at least one request into the plan's shares."""
    shares = len(plan.share_map)
    # An empty request takes one tile too, so that every request has a KV split.
    tiles = (kv_lengths.long().clamp(min=1) - 1) // plan.tile + 1
    ends = (tiles + plan.request_cost).cumsum(0)
    starts, total = ends - tiles, ends[-1]
    size = (total + shares - 1) // shares

    cuts = torch.arange(shares, device=kv_lengths.device) * size
    counts = (ends.minimum(cuts[:, None] + size) - starts.maximum(cuts[:, None])).clamp(min=0)
    begins = cuts.minimum(total - 1)  # a share left without work still names a real request
    requests = torch.searchsorted(ends, begins, right=True)
    first_tiles = (begins - starts[requests]).clamp(min=0)
    plan.share_map.copy_(torch.stack([requests, first_tiles, counts.sum(1)], 1))

    first, last = starts // size, (ends - 1) // size
    plan.request_map.copy_(torch.stack([tiles, first, last - first + 1], 1))


def dynamic_cuts(plan: DecodePlan) -> list[list[int]]:
    """For each request, the tokens at which its KV splits begin, then where the last one ends."""
    first_tiles = plan.share_map[:, 1].tolist()
    return [
        [plan.tile * tile for tile in (0, *first_tiles[first + 1 : first + shares], tiles)]
        for tiles, first, shares in plan.request_map.tolist()
    ]


def static_cuts(length: int, splits: int) -> list[int]:
    """`dynamic_cuts` for one request under the static schedule."""
    end = max(length, 1)
    size = math.ceil(end / (splits * CONFIG.tile)) * CONFIG.tile
    return [*range(0, end, size), end]


def attend_split(
    q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, visible: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Output and log-sum-exp of scaled queries (q_len, kv_heads, group, head_dim) over keys."""
    scores = torch.einsum("qhgd,thd->qhgt", q, keys.float())
    scores = scores.masked_fill(~visible[:, None, None, :], -math.inf)
    # The row max is finite, so that a row that sees no key computes no inf - inf.
    lse = scores.logsumexp(-1, keepdim=True).clamp(min=torch.finfo(scores.dtype).min)
    return torch.einsum("qhgt,thd->qhgd", (scores - lse).exp(), values.float()), lse


def attend(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor,
    kv_lengths: torch.Tensor,
    sm_scale: float,
    plan: DecodePlan | None,
) -> torch.Tensor:
    """Attend over NHD views of the caches. Without a plan the schedule is static."""
    page_count, page_size, kv_heads, _ = k_cache.shape
    capacity, lengths = page_table.shape[1] * page_size, kv_lengths.tolist()
    if plan is None:
        splits = static_splits(len(lengths) * kv_heads, capacity, q.device)
        all_cuts = [static_cuts(length, splits) for length in lengths]
    else:
        all_cuts = dynamic_cuts(plan)

    out = q.new_empty(q.shape)
    queries = q.float().unflatten(2, (kv_heads, -1)) * sm_scale
    for request, (length, cuts) in enumerate(zip(lengths, all_cuts, strict=True)):
        last_seen = length + torch.arange(-q.shape[1], 0, device=q.device)
        partials = []
        for begin, end in itertools.pairwise(cuts):
            tokens = torch.arange(begin, max(min(end, length, capacity), begin), device=q.device)
            pages = page_table[request, tokens // page_size]
            present = (pages >= 0) & (pages < page_count)
            tokens, pages = tokens[present], pages[present]
            keys, values = (cache[pages, tokens % page_size] for cache in (k_cache, v_cache))
            partials.append(
                attend_split(queries[request], keys, values, tokens <= last_seen[:, None])
            )
        parts, lse = (torch.stack(column) for column in zip(*partials, strict=True))
        merged = (parts * lse.softmax(0)).sum(0).flatten(1, 2)
        # A request that has outgrown its plan lost its last keys: make that plain to see.
        out[request] = merged if length <= cuts[-1] else math.nan
    return out
