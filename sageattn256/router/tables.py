"""From which sizes on quantizing is expected to pay, for calls that cannot be timed.

Quantizing K and V must be spread over enough queries, and the launches over enough work.
docs/routing.md says what each figure rests on.
"""

from typing import NamedTuple

import torch

from ..backends.features import features_of
from ..utils.tracing import replaced
from .call import Call, Target


class Least(NamedTuple):
    queries: int
    keys: int
    pairs: int = 0
    operations: int = 0

    def met_by(self, call: Call) -> bool:
        return (
            call.keys >= self.keys
            and call.queries >= self.queries
            and call.pairs() >= self.pairs
            and call.operations() >= self.operations
        )


# Below this a call takes a few tens of microseconds, or is bound by memory. It is never timed.
WORTH_TIMING = Least(256, 256, operations=4 * 10**9)
# On GeForce cards, and wherever torch has only its memory-efficient kernel
WEAK_RIVAL = Least(1024, 512, operations=10**10)
# Against FlashAttention or cuDNN, on other cards
WIDE_HEADS = Least(2048, 1024, pairs=10**8)
NARROW_HEADS = Least(3072, 1024, pairs=4 * 10**8)
# For `density`, whose ordering and choosing cost about as much as a few thousand keys
SPARSE = Least(8192, 8192)
MOST_DENSITY = 0.5


def expects_gain(call: Call, target: Target, train: bool) -> bool:
    assert target.capability is not None
    if target.weak_rival:
        return WEAK_RIVAL.met_by(call)
    behind_cudnn = target.backend and not features_of(target.backend).warp_specialized
    if 9 <= target.capability[0] < 12 and behind_cudnn:
        return False  # cuDNN has wgmma or tcgen05 there
    if call.causal:  # the average query sees half of the keys
        call = replaced(call, queries=call.queries // 2, causal=False)
    if call.head_dim > 192:
        return WIDE_HEADS.met_by(call)
    if train:  # cuDNN's backward pass is at its best on narrow heads
        return False
    # An additive mask with a row for each query may have to be read for every score.
    dense_bias = call.mask is not None and call.mask.by_query and call.mask.dtype != torch.bool
    return not dense_bias and NARROW_HEADS.met_by(call)


def expects_sparse_gain(call: Call, density: float) -> bool:
    return density <= MOST_DENSITY and SPARSE.met_by(call)
