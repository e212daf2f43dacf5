"""Masks, and which keys some query attends to. The others shape no mean and no shared scale."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...core import recipe
from .formats import INF
from .layout import (
    Sizes,
    Strided,
    decoded,
    elements,
    first_tile,
    key_span,
    plain,
    program,
    query_span,
    rows_of,
)

_MASKED_BIAS = tl.constexpr(recipe.MASKED_BIAS)
_ROWS = tl.constexpr(32)
_SCAN = tl.constexpr(1024)


class UnmaskedKeys(NamedTuple):
    """The keys that some query attends to, in workspace tiles."""

    flags: Any
    keys: Any  # the unmasked keys' positions, in order
    counts: Any  # one for each sequence and head
    heads: int  # opaque; 0 without a mask, and 1 serves all KV heads if it has no head axis
    tile: int  # opaque


@triton.jit
def apply_mask(logits: tl.tensor, values: tl.tensor) -> tl.tensor:
    if values.dtype.is_int():
        logits = tl.where(values != 0, logits, -INF)
    else:
        bias = values.to(tl.float32)
        logits = tl.where(bias == -INF, -INF, logits + bias)
    return logits


@triton.jit
def unmasked_offset(
    unmasked: UnmaskedKeys, sizes: Sizes, entry: tl.tensor, kv_head: tl.tensor
) -> tl.tensor:
    """Where a head begins in `unmasked.flags` and `unmasked.keys`."""
    heads, tile = tl.maximum(plain(unmasked.heads), 1), plain(unmasked.tile)
    return first_tile(sizes, entry, key_span(sizes, entry), kv_head % heads, heads, tile) * tile


@triton.jit
def unmasked_keys(mask: Strided, unmasked: UnmaskedKeys, sizes: Sizes, TILE: tl.constexpr) -> None:
    """Flag one tile's unmasked keys."""
    entry, kv_head, tile = program(plain(unmasked.heads), sizes.keys, TILE)
    _, queries = query_span(sizes, entry)
    _, keys = key_span(sizes, entry)
    if tile * TILE >= keys:
        return
    causal = plain(sizes.causal) != 0
    group = plain(sizes.heads) // plain(sizes.kv_heads)
    key = tile * TILE + tl.arange(0, TILE)

    # From the last query up, since that one sees the most. An axis that broadcasts is read once.
    lowest = tl.where(causal, tile * TILE, 0)
    bands = tl.where(decoded(mask.token) == 0, 1, tl.cdiv(queries - lowest, _ROWS))
    steps = bands * tl.where(decoded(mask.head) == 0, 1, group)
    unseen = (key < keys).to(tl.int32)
    step = 0
    while (step < steps) & (tl.max(unseen, 0) != 0):
        query = queries - 1 - step % bands * _ROWS - tl.arange(0, _ROWS)
        visible = (key < keys)[None, :] & (query[:, None] >= tl.where(causal, key, 0)[None, :])
        rows = rows_of(mask, entry, kv_head * group + step // bands, query)
        values = tl.load(elements(mask, rows, key), visible, other=0)
        masked = apply_mask(tl.zeros(values.shape, tl.float32), values) <= _MASKED_BIAS
        unseen &= tl.min((masked | ~visible).to(tl.int32), 0)
        step += 1
    flags = unmasked.flags + unmasked_offset(unmasked, sizes, entry, kv_head)
    tl.store(flags + key, ((key < keys) & (unseen == 0)).to(tl.int8))


@triton.jit
def rank_unmasked_keys(unmasked: UnmaskedKeys, sizes: Sizes) -> None:
    """List and count one head's unmasked keys, so that a sample can be drawn from them alone."""
    entry = tl.program_id(0) // plain(unmasked.heads)
    offset = unmasked_offset(unmasked, sizes, entry, tl.program_id(0))
    _, keys = key_span(sizes, entry)
    count = 0
    for first in range(0, keys, _SCAN):
        key = first + tl.arange(0, _SCAN)
        flags = tl.load(unmasked.flags + offset + key, key < keys, other=0).to(tl.int32)
        tl.store(unmasked.keys + offset + count + tl.cumsum(flags, 0) - 1, key, flags != 0)
        count += tl.sum(flags, 0)
    tl.store(unmasked.counts + tl.program_id(0), count)
