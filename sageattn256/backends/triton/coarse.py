"""Logits that are too coarse in 8 bits are taken from the caller's Q and K instead.

A key is coarse for a work tile if its scale times the largest of the queries' exceeds the limit.
The code for such keys would slow the attention loop down. So that loop masks them, and a loop
before it takes them alone.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .layout import Strided, load_rows, rows_of
from .quantize import Scales
from .scores import WorkTile, positions

TILES_SCANNED = tl.constexpr(256)  # key tiles that are searched at once
_CHANNELS = tl.constexpr(16)  # in one product; more would spill registers


class CoarseKeys(NamedTuple):
    """Those of one work tile."""

    above: Any  # the key scale that they exceed; one that is NaN exceeds nothing
    first: Any  # the range of key tiles that they lie in
    end: Any


@triton.jit
def find_coarse_keys(
    q_scale: tl.tensor, scales: Scales, work: WorkTile, coarse_scale: tl.tensor
) -> CoarseKeys:
    above = coarse_scale / tl.max(tl.where(q_scale > 0, q_scale, 0.0), 0)
    first, end = (
        tl.zeros([TILES_SCANNED], tl.int32) + work.tiles,
        tl.zeros([TILES_SCANNED], tl.int32),
    )
    for scanned in range(0, work.tiles, TILES_SCANNED):
        each = scanned + tl.arange(0, TILES_SCANNED)
        found = (
            tl.load(scales.largest_key + work.first + each, each < work.tiles, other=0.0) > above
        )
        first, end = tl.where(found, tl.minimum(first, each), first), tl.where(found, each + 1, end)
    return CoarseKeys(above, tl.min(first, 0), tl.max(end, 0))


@triton.jit
def with_coarse_logits(
    others: tl.tensor,
    q: Strided,
    k: Strided,
    logit_scale: tl.tensor,
    above: tl.tensor,
    scales: Scales,
    work: WorkTile,
    tile: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """A tile's logits: those of the coarse keys, and `others` elsewhere."""
    QUERIES: tl.constexpr = others.shape[0]
    KEYS: tl.constexpr = others.shape[1]
    query, key = positions(work, tile, QUERIES, KEYS)
    q_rows = rows_of(q, work.entry, work.head, work.start + query)
    k_rows = rows_of(k, work.entry, work.kv_head, work.key_start + key)
    # TF32 holds both 16-bit types exactly.
    wide: tl.constexpr = q.data.dtype.element_ty.is_fp32() or k.data.dtype.element_ty.is_fp32()
    products = tl.zeros([QUERIES, KEYS], tl.float32)
    for first in tl.range(0, WIDTH, _CHANNELS, num_stages=1):
        channels = first + tl.arange(0, _CHANNELS)
        a = load_rows(q, q_rows, query < work.queries, channels)
        b = load_rows(k, k_rows, key < work.keys, channels)
        products = tl.dot(a, tl.trans(b), products, input_precision="tf32x3" if wide else "tf32")
    # K's mean comes off these logits as off the others. A query that is not finite gives NaN.
    slot = work.own * QUERIES + tl.arange(0, QUERIES)
    of_mean = tl.load(scales.lse_shift + slot) + 0 * tl.load(scales.query + slot)
    coarse = tl.load(scales.key + work.first * KEYS + key) > above
    return tl.where(coarse[None, :], products * logit_scale - of_mean[:, None], others)
