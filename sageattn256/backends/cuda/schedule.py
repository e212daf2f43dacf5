"""How a call's work is spread over the SMs. csrc/qattn/schedule.cuh has the terms."""

import math
from dataclasses import dataclass
from typing import NamedTuple

# Costs on an H100, in the time that one SM attends to 128 keys.
_START_OF_WORK_TILE = 2.0
_MERGE_KERNEL = 3.0
_MERGE_OF_SPLIT = 0.04
# By head_dim, an SM's time to quantize 128 keys: while all SMs quantize, and while most attend. The
# second errs high, since an overrun can cost a whole wave. At 64, the overlap gains too little.
_QUANTIZING_TOGETHER = {64: 1.8, 128: 3.4, 256: 5.6}
_QUANTIZING_APART = {128: 2.5, 256: 3.7}

_FEWEST_KEYS = 512  # in a KV split
_FEWEST_KEYS_TO_OVERLAP = 2048  # with fewer, a wave is as short as one run of the pre-pass


@dataclass(frozen=True)
class Work:
    kv_heads: int  # over the batch
    blocks: int  # of queries, over all heads
    keys: int
    head_dim: int  # padded
    sms: int
    most_splits: int
    uneven: bool = False  # blocks end at different times, as under a causal mask, and form no waves

    @property
    def tiles(self) -> int:
        return math.ceil(self.keys / 128)

    @property
    def block_cost(self) -> float:
        return self.tiles / (2 if self.uneven else 1) + _START_OF_WORK_TILE


class Schedule(NamedTuple):
    cost: float
    split_blocks: int  # the last blocks of queries, which are cut into KV splits
    splits: int  # of each such block
    early_heads: int  # quantized before attention starts; see csrc/fused/overlap.cuh
    prepass_sms: int  # SMs that quantize the other KV heads


def schedule(work: Work, may_overlap: bool) -> Schedule:
    """The cheaper of quantizing everything first, and quantizing beside attention."""
    plain = _with_last_wave(work, work.kv_heads, prepass_sms=0, waves_away=0)
    most_prepass_sms = work.sms // 3  # more would be bound by memory again
    apart = _QUANTIZING_APART.get(work.head_dim)
    if not (may_overlap and apart and most_prepass_sms and work.keys >= _FEWEST_KEYS_TO_OVERLAP):
        return plain

    def heads_for(sms: int) -> int:
        return math.ceil(sms * work.kv_heads / work.blocks)

    # The pre-pass keeps its SMs away for whole waves, so that all end together.
    late_heads = work.kv_heads - heads_for(work.sms - most_prepass_sms)
    away = late_heads * work.tiles * apart / work.block_cost
    waves = math.ceil(away / most_prepass_sms)
    # Attention must have other work until those SMs are back.
    if waves <= 0 or work.blocks < (waves + 1 + work.uneven) * work.sms:
        return plain
    prepass_sms = math.ceil(away / waves)
    return min(plain, _with_last_wave(work, heads_for(work.sms - prepass_sms), prepass_sms, waves))


def _with_last_wave(work: Work, early_heads: int, prepass_sms: int, waves_away: int) -> Schedule:
    """Splits the last wave's blocks where that fills the GPU better than it costs."""
    waves, tail = divmod(work.blocks + prepass_sms * waves_away, work.sms)
    cost = early_heads * work.tiles * _QUANTIZING_TOGETHER[work.head_dim] / work.sms
    if work.uneven and waves:
        cost += (waves + tail / work.sms) * work.block_cost
        return Schedule(cost, 0, 1, early_heads, prepass_sms)

    def last_wave(splits: int) -> float:
        rounds = math.ceil(tail * splits / work.sms)
        merge = _MERGE_KERNEL + _MERGE_OF_SPLIT * tail * splits if splits > 1 else 0
        return rounds * (work.tiles / splits + _START_OF_WORK_TILE) + merge

    most = min(work.sms, work.keys // _FEWEST_KEYS, work.most_splits // max(tail, 1))
    splits = min(range(1, max(most, 1) + 1), key=last_wave)
    cost += waves * work.block_cost + last_wave(splits)
    return Schedule(cost, tail if splits > 1 else 0, splits, early_heads, prepass_sms)
