"""From which sizes on quantizing is expected to pay, for calls that cannot be timed.

Quantizing K and V must be spread over enough queries, and the launches over enough work.
docs/routing.md says what each figure rests on.
"""

from typing import NamedTuple

import torch

from ..backends.features import features_of
from ..utils.tracing import replaced
from .request import Request, count_dense
from .workload import Target, Workload


class Least(NamedTuple):
    queries: int
    keys: int
    pairs: int = 0
    operations: int = 0

    def met_by(self, work: Workload) -> bool:
        return (
            work.keys >= self.keys
            and work.queries >= self.queries
            and work.pairs() >= self.pairs
            and work.operations() >= self.operations
        )


# Below this a call takes a few tens of microseconds, or is bound by memory. It is never timed.
WORTH_TIMING = Least(256, 256, operations=4 * 10**9)
# On GeForce cards, and wherever torch has only its memory-efficient kernel
WEAK_BASELINE = Least(1024, 512, operations=10**10)
# Against FlashAttention or cuDNN, on other cards
WIDE_HEADS = Least(2048, 1024, pairs=10**8)
NARROW_HEADS = Least(3072, 1024, pairs=4 * 10**8)
# Ordering and choosing cost about as much as a few thousand keys. Dense tokens do not count.
SPARSE = Least(4096, 8192)
# Fewer queries than keys are the end of a cached sequence from these sizes on. Below them they are
# taken for cross-attention, from audio or to a prompt, which has at most 2,048 tokens.
CACHED_PREFIX = Least(1024, 2049)
MOST_DENSITY = 0.5


def expects_gain(work: Workload, target: Target, train: bool) -> bool:
    assert target.capability is not None
    if target.weak_baseline:
        return WEAK_BASELINE.met_by(work)
    behind_cudnn = target.backend and not features_of(target.backend).warp_specialized
    if 9 <= target.capability[0] < 12 and behind_cudnn:
        return False  # cuDNN has wgmma or tcgen05 there
    if work.causal:  # the average query sees half of the keys
        work = replaced(work, queries=work.queries // 2, causal=False)
    if work.head_dim > 192:
        return WIDE_HEADS.met_by(work)
    if train:  # cuDNN's backward pass is at its best on narrow heads
        return False
    # An additive mask with a row for each query may have to be read for every score.
    dense_bias = work.mask_by_query and work.mask_dtype != torch.bool
    return not dense_bias and NARROW_HEADS.met_by(work)


def expects_sparse_gain(work: Workload, request: Request) -> bool:
    if request.density is not None and request.density > MOST_DENSITY:
        return False
    return SPARSE.met_by(replaced(work, keys=work.keys - count_dense(request, work.keys)))
