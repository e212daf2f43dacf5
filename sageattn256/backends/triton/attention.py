"""The attention kernel: one work tile a program, over the workspace."""

import triton
import triton.language as tl

from .coarse import with_coarse_logits
from .formats import FLOAT_MAX, INF
from .layout import Sizes, Strided, elements, inside, plain, rows_of
from .quantize import Scales
from .scores import load_block, masked, scaled_scores, work_tile
from .softmax import even_weights, exp, merge, merge_factors, pack_weights, uneven_weights
from .statistics import V_MEAN, V_SPREAD, statistics_of
from .uncentred import uncentred_sum


@triton.jit
def _product(
    p: tl.tensor,
    v: tl.tensor,
    value_sums: "tl.tensor | None",
    index: tl.tensor,
    ACCUMULATOR: tl.constexpr,
) -> tl.tensor:
    """P times one chunk of V, from a fresh accumulator: Hopper's drifts when it sums FP8."""
    if value_sums is not None:
        sums = tl.load(value_sums + index * v.shape[0] + tl.arange(0, v.shape[0]))
        sums = tl.broadcast_to(sums[None, :], (p.shape[0], v.shape[0]))
        product = tl.dot(p, tl.trans(v), sums, out_dtype=tl.int32)
    elif ACCUMULATOR == "fp32":
        product = tl.dot(p, tl.trans(v))
    else:
        product = tl.dot(p, tl.trans(v), out_dtype=tl.float16)
    return product


