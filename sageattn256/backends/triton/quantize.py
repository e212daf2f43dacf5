"""The kernels that write Q, K and V into the workspace, one tile a program."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ... import recipe
from .formats import INF, round_to, row_sizes
from .layout import (
    Sizes,
    Strided,
    first_tile,
    key_span,
    load_rows,
    plain,
    program,
    query_span,
    rows_of,
)
from .masks import UnmaskedKeys, unmasked_offset
from .statistics import K_MEAN, V_MEAN, V_SPREAD, log2_balance, statistics_of

_QK_SCALE_FLOOR = tl.constexpr(recipe.QK_SCALE_FLOOR)
_V_SCALE_FLOOR = tl.constexpr(recipe.V_SCALE_FLOOR)
_UNEVEN_OVER_MEAN = tl.constexpr(recipe.UNEVEN_OVER_MEAN)
_UNEVEN_OVER_MIN = tl.constexpr(recipe.UNEVEN_OVER_MIN)
_HADAMARD_NORM = tl.constexpr(32**-0.5)
_QUERIES_AT_ONCE = tl.constexpr(32)


class Scales(NamedTuple):
    """What the workspace holds beside the quantized tokens."""

    query: Any  # times the magnitude of the logits' scale; NaN for a non-finite query
    lse_shift: Any  # what taking out K's mean took from each query's logits
    key: Any  # NaN where the key or its value is not finite
    value: Any
    shared: Any  # each tile's pair of K and V scales; 0 where its keys have their own
    value_sums: Any  # for int8 V: 128 times each tile's sum over its keys


@triton.jit
def _butterfly(x: tl.tensor) -> tl.tensor:
    """One of a Hadamard transform's five equal steps, on the last axis."""
    a, b = tl.split(tl.reshape(x, (x.shape[0], x.shape[1], 16, 2)))
    return tl.reshape(tl.permute(tl.join(a + b, a - b), (0, 1, 3, 2)), x.shape)


