"""The kernels that write Q, K and V into the workspace, one tile a program."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...core import recipe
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
_UNCENTRED_GROWTH = tl.constexpr(recipe.UNCENTRED_GROWTH)
_HADAMARD_NORM = tl.constexpr(32**-0.5)
_QUERIES_AT_ONCE = tl.constexpr(32)


class Scales(NamedTuple):
    """What the workspace holds beside the quantized tokens."""

    query: Any  # times the magnitude of the logits' scale; NaN for a non-finite query
    lse_shift: Any  # what taking out K's mean took from each query's logits
    uncentred_max: Any  # each query's row max and row sum over the uncentred keys
    uncentred_sum: Any
    coarse_above: Any  # each work tile's CoarseKeys
    coarse_tiles: Any
    largest_key: Any  # the largest finite scale in each tile of keys
    key: Any  # NaN where the key or its value is not finite, to spoil the rows that see it
    value: Any
    uncentred: Any  # a flag for each key
    shared: Any  # each tile's K and V scales; 0 if its keys have their own, -1 if one is uncentred
    value_sums: Any  # for int8 V: 128 times each tile's sum over its keys


class KeyTile(NamedTuple):
    """One program's keys of one KV head."""

    entry: Any
    head: Any
    tokens: Any  # their positions in the caller's K and V
    present: Any  # those before the sequence's end
    unmasked: Any
    stats: Any  # the head's statistics
    number: Any  # the tile's in the workspace
    slots: Any  # its keys' there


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
    size: tl.tensor, usable: tl.tensor, LIMIT: tl.constexpr, FLOOR: tl.constexpr
) -> tuple:
    """Each key's scale, and the scale that they share or else 0. Only `usable` keys share one."""
    largest = tl.max(size, 0)
    smallest = tl.min(tl.where(usable, size, -1.0), 0)
    even = (largest <= tl.sum(size * (_UNEVEN_OVER_MEAN / size.shape[0]), 0)) & (
        largest <= smallest * _UNEVEN_OVER_MIN
    )
    shared = tl.maximum(largest * (1 / LIMIT), FLOOR)
    own = tl.maximum(size * (1 / LIMIT), FLOOR)
    return tl.where(even, shared, own), tl.where(even, shared, 0.0)


