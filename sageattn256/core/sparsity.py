"""What a call with `density` or `max_error` asks for, and the constants by which it selects.

Errors quoted here are relative L2 on real activations, at densities of 0.1 to 0.2.
"""

import math
from dataclasses import dataclass, field

from .problem import Problem
from .recipe import Precision

POOL = 32  # keys that are chosen together, or that one pooled key stands for
DIRECTIONS = 16  # principal directions that tokens are projected on; 8 give a seventh more error
DIRECTION_SAMPLES = 256  # tokens per KV head that the directions are found from
DIRECTION_ROUNDS = 2  # of subspace iteration
FEATURE_RMS = 32.0  # of the leading direction, in INT8
HALVING_ROUNDS = 6  # of 2-means
# A part is sampled at least this densely, by a power of two of tokens within these bounds.
PART_SAMPLE_STRIDE, FEWEST_PART_SAMPLES, MOST_PART_SAMPLES = 12, 64, 1024

# A pooled key is exact for one query: the mean, moved this many standard deviations towards the
# pool, as the queries are that give the pool weight. The mean itself gives a twentieth more error.
TILT = 1.0
# For all other queries pooling underestimates the weight, by about half the variance of the pool's
# logits. A share of that variance, up to a limit, is added back, for a twentieth less error again.
LIFT_SHARE, LIFT_LIMIT = 0.25, 0.75
# Pooling errs by a pool's weight and by how unlike its keys are. A pool's harm to a query is its
# share of the softmax times this power of their variance, and its priority sums their squares.
# Every query counts: every second one would save 7% of a call's time, and err 8% more.
VARIANCE_POWER = 1.5
# Bounds on that variance, over the head's. The features may miss how keys differ, and an outlier of
# no weight must not claim its pool for every query.
VARIANCE_FLOOR, VARIANCE_LIMIT = 0.02, 2.0
# Priorities from 2^LOWEST_PRIORITY_LOG2 up fall into bins on a logarithmic scale. The first and the
# last are for pools that are never and always chosen.
BINS, BINS_AN_OCTAVE, LOWEST_PRIORITY_LOG2 = 256, 4, -53

PROBES = 128  # queries per head on which `max_error` is checked; with 32 a head errs twice as much
DENSE_ABOVE = 0.95  # under a budget: at a higher density the pooled keys cost what they save
LINEAR_FROM = 0.03  # the least budget with room for the linear softmax, which errs by up to 2.3%
# What rounding adds to the error, as measured on Gaussian data and on real layers. A format of Q
# and K gives a logit a noise in proportion to the logits' spread, up to where they count as coarse.
# Those of P and V give each term of a row's sum a relative noise. All else comes to the floor.
LOGIT_NOISE = {"int8": (0.01, 0.04), "fp8": (0.039, 0.08)}
TERM_NOISE = {"int8": 0.0125, "fp8": 0.036, "fp16": 0.003}
LINEAR_TERM_NOISE = 0.0195
ROUNDING_FLOOR = 0.005


def term_noise(precision: Precision) -> float:
    return LINEAR_TERM_NOISE if precision.softmax == "linear" else TERM_NOISE[precision.pv]


def gaussian_error(precision: Precision) -> float:
    """The error that those noises give a dense call on Gaussian data."""
    return math.hypot(LOGIT_NOISE[precision.qk][0], term_noise(precision), ROUNDING_FLOOR)


def is_always_dense(problem: Problem) -> bool:
    """Whether all the queries are dense tokens, or rounding alone uses up the budget."""
    dense, prefix = problem.dense_tokens, max(problem.keys - problem.queries, 0)
    no_room = problem.max_error is not None and problem.max_error <= ROUNDING_FLOOR
    return no_room or (dense.start <= prefix and dense.stop == problem.keys)


@dataclass(frozen=True)
class Sparsity:
    """Attention in which each block of `cta_q` queries takes some pools of keys in full.

    They come to `density` of the pairs, or to as few as keep a head within `max_error`. A block's
    pools fill whole tiles of `cta_k` keys. Blocks and pools with a dense token come on top.
    """

    queries: int
    keys: int
    cta_q: int
    cta_k: int
    density: float | None = None
    max_error: float | None = None
    dense_tokens: range = range(0)  # within the keys, and with step 1
    precision: Precision = field(default_factory=Precision)

    @classmethod
    def of(cls, problem: Problem, precision: Precision, cta_q: int, cta_k: int) -> "Sparsity":
        wanted = problem.density, problem.max_error, problem.dense_tokens
        return cls(problem.queries, problem.keys, cta_q, cta_k, *wanted, precision)

    @property
    def shares_order(self) -> bool:
        """Whether queries take the order of their own keys, which a block then always chooses.

        A masked token has no key by which to be placed, so its block chooses all pools.
        """
        return self.queries == self.keys

    @property
    def dense_queries(self) -> range:
        """The queries count as the last tokens, as they are behind a cached prefix."""
        prefix = self.keys - self.queries
        start, stop = (
            max(x - prefix, 0) for x in (self.dense_tokens.start, self.dense_tokens.stop)
        )
        return range(start, stop) if prefix >= 0 else range(0)

    @property
    def pools(self) -> int:
        return math.ceil(self.keys / POOL)

    @property
    def tile_pools(self) -> int:
        return self.cta_k // POOL

    @property
    def query_blocks(self) -> int:
        return math.ceil(self.queries / self.cta_q)

    @property
    def units(self) -> tuple[int, int]:
        """A part is halved at a multiple of the first of these that has one inside it.

        Blocks and pools then hold whole parts, and not the ends of two unrelated ones.
        """
        return self.cta_q, POOL

    def part_samples(self) -> list[int]:
        """For each level of halving, the tokens that a part's direction is found from."""
        samples = []
        parts = {(len(self.dense_tokens), self.keys), (len(self.dense_queries), self.queries)}
        while cuts := [(a, cut, b) for a, b in parts if (cut := self._middle(a, b)) < b]:
            largest = max(end - start for start, _, end in cuts)
            count = 1 << (largest // PART_SAMPLE_STRIDE).bit_length()
            samples.append(min(max(count, FEWEST_PART_SAMPLES), MOST_PART_SAMPLES))
            halves = (half for start, cut, end in cuts for half in ((start, cut), (cut, end)))
            # Parts that lie whole blocks apart are cut alike, so one stands for all.
            parts = {(a % self.cta_q, a % self.cta_q + b - a) for a, b in halves}
        return samples

    def _middle(self, start: int, end: int) -> int:
        for unit in self.units:
            first, last = start // unit, math.ceil(end / unit)
            if last - first > 1:
                return (first + last) // 2 * unit
        return end
