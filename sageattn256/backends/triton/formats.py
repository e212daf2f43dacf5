"""Magnitudes and rounding."""

import torch
import triton
import triton.language as tl

STORAGE = {"int8": torch.int8, "fp8": torch.float8_e4m3fn, "fp16": torch.float16}

FLOAT_MAX = tl.constexpr(torch.finfo(torch.float32).max)
INF = tl.constexpr(float("inf"))
_INF_BITS = tl.constexpr(0x7F800000)
# Adding this rounds a small float to an integer, which the low bits of the sum then hold.
ROUNDER = tl.constexpr(1.5 * 2**23)


@triton.jit
def row_sizes(x: tl.tensor) -> tuple:
    """Each row's largest magnitude and whether the row is finite. The size is 0 where it is not."""
    bits = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)  # a float maximum would skip NaN
    finite = bits < _INF_BITS
    return tl.where(finite, bits, 0).to(tl.float32, bitcast=True), finite


@triton.jit
def low_byte(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def nearest(x: tl.tensor) -> tl.tensor:
    return x + ROUNDER - ROUNDER


@triton.jit
def round_to(x: tl.tensor, FORMAT: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """`dtype` is the format's own, or float16 for widened integers."""
    if dtype == tl.int8:
        rounded = low_byte(x + ROUNDER)
    elif FORMAT == "int8":
        rounded = nearest(x).to(dtype)
    else:
        rounded = x.to(dtype)
    return rounded
