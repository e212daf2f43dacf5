"""Work tiles, and their logits against a tile of keys."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .coarse import Factors, is_coarse, logits_from_inputs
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
def masked_logits(
    scores: tl.tensor,
    q_scale: tl.tensor,
    scales: Scales,
    mask: "Strided | None",
    work: WorkTile,
    tile: tl.tensor,
    q: "Strided | None",
    k: "Strided | None",
    factors: Factors,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """The logits of any tile: each key has its own scale, and every mask applies.

    Without the caller's `q` and `k`, no key may be coarse.
    """
    KEYS: tl.constexpr = scores.shape[1]
    keys = work.keys
    query = work.block * scores.shape[0] + tl.arange(0, scores.shape[0])
    key = tile * KEYS + tl.arange(0, KEYS)
    k_scale = tl.load(scales.key + work.first * KEYS + key)
    logits = scores.to(tl.float32) * k_scale[None, :]
    logits *= q_scale[:, None]
    if q is not None and k is not None:  # noqa: SIM102, as Triton decides this one while it compiles
        if is_coarse(q_scale, tl.load(scales.largest_key + work.first + tile), factors):
            exact = logits_from_inputs(q, k, factors, scales, work, query, key, WIDTH)
            exact += 0 * q_scale[:, None]  # NaN for a query that is not finite
            logits = tl.where(is_coarse(q_scale, k_scale, factors)[None, :], exact, logits)
    if mask is not None:
        rows = rows_of(mask, work.entry, work.head, tl.minimum(query, work.queries - 1))
        pointers = elements(mask, rows, key)
        logits = apply_mask(logits, tl.load(pointers, (key < keys)[None, :], other=0))
    last = tl.where(work.causal, tl.minimum(query, keys - 1), keys - 1) - tile * KEYS
    return tl.where(tl.arange(0, KEYS)[None, :] <= last[:, None], logits, -INF)
