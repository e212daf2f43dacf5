"""The attention kernel: one work tile a program, over the workspace."""

import triton
import triton.language as tl

from .coarse import Factors, is_coarse
from .formats import FLOAT_MAX, INF
from .layout import Sizes, Strided, elements, inside, plain, rows_of
from .quantize import Scales
from .scores import load_block, masked_logits, work_tile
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
    q_input: "Strided | None",
    k_input: "Strided | None",
    factors: Factors,
    ACCUMULATOR: tl.constexpr,
    P_FORMAT: tl.constexpr,
    P_LIMIT: tl.constexpr,
    OUT_LIMIT: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Unless `mask_varies`, the mask does nothing to a tile whose keys are all unmasked.

    With the inputs this takes the work tiles that have a coarse key, and without them all others.
    """
    CHUNKS: tl.constexpr = WIDTH // CHANNELS
    work = work_tile(sizes, QUERIES, KEYS)
    if work.block < 0:
        return
    if tl.load(scales.coarse + work.own) == (1 if q_input is None else 0):
        return
    block, own, first, tiles = work.block, work.own, work.first, work.tiles
    full_tiles = tl.where(
        mask_varies != 0, 0, tl.where(work.causal, block * QUERIES // KEYS, tiles)
    )
    query = block * QUERIES + tl.arange(0, QUERIES)
    q = load_block(q8, own, QUERIES, WIDTH)
    q_scale = tl.load(scales.query + own * QUERIES + tl.arange(0, QUERIES))

    # The online softmax. O is `o * o_scale`, in chunks of channels, and is not normalized.
    row_max = tl.full([QUERIES], -FLOAT_MAX, tl.float32)
    zeros = tl.zeros_like(row_max)
    row_sum, o_scale, weighted_sum = zeros, zeros, zeros
    chunk_type: tl.constexpr = tl.float16 if ACCUMULATOR == "fp16" else tl.float32
    o: tl.tuple = ()
    for _ in tl.static_range(CHUNKS):
        o += (tl.zeros([QUERIES, CHANNELS], chunk_type),)

    for tile in range(tiles):
        index = first + tile
        k_shared = tl.load(scales.shared + index * 2)
        v_shared = tl.load(scales.shared + index * 2 + 1)
        k = load_block(k8, index, KEYS, WIDTH)
        values: tl.tuple = ()
        for chunk in tl.static_range(CHUNKS):
            values += (load_block(v8, index * CHUNKS + chunk, CHANNELS, KEYS),)
        scores = tl.dot(q, tl.trans(k))

        even = (tile < full_tiles) & (tl.minimum(k_shared, v_shared) > 0)
        if q_input is not None:
            even &= ~is_coarse(q_scale, k_shared, factors)
        max_score = tl.max(scores, 1)
        even_max = max_score.to(tl.float32) * (q_scale * k_shared)
        if even:
            tile_max = even_max
            p, tile_sum, p_scale, p_sum = even_weights(
                scores, max_score, q_scale * k_shared, v_shared, P_LIMIT, values[0].dtype
            )
        else:
            logits = masked_logits(
                scores, q_scale, scales, mask, work, tile, q_input, k_input, factors, WIDTH
            )
            tile_max = tl.maximum(tl.max(logits, 1), -FLOAT_MAX)  # so -inf - max is -inf
            v_scale = tl.load(scales.value + first * KEYS + (tile * KEYS + tl.arange(0, KEYS)))
            p, tile_sum, p_scale, p_sum = uneven_weights(
                logits, tile_max, v_scale, P_LIMIT, values[0].dtype
            )
        # Triton gives each warp whole rows only if the two products are linked outside the branch.
        tile_max = tl.where(even, even_max, tile_max)
        p = pack_weights(p, P_FORMAT, values[0].dtype)

        new_max = tl.maximum(row_max, tile_max)
        rescale, tile_weight = exp(row_max - new_max), exp(tile_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + tile_sum * tile_weight
        o_scale, weighted_sum, factor_1, factor_2 = merge_factors(
            o_scale * rescale, weighted_sum * rescale, p_scale * tile_weight, p_sum, ACCUMULATOR
        )
        merged: tl.tuple = ()
        for chunk in tl.static_range(CHUNKS):
            product = _product(
                p, values[chunk], scales.value_sums, index * CHUNKS + chunk, ACCUMULATOR
            )
            merged += (merge(o[chunk], product, factor_1, factor_2),)
        o = merged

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
