"""How a call's work is spread over the multiprocessors. csrc/qattn/schedule.cuh has the terms."""

import math
from dataclasses import dataclass
from typing import NamedTuple

# Costs on an H100, in the time that one multiprocessor attends to 128 keys.
_START_OF_ITEM = 2.0
_MERGE_KERNEL = 3.0
_MERGE_OF_PIECE = 0.04
# Its time to quantize them at head_dim 256: while all others do, and while most others attend.
_QUANTIZING_TOGETHER = 5.6
_QUANTIZING_APART = 3.7  # a tenth too high, since an overrun can cost a whole wave

_FEWEST_KEYS = 512  # in a piece
_FEWEST_KEYS_TO_OVERLAP = 2048  # with fewer, a wave is as short as one run of the pre-pass


@dataclass(frozen=True)
class Work:
    planes: int  # KV heads, over the batch
    blocks: int  # of queries, over all planes
    keys: int
    processors: int
    most_pieces: int
    uneven: bool = False  # blocks end at different times, as under a causal mask, and form no waves

    @property
    def tiles(self) -> int:
        return math.ceil(self.keys / 128)

    @property
    def block_cost(self) -> float:
        return self.tiles / (2 if self.uneven else 1) + _START_OF_ITEM


class Schedule(NamedTuple):
    cost: float
    split_blocks: int  # the last ones, which are cut by their keys
    splits: int  # pieces for each of those
    early_planes: int  # quantized before attention starts; see csrc/fused/overlap.cuh
    staying: int  # multiprocessors that quantize the other planes


def schedule(work: Work, may_overlap: bool) -> Schedule:
    """The cheaper of quantizing everything first, and quantizing beside attention."""
    plain = _with_last_wave(work, work.planes, staying=0, waves_away=0)
    most_staying = work.processors // 3  # more would be bound by memory again
    if not (may_overlap and most_staying and work.keys >= _FEWEST_KEYS_TO_OVERLAP):
        return plain

    def planes_for(processors: int) -> int:
        return math.ceil(processors * work.planes / work.blocks)

    # Those that stay are away for whole waves, so that all end together.
    late_planes = work.planes - planes_for(work.processors - most_staying)
    away = late_planes * work.tiles * _QUANTIZING_APART / work.block_cost
    waves = math.ceil(away / most_staying)
    # Attention must have other work until they are back.
    if waves <= 0 or work.blocks < (waves + 1 + work.uneven) * work.processors:
        return plain
    staying = math.ceil(away / waves)
    return min(plain, _with_last_wave(work, planes_for(work.processors - staying), staying, waves))


def _with_last_wave(work: Work, early_planes: int, staying: int, waves_away: int) -> Schedule:
    """Splits the last wave's blocks where that fills the GPU better than it costs."""
    waves, tail = divmod(work.blocks + staying * waves_away, work.processors)
    cost = early_planes * work.tiles * _QUANTIZING_TOGETHER / work.processors
    if work.uneven and waves:
        cost += (waves + tail / work.processors) * work.block_cost
        return Schedule(cost, 0, 1, early_planes, staying)

    def last_wave(splits: int) -> float:
        rounds = math.ceil(tail * splits / work.processors)
        merge = _MERGE_KERNEL + _MERGE_OF_PIECE * tail * splits if splits > 1 else 0
        return rounds * (work.tiles / splits + _START_OF_ITEM) + merge

    most = min(work.processors, work.keys // _FEWEST_KEYS, work.most_pieces // max(tail, 1))
    splits = min(range(1, max(most, 1) + 1), key=last_wave)
    cost += waves * work.block_cost + last_wave(splits)
    return Schedule(cost, tail if splits > 1 else 0, splits, early_planes, staying)
