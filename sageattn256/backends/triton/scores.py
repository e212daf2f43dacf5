"""Work tiles, and their logits against a tile of keys."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .formats import INF
from .layout import (
    Sizes,
    Strided,
    elements,
    first_tile,
    key_span,
    plain,
    program,
    query_span,
    rows_of,
)
from .masks import apply_mask
from .quantize import Scales


class WorkTile(NamedTuple):
    """One program's block of one head's queries."""

    entry: Any
    head: Any
    kv_head: Any
    block: Any  # negative past the sequence's end
    start: Any  # the sequence's first query
    queries: Any  # of the sequence
    key_start: Any
    keys: Any
    own: Any  # the number of its tile of Q in the workspace
    first: Any  # and of its first key tile
    tiles: Any  # how many it attends to
    causal: Any


@triton.jit
def work_tile(sizes: Sizes, QUERIES: tl.constexpr, KEYS: tl.constexpr) -> WorkTile:
    heads, kv_heads = plain(sizes.heads), plain(sizes.kv_heads)
    entry, head, block = program(heads, sizes.queries, QUERIES)
    start, queries = query_span(sizes, entry)
    block = tl.cdiv(queries, QUERIES) - 1 - block  # under causality the last has the most to do
    kv_head = head // (heads // kv_heads)
    key_start, keys = key_span(sizes, entry)
    first = first_tile(sizes, entry, (key_start, keys), kv_head, kv_heads, KEYS)
    own = first_tile(sizes, entry, (start, queries), head, heads, QUERIES) + block
    causal = plain(sizes.causal) != 0
    tiles = tl.cdiv(tl.where(causal, tl.minimum(keys, (block + 1) * QUERIES), keys), KEYS)
    return WorkTile(
        entry, head, kv_head, block, start, queries, key_start, keys, own, first, tiles, causal
    )


@triton.jit
def load_block(
    source: "tl.tensor | tl.tensor_descriptor",
    index: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    if isinstance(source, tl.tensor):
        offsets = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        block = tl.load(source + index * (ROWS * COLUMNS) + offsets)
    else:
        block = tl.reshape(source.load([index.to(tl.int32), 0, 0]), (ROWS, COLUMNS))
    return block


@triton.jit
def positions(work: WorkTile, tile: tl.tensor, QUERIES: tl.constexpr, KEYS: tl.constexpr) -> tuple:
    """Of a tile's queries and keys, within their sequence."""
    return work.block * QUERIES + tl.arange(0, QUERIES), tl.arange(0, KEYS) + tile * KEYS


@triton.jit
def scaled_scores(
    scores: tl.tensor,
    q_scale: tl.tensor,
    above: tl.tensor,
    scales: Scales,
    work: WorkTile,
    tile: tl.tensor,
) -> tl.tensor:
    """The logits of any tile, where each key has its own scale. They are -inf for one `above`."""
    KEYS: tl.constexpr = scores.shape[1]
    k_scale = tl.load(scales.key + work.first * KEYS + (tile * KEYS + tl.arange(0, KEYS)))[None, :]
    return tl.where(k_scale > above, -INF, scores.to(tl.float32) * k_scale * q_scale[:, None])


@triton.jit
def masked(logits: tl.tensor, mask: "Strided | None", work: WorkTile, tile: tl.tensor) -> tl.tensor:
    """A tile's logits after the mask, the causal diagonal and the sequence's end."""
    KEYS: tl.constexpr = logits.shape[1]
    keys = work.keys
    query, key = positions(work, tile, logits.shape[0], KEYS)
    if mask is not None:
        rows = rows_of(mask, work.entry, work.head, tl.minimum(query, work.queries - 1))
        pointers = elements(mask, rows, key)
        logits = apply_mask(logits, tl.load(pointers, (key < keys)[None, :], other=0))
    last = tl.where(work.causal, tl.minimum(query, keys - 1), keys - 1) - tile * KEYS
    return tl.where(tl.arange(0, KEYS)[None, :] <= last[:, None], logits, -INF)
