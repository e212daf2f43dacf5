"""The two schedules: the dynamic one's task map and the static one's number of splits."""

import math
from dataclasses import dataclass

import torch

from .config import CONFIG, resident_programs

# The static schedule aims at this many waves of programs, so that long and short splits even out,
# but at no fewer than this many tokens a split when the page table is full.
STATIC_WAVES = 4
STATIC_MIN_TOKENS = 128


@dataclass(frozen=True, eq=False)
class DecodePlan:
    """What `plan_decode` returns. Its fields are not part of the public interface.

    The requests' tiles lie end to end and are cut into equal shares. A gap of `request_cost` tiles
    before each request stands for the time to find its pages and write its output. Every KV head
    is cut at the same places, so one row of `share_map` serves one program of each head.
    """

    share_map: torch.Tensor  # (shares, 3): first request, first tile in that request, tiles
    request_map: torch.Tensor  # (batch, 3): tiles, first share, shares
    kv_heads: int
    tile: int
    request_cost: int


def empty_plan(batch: int, kv_heads: int, device: torch.device) -> DecodePlan:
    shares = max(resident_programs(device) // kv_heads, 1)
    return DecodePlan(
        torch.empty(shares, 3, dtype=torch.int32, device=device),
        torch.empty(batch, 3, dtype=torch.int32, device=device),
        kv_heads,
        CONFIG.tile,
        CONFIG.request_cost,
    )


def static_splits(pairs: int, capacity: int, device: torch.device) -> int:
    """Splits of each (request, KV head) pair: from shapes alone, so a CUDA graph can keep it."""
    wanted = math.ceil(STATIC_WAVES * resident_programs(device) / pairs)
    return max(min(wanted, capacity // STATIC_MIN_TOKENS), 1)
