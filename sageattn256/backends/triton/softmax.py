"""The softmax of one tile, and its merge into the running output.

A tile's P fills its format in every row. Both ways to make it return P and, relative to the row's
largest logit in the tile (`tile_max`): the sum of the weights (`tile_sum`), what a P of 1 is worth
in the output (`p_scale`), and the sum of P (`p_sum`). The sums are taken before rounding.
"""

import math

import triton
import triton.language as tl

from ...core import recipe
from .formats import ROUNDER, low_byte, round_to
from .quantize import operand_order

_LOG2_E = tl.constexpr(math.log2(math.e))
_FLOAT_LIFT = tl.constexpr(int(math.log2(recipe.P_LIMIT["fp8"])))
_TWO_TO_24_BITS = tl.constexpr(0x4B800000)
_FP16_HEADROOM = tl.constexpr(1024.0)  # lifts a mean of V, at most 7, clear of the subnormals
_SMALLEST_SCALE = tl.constexpr(2.0**-120)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * _LOG2_E)


@triton.jit
def _stretch(p: tl.tensor, factor: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Triton multiplies no unsigned bytes, so an integer P is P - 128, rounded here."""
    return tl.fma(p, factor, ROUNDER - 128) if dtype == tl.int8 else p * factor


@triton.jit
def pack_weights(p: tl.tensor, FORMAT: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Apart from the two ways to make P, since bytes that leave a branch get unpacked."""
    packed = low_byte(p) if dtype == tl.int8 else round_to(p, FORMAT, dtype)
    return packed if dtype == tl.float16 else operand_order(packed)


@triton.jit
def even_weights(
    scores: tl.tensor,
    max_score: tl.tensor,
    scale: tl.tensor,
    v_scale: tl.tensor,
    LIMIT: tl.constexpr,
    dtype: tl.constexpr,
) -> tuple:
    """For a tile with one K scale, one V scale, and no masked or uncentred key: the fast path."""
    # A float P's limit is a power of two, which the exponent takes in for free.
    LIFT: tl.constexpr = 0 if dtype == tl.int8 else _FLOAT_LIFT
    GAIN: tl.constexpr = 2.0**LIFT
    rate = scale * _LOG2_E
    if scores.dtype == tl.int32:
        # One integer addition gives the float 2^24 + score - max_score. The offset that takes 2^24
        # out is exact for a rate up to 2, where rounding the scores has long chosen the winner.
        rate = tl.minimum(rate, 2.0)
        below = (scores + (-max_score[:, None] + _TWO_TO_24_BITS)).to(tl.float32, bitcast=True)
        p = tl.exp2(tl.fma(below, rate[:, None], (rate * -(2.0**24) + LIFT)[:, None]))
    else:
        p = tl.exp2((scores - max_score[:, None]) * rate[:, None] + LIFT)
    tile_sum = tl.sum(p, 1) * (1 / GAIN)
    p_scale = tl.zeros_like(tile_sum) + v_scale * (1 / LIMIT)
    return _stretch(p, LIMIT / GAIN, dtype), tile_sum, p_scale, tile_sum * LIMIT


@triton.jit
def uneven_weights(
    logits: tl.tensor,
    tile_max: tl.tensor,
    v_scale: tl.tensor,
    LIMIT: tl.constexpr,
    dtype: tl.constexpr,
) -> tuple:
    """For any tile. Each key's V scale moves into P."""
    p = exp(logits - tile_max[:, None])
    tile_sum = tl.sum(p, 1)
    weighted = p * v_scale[None, :]
    p_scale = tl.maximum(tl.max(weighted, 1), 1e-30) * (1 / LIMIT)
    factor = 1 / p_scale
    p = _stretch(weighted, factor[:, None], dtype)
    return p, tile_sum, p_scale, tl.sum(weighted, 1) * factor


@triton.jit
def merge_factors(
    o_scale: tl.tensor,
    weighted_sum: tl.tensor,
    p_scale: tl.tensor,
    p_sum: tl.tensor,
    ACCUMULATOR: tl.constexpr,
) -> tuple:
    """How a tile's product joins O. `weighted_sum` is the row sum with each key times its V scale.

    Returns the new `o_scale` and `weighted_sum`, and the two factors that `merge` takes.
    """
    tile_weighted_sum = p_scale * p_sum
    weighted_sum += tile_weighted_sum
    if ACCUMULATOR == "fp16":
        # A weighted mean of the stored V cannot overflow, and never stalls as a long sum would.
        new_scale = weighted_sum * (1 / _FP16_HEADROOM)
        first = (1 / tl.maximum(p_sum, 1.0) * _FP16_HEADROOM).to(tl.float16)
        second = (tile_weighted_sum / tl.maximum(weighted_sum, _SMALLEST_SCALE)).to(tl.float16)
    else:
        # With O in P's scale a merge is one multiply-add. A tile too small to show in float32
        # is counted as a little larger, which keeps O in range.
        new_scale = tl.maximum(p_scale, tl.maximum(weighted_sum * 2.0**-64, _SMALLEST_SCALE))
        first = o_scale / new_scale
        second = first
    return new_scale, weighted_sum, first[:, None], second[:, None]


@triton.jit
def merge(o: tl.tensor, product: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    if o.dtype == tl.float16:
        o += (product * first - o) * second
    else:
        o = o * first + product.to(tl.float32)
    return o
