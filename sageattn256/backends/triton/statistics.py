"""Each channel's centre and spread, from a sample of a head's tokens."""

import triton
import triton.language as tl

from ... import recipe
from .formats import FLOAT_MAX, row_sizes
from .layout import Sizes, Strided, first_channel, key_span, load_rows, plain, query_span
from .masks import Live, live_offset

# The rows of one KV head's statistics. Q's and K's spreads are stored as their share of the
# balance: the root of the spread over its mean.
ROWS = tl.constexpr(6)
Q_MEAN, Q_SPREAD, K_MEAN, K_SPREAD, V_MEAN, V_SPREAD = map(tl.constexpr, range(6))

_SAMPLES = tl.constexpr(recipe.SAMPLES)
_OUTLIER_LOG2 = tl.constexpr(recipe.OUTLIER_LOG2)
_QK_SPREAD_FLOOR = tl.constexpr(recipe.QK_SPREAD_FLOOR)
_V_SPREAD_FLOOR = tl.constexpr(recipe.V_SPREAD_FLOOR)
_SILENT = tl.constexpr(recipe.QK_SCALE_FLOOR)
_AT_ONCE = tl.constexpr(32)


@triton.jit
def statistics_of(
    table: tl.tensor,
    sizes: Sizes,
    entry: tl.tensor,
    kv_head: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    return table + (entry * plain(sizes.kv_heads) + kv_head).to(tl.int64) * ROWS * WIDTH


@triton.jit
def sample(
    pool: tl.tuple, listed: "tl.tensor | None", first: tl.tensor, WIDTH: tl.constexpr
) -> tuple:
    """Some slots of the sample: their tokens, the tokens' log2 sizes, and which are usable.

    The pool has `length` tokens in each of `heads` heads. Keys take their positions from `listed`.
    """
    x, heads, length, is_keys, head_dim = pool
    slot = first + tl.arange(0, _AT_ONCE)
    count = length.to(tl.int64) * heads
    filled = slot < count
    # In 65,536ths of a head. The jitter keeps the sample off the same few columns of an image.
    place = (slot * _SAMPLES + slot * 157 % _SAMPLES).to(tl.int64) * heads
    head = tl.where(count > _SAMPLES, place >> 16, slot // length)
    rank = tl.where(count > _SAMPLES, (place & 0xFFFF) * length >> 16, slot % length)
    if listed is not None:
        rank = tl.where(is_keys, tl.load(listed + rank, filled & is_keys, other=0), rank)
    rows = x.data + (head * x.head + rank * x.token)[:, None]
    tokens = load_rows(x, rows, filled, tl.arange(0, WIDTH), head_dim)
    size, finite = row_sizes(tokens)
    return tokens, tl.log2(size), filled & finite


@triton.jit
def statistics(
    pool: tl.tuple,
    listed: "tl.tensor | None",
    centre_all: tl.tensor,
    floor: tl.tensor,
    WIDTH: tl.constexpr,
) -> tuple:
    """The centre and the spread, without outlier tokens.

    Queries are not centred. Unless `centre_all`, nor are the channels that cross zero.
    """
    _, heads, length, is_keys, head_dim = pool
    slots = tl.minimum(length.to(tl.int64) * heads, _SAMPLES).to(tl.int32)
    log_sums, sized = tl.zeros([_AT_ONCE], tl.float32), tl.zeros([_AT_ONCE], tl.int32)
    for first in range(0, slots, _AT_ONCE):
        log_size, usable = sample(pool, listed, first, WIDTH)[1:]
        usable &= log_size > -FLOAT_MAX
        log_sums += tl.where(usable, log_size, 0.0)
        sized += usable.to(tl.int32)
    limit = tl.sum(log_sums, 0) / tl.maximum(tl.sum(sized, 0), 1) + _OUTLIER_LOG2

    # Shares of the sums, halves and absolute values, since the plain ones can overflow.
    sums, counts = tl.zeros([_AT_ONCE, WIDTH], tl.float32), tl.zeros([_AT_ONCE], tl.int32)
    signs = tl.zeros([_AT_ONCE, WIDTH], tl.float32)
    for first in range(0, slots, _AT_ONCE):
        tokens, log_size, usable = sample(pool, listed, first, WIDTH)
        kept = usable & (log_size <= limit)
        tokens = tl.where(kept[:, None], tokens, 0.0)
        sums += tokens * (1 / _SAMPLES)
        signs += tl.where(tokens > 0, 1.0, tl.where(tokens < 0, -1.0, 0.0))
        counts += kept.to(tl.int32)
    count = tl.maximum(tl.sum(counts, 0), 1)
    centred = is_keys & (centre_all | (tl.abs(tl.sum(signs, 0)) == count))
    mean = tl.where(centred, tl.sum(sums, 0) / count * _SAMPLES, 0.0)

    sums, peaks = tl.zeros_like(sums), tl.zeros_like(sums)
    for first in range(0, slots, _AT_ONCE):
        tokens, log_size, usable = sample(pool, listed, first, WIDTH)
        kept = usable & (log_size <= limit)
        deviation = tl.where(kept[:, None], tl.abs(tokens * 0.5 - mean[None, :] * 0.5), 0.0)
        sums += deviation * (1 / _SAMPLES)
        peaks = tl.maximum(peaks, deviation)
    spread = tl.maximum(tl.sum(sums, 0) / count * _SAMPLES, tl.max(peaks, 0) * 0.2)
    level = tl.sum(spread / head_dim, 0)
    return mean, tl.where(level > _SILENT, tl.maximum(spread, level * floor), 1.0)


@triton.jit
def _one_of(role: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor) -> tl.tensor:
    return tl.where(role == 0, q, tl.where(role == 1, k, v))


@triton.jit(do_not_specialize=["first_role", "centre_all_values"])
def gather_statistics(
    q: Strided,
    k: Strided,
    v: Strided,
    live: "Live | None",
    table: tl.tensor,
    sizes: Sizes,
    head_dim: tl.tensor,
    first_role: tl.tensor,
    centre_all_values: tl.tensor,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One KV head's statistics of Q, K or V: roles 0, 1 and 2. The three share a dtype."""
    kv_heads = plain(sizes.kv_heads)
    entry, kv_head = tl.program_id(0) // kv_heads, tl.program_id(0) % kv_heads
    role = first_role + tl.program_id(1)
    is_keys = role != 0
    query_start, queries = query_span(sizes, entry)
    key_start, keys = key_span(sizes, entry)
    listed = None
    if live is not None:
        keys = tl.load(live.counts + entry * plain(live.heads) + kv_head % plain(live.heads))
        listed = live.keys + live_offset(live, sizes, entry, kv_head, TILE)

    group = plain(sizes.heads) // kv_heads
    of_queries = first_channel(q, entry, kv_head * group, query_start)
    of_keys = first_channel(k, entry, kv_head, key_start)
    x = Strided(
        _one_of(role, of_queries, of_keys, first_channel(v, entry, kv_head, key_start)),
        0,
        _one_of(role, q.head, k.head, v.head),
        _one_of(role, q.token, k.token, v.token),
        _one_of(role, q.channel, k.channel, v.channel),
    )
    pool = (x, tl.where(is_keys, 1, group), tl.where(is_keys, keys, queries), is_keys, head_dim)
    floor = tl.where(role == 2, _V_SPREAD_FLOOR, _QK_SPREAD_FLOOR)
    mean, spread = statistics(pool, listed, (role == 1) | (centre_all_values != 0), floor, WIDTH)

    channels = tl.arange(0, WIDTH)
    level = tl.sum(tl.where(channels < head_dim, spread / head_dim, 0.0), 0)
    out = statistics_of(table, sizes, entry, kv_head, WIDTH) + 2 * role * WIDTH + channels
    tl.store(out, mean)
    tl.store(out + WIDTH, tl.where(role == 2, spread, tl.sqrt(spread / level)))
