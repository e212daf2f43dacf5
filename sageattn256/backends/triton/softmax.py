"""The softmax of one tile, and its merge into the running output.

A tile's P fills its format in every row. Both ways to make it return P and, relative to the row's
largest logit in the tile: the sum of the weights, what a P of 1 is worth in the output, and the
sum of P. The sums are taken before rounding.
"""

import math

import triton
import triton.language as tl

from ... import recipe
from .formats import ROUNDER, low_byte, round_to
from .quantize import operand_order

_LOG2_E = tl.constexpr(math.log2(math.e))
_FLOAT_LIFT = tl.constexpr(int(math.log2(recipe.P_LIMIT["fp8"])))
_TWO_TO_24_BITS = tl.constexpr(0x4B800000)
_FP16_HEADROOM = tl.constexpr(1024.0)  # lifts a mean of V, at most 7, clear of the subnormals
_SMALLEST_UNIT = tl.constexpr(2.0**-120)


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
    best: tl.tensor,
    scale: tl.tensor,
    v_scale: tl.tensor,
    LIMIT: tl.constexpr,
    dtype: tl.constexpr,
) -> tuple:
    """For a tile with one K scale, one V scale and nothing masked. Most of the time goes here."""
    # A float P's limit is a power of two, which the exponent takes in for free.
    LIFT: tl.constexpr = 0 if dtype == tl.int8 else _FLOAT_LIFT
    GAIN: tl.constexpr = 2.0**LIFT
    rate = scale * _LOG2_E
    if scores.dtype == tl.int32:
        # One integer addition gives the float 2^24 + score - best. The offset that takes 2^24 out
        # is exact for a rate up to 2, where the scores' rounding has long since chosen the winner.
        rate = tl.minimum(rate, 2.0)
        below = (scores + (-best[:, None] + _TWO_TO_24_BITS)).to(tl.float32, bitcast=True)
        p = tl.exp2(below * rate[:, None] + (rate * -(2.0**24) + LIFT)[:, None])
    else:
        p = tl.exp2((scores - best[:, None]) * rate[:, None] + LIFT)
    total = tl.sum(p, 1) * (1 / GAIN)
    unit = tl.zeros_like(total) + v_scale * (1 / LIMIT)
    return _stretch(p, LIMIT / GAIN, dtype), total, unit, total * LIMIT


@triton.jit
def uneven_weights(
    logits: tl.tensor, top: tl.tensor, v_scale: tl.tensor, LIMIT: tl.constexpr, dtype: tl.constexpr
) -> tuple:
    """For any tile. Each key's V scale moves into P."""
    p = exp(logits - top[:, None])
    total = tl.sum(p, 1)
    weighted = p * v_scale[None, :]
    unit = tl.maximum(tl.max(weighted, 1), 1e-30) * (1 / LIMIT)
    factor = 1 / unit
    p = _stretch(weighted, factor[:, None], dtype)
    return p, total, unit, tl.sum(weighted, 1) * factor


@triton.jit
def merge_factors(
    unit: tl.tensor,
    mass: tl.tensor,
    tile_unit: tl.tensor,
    tile_sum: tl.tensor,
    ACCUMULATOR: tl.constexpr,
) -> tuple:
    """How a tile's product joins an output in `unit`, whose V scales weigh `mass` so far.

    Returns the new unit and mass, and the two factors that `merge` takes.
    """
    tile_mass = tile_unit * tile_sum
    mass += tile_mass
    if ACCUMULATOR == "fp16":
        # A weighted mean of the stored V cannot overflow, and never stalls as a long sum would.
        new_unit = mass * (1 / _FP16_HEADROOM)
        first = (1 / tl.maximum(tile_sum, 1.0) * _FP16_HEADROOM).to(tl.float16)
        second = (tile_mass / tl.maximum(mass, _SMALLEST_UNIT)).to(tl.float16)
    else:
        # In the tile's own unit a merge is one multiply-add. A tile too faint to show in float32
        # is counted as a little less faint, which keeps the output in range.
        new_unit = tl.maximum(tile_unit, tl.maximum(mass * 2.0**-64, _SMALLEST_UNIT))
        first = unit / new_unit
        second = first
    return new_unit, mass, first[:, None], second[:, None]


@triton.jit
def merge(out: tl.tensor, product: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    if out.dtype == tl.float16:
        out += (product * first - out) * second
    else:
        out = out * first + product.to(tl.float32)
    return out
