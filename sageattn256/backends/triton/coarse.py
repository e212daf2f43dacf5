"""Logits that are too coarse in 8 bits are taken from the caller's Q and K instead.

A key is coarse for a work tile if its scale times the largest of the queries' exceeds the limit.
The code for that would slow the attention loop down, so work tiles with such a key are left to a
second launch, which is compiled with it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .layout import Strided, load_rows, rows_of
from .quantize import Scales

_CHANNELS = tl.constexpr(32)  # in one product
_SCAN = tl.constexpr(256)  # key tiles that are searched at once


class Factors(NamedTuple):
    """A call's numbers for its coarse logits."""

    logit_scale: Any
    coarse_scale: Any  # recipe.coarse_scale


@triton.jit
def is_coarse(q_scale: tl.tensor, k_scale: tl.tensor, factors: Factors) -> tl.tensor:
    """For each of these key scales. One that is NaN, on either side, makes nothing coarse."""
    return tl.max(tl.where(q_scale > 0, q_scale, 0.0), 0) * k_scale > factors.coarse_scale


@triton.jit
def has_coarse_key(
    q_scale: tl.tensor, scales: Scales, factors: Factors, work: tl.tuple
) -> tl.tensor:
    largest = tl.zeros([_SCAN], tl.float32)
    for scanned in range(0, work.tiles, _SCAN):
        each = scanned + tl.arange(0, _SCAN)
        found = tl.load(scales.largest_key + work.first + each, each < work.tiles, other=0.0)
        largest = tl.maximum(largest, found)
    return is_coarse(q_scale, tl.max(largest, 0), factors)


@triton.jit
def logits_from_inputs(
    q: Strided,
    k: Strided,
    factors: Factors,
    scales: Scales,
    work: tl.tuple,
    query: tl.tensor,
    key: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """K's mean comes off these logits as off the others."""
    q_rows = rows_of(q, work.entry, work.head, work.start + query)
    k_rows = rows_of(k, work.entry, work.kv_head, work.key_start + key)
    # TF32 holds both 16-bit types exactly.
    wide: tl.constexpr = q.data.dtype.element_ty.is_fp32() or k.data.dtype.element_ty.is_fp32()
    products = tl.zeros([query.shape[0], key.shape[0]], tl.float32)
    for first in tl.range(0, WIDTH, _CHANNELS, num_stages=1):
        channels = first + tl.arange(0, _CHANNELS)
        a = load_rows(q, q_rows, query < work.queries, channels)
        b = load_rows(k, k_rows, key < work.keys, channels)
        products = tl.dot(a, tl.trans(b), products, input_precision="tf32x3" if wide else "tf32")
    slot = work.own * query.shape[0] + tl.arange(0, query.shape[0])
    return products * factors.logit_scale - tl.load(scales.lse_shift + slot)[:, None]