@triton.jit
def quantize_keys(
    k: Strided,
    out: tl.tensor,
    scales: Scales,
    tile: KeyTile,
    FORMAT: tl.constexpr,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Returns each key's scale, which is NaN if it is not finite."""
    rows = rows_of(k, tile.entry, tile.head, tile.tokens)
    quarters: tl.tuple = ()
    for quarter in tl.static_range(4):
        channels = _quarter(quarter, WIDTH)
        each = tile.stats + channels[None, :]
        x = load_rows(k, rows, tile.present, channels) - tl.load(each + K_MEAN * WIDTH)
        balance = tl.exp2(-log2_balance(each, WIDTH))
        quarters += (x * (balance * _HADAMARD_NORM),)
    rotated = rotate(quarters)

    size, finite = row_sizes(rotated)
    scale, shared = group_scales(size, tile.unmasked & finite, LIMIT, _QK_SCALE_FLOOR)
    _store_rows(out, tile.slots, _scaled(rotated, 1 / scale, finite, FORMAT, out))
    tl.store(scales.shared + tile.number * 2, shared)
    return tl.where(finite, scale, INF - INF)


@triton.jit
def operand_order(x: tl.tensor) -> tl.tensor:
    """Reorder keys, on the last axis, so that a thread's scores are its share of an 8-bit P."""
    sixteens = tl.reshape(x, (x.shape[0], x.shape[1] // 16, 2, 4, 2))
    return tl.reshape(tl.permute(sixteens, (0, 1, 3, 2, 4)), x.shape)


@triton.jit
def centre_values(v: tl.tensor, mean: tl.tensor, spread: tl.tensor) -> tuple:
    """V over its spread, less its mean except for the keys that this would enlarge.

    Also returns each key's size, which keys are finite, and which are uncentred.
    """
    half, factor = v * 0.5, 2 / spread  # halves, since the difference can overflow
    centred_size, centred_finite = row_sizes((half - mean * 0.5) * factor)
    size, finite = row_sizes(half * factor)
    uncentred = finite & (~centred_finite | (centred_size > size * _UNCENTRED_GROWTH))
    v = (half - tl.where(uncentred, 0.0, 0.5)[:, None] * mean) * factor
    return v, tl.where(uncentred, size, centred_size), finite | centred_finite, uncentred


@triton.jit
def quantize_values(
    v: Strided,
    out: tl.tensor,
    scales: Scales,
    tile: KeyTile,
    FORMAT: tl.constexpr,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Stores the tile as (channels, keys), as 8-bit products need. Returns the finite keys."""
    channels = tl.arange(0, WIDTH)
    mean = tl.load(tile.stats + V_MEAN * WIDTH + channels[None, :])
    spread = tl.load(tile.stats + V_SPREAD * WIDTH + channels[None, :])
    x = load_rows(v, rows_of(v, tile.entry, tile.head, tile.tokens), tile.present, channels)
    x, size, finite, uncentred = centre_values(x, mean, spread)

    scale, shared = group_scales(size, tile.unmasked & finite & ~uncentred, LIMIT, _V_SCALE_FLOOR)
    rounded = _scaled(x, 1 / scale, finite, FORMAT, out)
    stored = tl.trans(rounded)
    if out.dtype.element_ty != tl.float16:
        stored = operand_order(stored)
    _store_rows(out, tile.number * WIDTH + channels, stored)
    if scales.value_sums is not None:
        sums = tl.sum(rounded.to(tl.int32), 0) * 128
        tl.store(scales.value_sums + tile.number * WIDTH + channels, sums)
    tl.store(scales.value + tile.slots, scale)
    tl.store(scales.uncentred + tile.slots, uncentred.to(tl.int8))
    any_uncentred = tl.max((uncentred & tile.present).to(tl.int32), 0) != 0
    tl.store(scales.shared + tile.number * 2 + 1, tl.where(any_uncentred, -1.0, shared))
    return finite


@triton.jit
def quantize_kv(
    k: Strided,
    v: Strided,
    k8: tl.tensor,
    v8: tl.tensor,
    scales: Scales,
    table: tl.tensor,
    unmasked: UnmaskedKeys,
    sizes: Sizes,
    K_FORMAT: tl.constexpr,
    K_LIMIT: tl.constexpr,
    V_FORMAT: tl.constexpr,
    V_LIMIT: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One tile of K, and the same of V."""
    heads = plain(sizes.kv_heads)
    entry, head, block = program(heads, sizes.keys, TILE)
    start, keys = key_span(sizes, entry)
    if block * TILE >= keys:
        return
    key = block * TILE + tl.arange(0, TILE)
    present = key < keys
    is_unmasked = present
    if plain(unmasked.heads) != 0:
        flags = unmasked.flags + unmasked_offset(unmasked, sizes, entry, head)
        is_unmasked = tl.load(flags + key, present, other=0) != 0
    number = first_tile(sizes, entry, (start, keys), head, heads, TILE) + block
    slots = number * TILE + tl.arange(0, TILE)
    stats = statistics_of(table, sizes, entry, head, WIDTH)
    tile = KeyTile(entry, head, start + key, present, is_unmasked, stats, number, slots)

    k_scale = quantize_keys(k, k8, scales, tile, K_FORMAT, K_LIMIT, WIDTH)
    finite = quantize_values(v, v8, scales, tile, V_FORMAT, V_LIMIT, WIDTH)
    tl.store(scales.key + slots, tl.where(finite, k_scale, INF - INF))
    tl.store(
        scales.largest_key + number, tl.max(tl.where(present & (k_scale > 0), k_scale, 0.0), 0)
    )