@triton.jit
def _quarter(quarter: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Eight channels of each block of 32."""
    index = tl.arange(0, WIDTH // 4)
    return index // 8 * 32 + quarter * 8 + index % 8


@triton.jit
def rotate(quarters: tl.tuple) -> tl.tensor:
    """Mix channels in blocks of 32, without normalising. Q and K come out in the same order.

    Loaded by `_quarter`, a block lies in the registers of one thread.
    """
    x = tl.join(tl.join(quarters[0], quarters[1]), tl.join(quarters[2], quarters[3]))
    x = tl.reshape(x, (x.shape[0], x.shape[1] // 8, 32))
    for _ in tl.static_range(5):
        x = _butterfly(x)
    return tl.reshape(x, (x.shape[0], x.shape[1] * 32))


@triton.jit
def _store_rows(out: tl.tensor, rows: tl.tensor, x: tl.tensor) -> None:
    tl.store(out + rows[:, None] * x.shape[1] + tl.arange(0, x.shape[1])[None, :], x)


@triton.jit
def _scaled(
    x: tl.tensor, factor: tl.tensor, finite: tl.tensor, FORMAT: tl.constexpr, out: tl.tensor
) -> tl.tensor:
    return round_to(
        tl.where(finite[:, None], x * factor[:, None], 0.0), FORMAT, out.dtype.element_ty
    )


@triton.jit(do_not_specialize=["tile_size"])
def quantize_queries(
    q: Strided,
    out: tl.tensor,
    scales: Scales,
    table: tl.tensor,
    sizes: Sizes,
    logit_scale: tl.tensor,
    tile_size: tl.tensor,
    FORMAT: tl.constexpr,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A scale for each token. The sign of the logits' scale goes into Q."""
    heads = plain(sizes.heads)
    entry, head, tile = program(heads, sizes.queries, tile_size)
    start, queries = query_span(sizes, entry)
    if tile * tile_size >= queries:
        return
    kv_head = head // (heads // plain(sizes.kv_heads))
    stats = statistics_of(table, sizes, entry, kv_head, WIDTH)
    base = first_tile(sizes, entry, (start, queries), head, heads, tile_size) * tile_size

    for first in range(tile * tile_size, (tile + 1) * tile_size, _QUERIES_AT_ONCE):
        query = first + tl.arange(0, _QUERIES_AT_ONCE)
        rows = rows_of(q, entry, head, start + query)
        quarters: tl.tuple = ()
        shift = tl.zeros([_QUERIES_AT_ONCE, WIDTH // 4], tl.float32)
        for quarter in tl.static_range(4):
            channels = _quarter(quarter, WIDTH)
            x = load_rows(q, rows, query < queries, channels)
            each = stats + channels[None, :]
            balance = tl.exp2(log2_balance(each, WIDTH))
            quarters += (x * (balance * _HADAMARD_NORM),)
            shift += x * tl.load(each + K_MEAN * WIDTH)
        rotated = rotate(quarters)
        size, finite = row_sizes(rotated)
        scale = tl.maximum(size * (1 / LIMIT), _QK_SCALE_FLOOR)
        factor = tl.where(logit_scale < 0, -1.0, 1.0) / scale
        _store_rows(out, base + query, _scaled(rotated, factor, finite, FORMAT, out))
        scale = tl.where(finite, scale * tl.abs(logit_scale), INF - INF)
        tl.store(scales.query + base + query, scale)
        tl.store(scales.lse_shift + base + query, tl.sum(shift, 1) * logit_scale)


@triton.jit
def group_scales(
    x: tl.tensor, is_unmasked: tl.tensor, LIMIT: tl.constexpr, FLOOR: tl.constexpr
) -> tuple:
    """Each key's scale, which keys are finite, and the scale that they share or else 0."""
    size, finite = row_sizes(x)
    largest = tl.max(size, 0)
    smallest = tl.min(tl.where(is_unmasked & finite, size, -1.0), 0)
    even = (largest <= tl.sum(size * (_UNEVEN_OVER_MEAN / x.shape[0]), 0)) & (
        largest <= smallest * _UNEVEN_OVER_MIN
    )
    shared = tl.maximum(largest * (1 / LIMIT), FLOOR)
    own = tl.maximum(size * (1 / LIMIT), FLOOR)
    return tl.where(even, shared, own), finite, tl.where(even, shared, 0.0)


@triton.jit
def _is_unmasked(
    unmasked: UnmaskedKeys,
    sizes: Sizes,
    entry: tl.tensor,
    head: tl.tensor,
    key: tl.tensor,
    keys: tl.tensor,
) -> tl.tensor:
    is_unmasked = key < keys
    if plain(unmasked.heads) != 0:
        is_unmasked = (
            tl.load(unmasked.flags + unmasked_offset(unmasked, sizes, entry, head) + key) != 0
        )
    return is_unmasked


@triton.jit
def quantize_keys(
    k: Strided,
    out: tl.tensor,
    scales: Scales,
    table: tl.tensor,
    unmasked: UnmaskedKeys,
    sizes: Sizes,
    FORMAT: tl.constexpr,
    LIMIT: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    heads = plain(sizes.kv_heads)
    entry, head, tile = program(heads, sizes.keys, TILE)
    start, keys = key_span(sizes, entry)
    if tile * TILE >= keys:
        return
    key = tile * TILE + tl.arange(0, TILE)
    rows = rows_of(k, entry, head, start + key)
    stats = statistics_of(table, sizes, entry, head, WIDTH)
    quarters: tl.tuple = ()
    for quarter in tl.static_range(4):
        channels = _quarter(quarter, WIDTH)
        each = stats + channels[None, :]
        x = load_rows(k, rows, key < keys, channels) - tl.load(each + K_MEAN * WIDTH)
        balance = tl.exp2(-log2_balance(each, WIDTH))
        quarters += (x * (balance * _HADAMARD_NORM),)
    rotated = rotate(quarters)

    is_unmasked = _is_unmasked(unmasked, sizes, entry, head, key, keys)
    scale, finite, shared = group_scales(rotated, is_unmasked, LIMIT, _QK_SCALE_FLOOR)
    first = first_tile(sizes, entry, (start, keys), head, heads, TILE)
    _store_rows(out, first * TILE + key, _scaled(rotated, 1 / scale, finite, FORMAT, out))
    tl.store(scales.key + first * TILE + key, tl.where(finite, scale, INF - INF))
    tl.store(scales.shared + (first + tile) * 2, shared)


@triton.jit
def operand_order(x: tl.tensor) -> tl.tensor:
    """Reorder keys, on the last axis, so that a thread's scores are its share of an 8-bit P."""
    sixteens = tl.reshape(x, (x.shape[0], x.shape[1] // 16, 2, 4, 2))
    return tl.reshape(tl.permute(sixteens, (0, 1, 3, 2, 4)), x.shape)


@triton.jit
def quantize_values(
    v: Strided,
    out: tl.tensor,
    scales: Scales,
    table: tl.tensor,
    unmasked: UnmaskedKeys,
    sizes: Sizes,
    FORMAT: tl.constexpr,
    LIMIT: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Tiles are stored as (channels, keys), as 8-bit products need. Runs after `quantize_keys`."""
    heads = plain(sizes.kv_heads)
    entry, head, tile = program(heads, sizes.keys, TILE)
    start, keys = key_span(sizes, entry)
    if tile * TILE >= keys:
        return
    key = tile * TILE + tl.arange(0, TILE)
    channels = tl.arange(0, WIDTH)
    each = statistics_of(table, sizes, entry, head, WIDTH) + channels[None, :]
    inverse_spread = 1 / tl.load(each + V_SPREAD * WIDTH)
    x = load_rows(v, rows_of(v, entry, head, start + key), key < keys, channels)
    # Halves, since the difference can overflow.
    x = (x * 0.5 - tl.load(each + V_MEAN * WIDTH) * 0.5) * (inverse_spread * 2)

    is_unmasked = _is_unmasked(unmasked, sizes, entry, head, key, keys)
    scale, finite, shared = group_scales(x, is_unmasked, LIMIT, _V_SCALE_FLOOR)
    rounded = _scaled(x, 1 / scale, finite, FORMAT, out)
    first = first_tile(sizes, entry, (start, keys), head, heads, TILE)
    stored = tl.trans(rounded)
    if out.dtype.element_ty != tl.float16:
        stored = operand_order(stored)
    _store_rows(out, (first + tile) * WIDTH + channels, stored)
    if scales.value_sums is not None:
        sums = tl.sum(rounded.to(tl.int32), 0) * 128
        tl.store(scales.value_sums + (first + tile) * WIDTH + channels, sums)
    tl.store(scales.value + first * TILE + key, scale)
    tl.store(scales.key + first * TILE + key, INF - INF, ~finite)  # spoils the rows that see it
    tl.store(scales.shared + (first + tile) * 2 + 1, shared)