@triton.jit
def _load_values(
    v8: "tl.tensor | tl.tensor_descriptor",
    index: tl.tensor,
    CHUNKS: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    values: tl.tuple = ()
    for chunk in tl.static_range(CHUNKS):
        values += (load_block(v8, index * CHUNKS + chunk, CHANNELS, KEYS),)
    return values


@triton.jit
def _weights_by_key(
    logits: tl.tensor, scales: Scales, index: tl.tensor, P_LIMIT: tl.constexpr, dtype: tl.constexpr
) -> tuple:
    """The tile's max, and what `uneven_weights` gives."""
    KEYS: tl.constexpr = logits.shape[1]
    tile_max = tl.maximum(tl.max(logits, 1), -FLOAT_MAX)  # so -inf - max is -inf
    v_scale = tl.load(scales.value + index * KEYS + tl.arange(0, KEYS))
    p, tile_sum, p_scale, p_sum = uneven_weights(logits, tile_max, v_scale, P_LIMIT, dtype)
    return tile_max, p, tile_sum, p_scale, p_sum


@triton.jit
def _add_tile(
    sums: tl.tuple,
    o: tl.tuple,
    weights: tl.tuple,
    values: tl.tuple,
    scales: Scales,
    index: tl.tensor,
    ACCUMULATOR: tl.constexpr,
    P_FORMAT: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> tuple:
    """One step of the online softmax. Returns the new `sums` and `o`."""
    row_max, row_sum, o_scale, weighted_sum = sums
    tile_max, p, tile_sum, p_scale, p_sum = weights
    p = pack_weights(p, P_FORMAT, values[0].dtype)
    new_max = tl.maximum(row_max, tile_max)
    rescale, tile_weight = exp(row_max - new_max), exp(tile_max - new_max)
    row_sum = row_sum * rescale + tile_sum * tile_weight
    o_scale, weighted_sum, factor_1, factor_2 = merge_factors(
        o_scale * rescale, weighted_sum * rescale, p_scale * tile_weight, p_sum, ACCUMULATOR
    )
    merged: tl.tuple = ()
    for chunk in tl.static_range(CHUNKS):
        product = _product(p, values[chunk], scales.value_sums, index * CHUNKS + chunk, ACCUMULATOR)
        merged += (merge(o[chunk], product, factor_1, factor_2),)
    return (new_max, row_sum, o_scale, weighted_sum), merged


@triton.jit(do_not_specialize=["mask_varies", "wants_lse"], do_not_specialize_on_alignment=["lse"])
def attend(
    q8: "tl.tensor | tl.tensor_descriptor",
    k8: "tl.tensor | tl.tensor_descriptor",
    v8: "tl.tensor | tl.tensor_descriptor",
    scales: Scales,
    table: tl.tensor,
    mask: "Strided | None",
    out: Strided,
    lse: tl.tensor,
    sizes: Sizes,
    mask_varies: tl.tensor,
    wants_lse: tl.tensor,
    q_input: Strided,
    k_input: Strided,
    logit_scale: tl.tensor,
    ACCUMULATOR: tl.constexpr,
    P_FORMAT: tl.constexpr,
    P_LIMIT: tl.constexpr,
    OUT_LIMIT: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Unless `mask_varies`, the mask does nothing to a tile whose keys are all unmasked."""
    CHUNKS: tl.constexpr = WIDTH // CHANNELS
    work = work_tile(sizes, QUERIES, KEYS)
    if work.block < 0:
        return
    block, own, first, tiles = work.block, work.own, work.first, work.tiles
    full_tiles = tl.where(
        mask_varies != 0, 0, tl.where(work.causal, block * QUERIES // KEYS, tiles)
    )
    q_scale = tl.load(scales.query + own * QUERIES + tl.arange(0, QUERIES))
    above = tl.load(scales.coarse_above + own)

    # The online softmax. O is `o * o_scale`, in chunks of channels, and is not normalized.
    zeros = tl.zeros([QUERIES], tl.float32)
    sums = (zeros - FLOAT_MAX, zeros, zeros, zeros)  # row_max, row_sum, o_scale and weighted_sum
    chunk_type: tl.constexpr = tl.float16 if ACCUMULATOR == "fp16" else tl.float32
    o: tl.tuple = ()
    for _ in tl.static_range(CHUNKS):
        o += (tl.zeros([QUERIES, CHANNELS], chunk_type),)

    # The coarse keys, which most work tiles have none of.
    coarse_tiles = scales.coarse_tiles + 2 * own
    for tile in tl.range(tl.load(coarse_tiles), tl.load(coarse_tiles + 1), num_stages=1):
        index = first + tile
        if tl.load(scales.largest_key + index) > above:
            none = tl.full([QUERIES, KEYS], -INF, tl.float32)
            logits = with_coarse_logits(
                none, q_input, k_input, logit_scale, above, scales, work, tile, WIDTH
            )
            logits = masked(logits, mask, work, tile)
            values = _load_values(v8, index, CHUNKS, CHANNELS, KEYS)
            weights = _weights_by_key(logits, scales, index, P_LIMIT, values[0].dtype)
            sums, o = _add_tile(
                sums, o, weights, values, scales, index, ACCUMULATOR, P_FORMAT, CHUNKS
            )

    q = load_block(q8, own, QUERIES, WIDTH)
    for tile in range(tiles):
        index = first + tile
        k_shared = tl.load(scales.shared + index * 2)
        v_shared = tl.load(scales.shared + index * 2 + 1)
        k = load_block(k8, index, KEYS, WIDTH)
        values = _load_values(v8, index, CHUNKS, CHANNELS, KEYS)
        scores = tl.dot(q, tl.trans(k))

        even = (tile < full_tiles) & (tl.minimum(k_shared, v_shared) > 0) & (k_shared <= above)
        max_score = tl.max(scores, 1)
        even_max = max_score.to(tl.float32) * (q_scale * k_shared)
        if even:
            tile_max = even_max
            p, tile_sum, p_scale, p_sum = even_weights(
                scores, max_score, q_scale * k_shared, v_shared, P_LIMIT, values[0].dtype
            )
        else:
            logits = scaled_scores(scores, q_scale, above, scales, work, tile)
            tile_max, p, tile_sum, p_scale, p_sum = _weights_by_key(
                masked(logits, mask, work, tile), scales, index, P_LIMIT, values[0].dtype
            )
        # Triton gives each warp whole rows only if the two products are linked outside the branch.
        weights = (tl.where(even, even_max, tile_max), p, tile_sum, p_scale, p_sum)
        sums, o = _add_tile(sums, o, weights, values, scales, index, ACCUMULATOR, P_FORMAT, CHUNKS)

    row_max, row_sum, o_scale = sums[0], sums[1], sums[2]
    query = block * QUERIES + tl.arange(0, QUERIES)
    fully_masked = row_sum == 0
    slot = own * QUERIES + tl.arange(0, QUERIES)
    centred_share = 1 - uncentred_sum(scales, slot, row_max) / row_sum
    present = query < work.queries
    rows = rows_of(out, work.entry, work.head, work.start + query)
    stats = statistics_of(table, sizes, work.entry, work.kv_head, WIDTH)
    for chunk in tl.static_range(CHUNKS):
        channels = chunk * CHANNELS + tl.arange(0, CHANNELS)
        mean = o[chunk].to(tl.float32) * (o_scale / row_sum)[:, None]
        result = mean * tl.load(stats + V_SPREAD * WIDTH + channels[None, :])
        result += centred_share[:, None] * tl.load(stats + V_MEAN * WIDTH + channels[None, :])
        result = tl.clamp(result, -OUT_LIMIT, OUT_LIMIT, tl.PropagateNan.ALL)
        result = tl.where(fully_masked[:, None], 0.0, result).to(out.data.dtype.element_ty)
        tl.store(elements(out, rows, channels), result, inside(out, present, channels))
    if wants_lse != 0:
        shift = tl.load(scales.lse_shift + slot)
        log_sum = tl.where(fully_masked, -INF, row_max + tl.log(row_sum) + shift)
        head = (work.entry * plain(sizes.heads) + work.head).to(tl.int64)
        tl.store(lse + head * work.queries + query, log_sum, present)
