"""Each channel's centre and spread, from a sample of a head's tokens."""

import triton
import triton.language as tl

from ...core import recipe
from .formats import FLOAT_MAX, INF, nearest, row_sizes
from .layout import Sizes, Strided, decoded, first_channel, key_span, load_rows, plain, query_span
from .masks import UnmaskedKeys, unmasked_offset

# The rows of one KV head's statistics. Q's and K's spreads are stored as log2(spread / its mean).
ROWS = tl.constexpr(6)
Q_MEAN, Q_SPREAD, K_MEAN, K_SPREAD, V_MEAN, V_SPREAD = map(tl.constexpr, range(6))

_SAMPLES = tl.constexpr(recipe.SAMPLES)
_SAMPLE_JITTER = tl.constexpr(recipe.SAMPLE_JITTER)
_OUTLIER_LOG2 = tl.constexpr(recipe.OUTLIER_LOG2)
_PEAK_LOG2 = tl.constexpr(recipe.PEAK_LOG2)
_QK_SPREAD_FLOOR = tl.constexpr(recipe.QK_SPREAD_FLOOR)
_V_SPREAD_FLOOR = tl.constexpr(recipe.V_SPREAD_FLOOR)
_QK_SCALE_FLOOR = tl.constexpr(recipe.QK_SCALE_FLOOR)
_SPREAD_NOISE_LOG2 = tl.constexpr(recipe.SPREAD_NOISE_LOG2)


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
def log2_balance(channels: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The doublings that move from K to Q, for pointers into a head's first row of statistics."""
    of_keys, of_queries = tl.load(channels + K_SPREAD * WIDTH), tl.load(channels + Q_SPREAD * WIDTH)
    return nearest((of_keys - of_queries) * 0.5)


@triton.jit
def sample(heads: tl.tensor, length: tl.tensor) -> tuple:
    """Each slot's head and rank among `length` tokens a head, and which of the slots are filled."""
    slot = tl.arange(0, _SAMPLES)
    count = length.to(tl.int64) * heads
    STEPS: tl.constexpr = _SAMPLES * _SAMPLES  # to a head
    place = (slot * _SAMPLES + slot * _SAMPLE_JITTER % _SAMPLES).to(tl.int64) * heads
    head = tl.where(count > _SAMPLES, place // STEPS, slot // length)
    rank = tl.where(count > _SAMPLES, place % STEPS * length // STEPS, slot % length)
    return head, rank, slot < count


@triton.jit
def statistics(
    x: tl.tensor,
    filled: tl.tensor,
    head_dim: tl.tensor,
    centring: tl.tensor,
    floor: tl.tensor,
) -> tuple:
    """The centre and the spread of a sample, without outlier tokens.

    The centre is the mean where that reaches `centring` times the mean magnitude, else zero.
    """
    size, finite = row_sizes(x)
    log_size = tl.log2(size)
    sized = filled & (log_size > -FLOAT_MAX)
    typical = tl.sum(tl.where(sized, log_size, 0.0), 0) / _count(sized)
    kept = filled & finite & (log_size <= typical + _OUTLIER_LOG2)
    count = _count(kept)

    x = tl.where(kept[:, None], x, 0.0)
    # Each token counts alike here, or a few large ones would pass for a mean.
    relative = x / tl.maximum(size, _QK_SCALE_FLOOR)[:, None]
    off_zero = tl.abs(tl.sum(relative, 0)) >= centring * tl.sum(tl.abs(relative), 0)
    # Shares of the sums, halves and absolute values, since the plain ones can overflow.
    mean = tl.where(off_zero, _mean_of(x, count), 0.0)
    deviation = tl.where(kept[:, None], tl.abs(x * 0.5 - mean[None, :] * 0.5), 0.0)
    shrink = tl.exp2(tl.minimum(tl.where(kept, typical + _PEAK_LOG2 - log_size, 0.0), 0.0))
    spread = tl.maximum(_mean_of(deviation, count), tl.max(deviation * shrink[:, None], 0) * 0.2)

    level = tl.sum(spread / head_dim, 0)
    excess = tl.log2(tl.maximum(spread / level, floor))
    excess -= tl.clamp(excess, -_SPREAD_NOISE_LOG2, _SPREAD_NOISE_LOG2)
    return mean, tl.where(level > _QK_SCALE_FLOOR, level * tl.exp2(excess), 1.0)


@triton.jit
def _mean_of(x: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.sum(x * (1 / _SAMPLES), 0) / count * _SAMPLES


@triton.jit
def _count(chosen: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.sum(chosen.to(tl.int32), 0), 1)


@triton.jit
def _one_of(role: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor) -> tl.tensor:
    return tl.where(role == 0, q, tl.where(role == 1, k, v))


@triton.jit(do_not_specialize=["first_role"])
def gather_statistics(
    q: Strided,
    k: Strided,
    v: Strided,
    unmasked: UnmaskedKeys,
    table: tl.tensor,
    sizes: Sizes,
    first_role: tl.tensor,
    v_centring: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """One KV head's statistics of Q, K or V: roles 0, 1 and 2. The three are of one type."""
    kv_heads = plain(sizes.kv_heads)
    entry, kv_head = tl.program_id(0) // kv_heads, tl.program_id(0) % kv_heads
    role = first_role + tl.program_id(1)
    is_keys = role != 0
    query_start, queries = query_span(sizes, entry)
    key_start, keys = key_span(sizes, entry)
    mask_heads = plain(unmasked.heads)
    listed = is_keys & (mask_heads != 0)
    if listed:
        count = tl.load(unmasked.counts + entry * mask_heads + kv_head % mask_heads)
        # If all keys are behind a finite bias they still get the weight, so then any is sampled.
        listed = count > 0
        keys = tl.where(listed, count, keys)

    group = plain(sizes.heads) // kv_heads
    of_queries = first_channel(q, entry, kv_head * group, query_start)
    of_keys = first_channel(k, entry, kv_head, key_start)
    x = Strided(  # from the head's first token, so its offset and batch go unread
        _one_of(role, of_queries, of_keys, first_channel(v, entry, kv_head, key_start)),
        0,
        0,
        _one_of(role, q.head, k.head, v.head),
        _one_of(role, q.token, k.token, v.token),
        _one_of(role, q.channel, k.channel, v.channel),
        q.channels,
    )
    head, token, filled = sample(tl.where(is_keys, 1, group), tl.where(is_keys, keys, queries))
    if listed:
        positions = unmasked.keys + unmasked_offset(unmasked, sizes, entry, kv_head)
        token = tl.load(positions + token, filled, other=0).to(tl.int64)
    channels, head_dim = tl.arange(0, WIDTH), decoded(q.channels).to(tl.int32)
    rows = x.data + (head * decoded(x.head) + token * decoded(x.token))[:, None]
    tokens = load_rows(x, rows, filled, channels)

    centring = _one_of(role, INF, 0.0, v_centring)
    floor = tl.where(role == 2, _V_SPREAD_FLOOR, _QK_SPREAD_FLOOR)
    mean, spread = statistics(tokens, filled, head_dim, centring, floor)
    level = tl.sum(tl.where(channels < head_dim, spread / head_dim, 0.0), 0)
    out = statistics_of(table, sizes, entry, kv_head, WIDTH) + 2 * role * WIDTH + channels
    tl.store(out, mean)
    tl.store(out + WIDTH, tl.where(role == 2, spread, tl.log2(spread / level)))
