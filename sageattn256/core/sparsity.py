"""What a call with `density` asks for, what is selected for it, and the constants in between.

Errors quoted here are relative L2 on DINOv2's activations at density 0.2, in exact arithmetic.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

POOL = 32  # keys that one pooled key stands for
QUERY_STRIDE = 4  # a pooled query is the mean of every fourth; all of them choose no better
DIRECTIONS = 16  # principal directions that keys are projected on; 8 give a seventh more error
DIRECTION_SAMPLES = 256  # tokens per KV head that the directions are found from
DIRECTION_ROUNDS = 2  # of subspace iteration
FEATURE_RMS = 32.0  # of the leading direction, in INT8
HALVING_ROUNDS = 6  # of 2-means
# A part is sampled at least this densely, by a power of two of tokens within these bounds.
PART_SAMPLE_STRIDE, FEWEST_PART_SAMPLES, MOST_PART_SAMPLES = 12, 64, 1024
BINS = 256  # of the histograms from which the kernels take a median or a threshold
# Pooling errs by a pool's weight and by how unlike its keys are. A tile's priority is its share of
# the softmax times this power of their variance, which gives a quarter less error than 0 would.
VARIANCE_POWER = 1.5
VARIANCE_LIMIT = 2.0  # times the head's, so that an outlier of no weight does not claim its column


class Selection(NamedTuple):
    """Pools and tiles are runs of positions: position i holds token order[i] of Q, K and V."""

    order: Tensor  # int32 (batch, KV heads, tokens): dense tokens first, masked ones last
    pooled_k: Tensor  # (batch, KV heads, pools, head_dim), in K's dtype
    pooled_v: Tensor  # the same in V's
    pooled_bias: Tensor  # float32 (batch, KV heads, pools), added to the logit; -inf if all masked
    chosen: Tensor  # uint8 (batch, heads, query blocks, key tiles): 1 in full, 0 by pooled keys


@dataclass(frozen=True)
class Sparsity:
    """Self-attention that computes `density` of its tiles in full, the diagonal at the least.

    Rows and columns of tiles that hold a dense token come on top of that share. So do rows that
    hold a masked token: it has no key by which to place it, and its query may still matter.
    """

    tokens: int
    density: float
    cta_q: int
    cta_k: int
    dense_tokens: range = range(0)  # within the tokens, and with step 1

    @property
    def pools(self) -> int:
        return math.ceil(self.tokens / POOL)

    @property
    def query_blocks(self) -> int:
        return math.ceil(self.tokens / self.cta_q)

    @property
    def key_tiles(self) -> int:
        return math.ceil(self.tokens / self.cta_k)

    @property
    def units(self) -> list[int]:
        """A part is halved at a multiple of the first of these that has one inside it.

        Tiles and pools then hold whole parts, and not the ends of two unrelated ones.
        """
        sizes = {math.lcm(self.cta_q, self.cta_k), self.cta_q, self.cta_k, POOL}
        return sorted(sizes, reverse=True)

    def part_samples(self) -> list[int]:
        """For each level of halving, the tokens that a part's direction is found from."""
        samples, parts = [], {(len(self.dense_tokens), self.tokens)}
        while cuts := [(a, cut, b) for a, b in parts if (cut := self._middle(a, b)) < b]:
            largest = max(end - start for start, _, end in cuts)
            count = 1 << (largest // PART_SAMPLE_STRIDE).bit_length()
            samples.append(min(max(count, FEWEST_PART_SAMPLES), MOST_PART_SAMPLES))
            halves = (half for start, cut, end in cuts for half in ((start, cut), (cut, end)))
            # Parts that lie a whole largest unit apart are cut alike, so one stands for all.
            parts = {(a % self.units[0], a % self.units[0] + b - a) for a, b in halves}
        return samples

    def _middle(self, start: int, end: int) -> int:
        for unit in self.units:
            first, last = start // unit, math.ceil(end / unit)
            if last - first > 1:
                return (first + last) // 2 * unit
        return end
