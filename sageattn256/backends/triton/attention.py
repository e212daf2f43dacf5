"""The attention kernel: one work tile (a block of one head's queries) a program."""

import triton
import triton.language as tl

from .formats import FLOAT_MAX, INF
from .layout import (
    Sizes,
    Strided,
    elements,
    first_tile,
    inside,
    key_span,
    plain,
    program,
    query_span,
    rows_of,
)
from .masks import apply_mask
from .quantize import Scales
from .softmax import even_weights, exp, merge, merge_factors, pack_weights, uneven_weights
from .statistics import V_MEAN, V_SPREAD, statistics_of


@triton.jit
def _load_block(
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
    heads, kv_heads = plain(sizes.heads), plain(sizes.kv_heads)
    entry, head, block = program(heads, sizes.queries, QUERIES)
    start, queries = query_span(sizes, entry)
    block = tl.cdiv(queries, QUERIES) - 1 - block  # under causality the last has the most to do
    if block < 0:
        return
    kv_head = head // (heads // kv_heads)
    key_start, keys = key_span(sizes, entry)
    first = first_tile(sizes, entry, (key_start, keys), kv_head, kv_heads, KEYS)
    work_tile = first_tile(sizes, entry, (start, queries), head, heads, QUERIES) + block

    causal = plain(sizes.causal) != 0
    tiles = tl.cdiv(tl.where(causal, tl.minimum(keys, (block + 1) * QUERIES), keys), KEYS)
    full_tiles = tl.where(mask_varies != 0, 0, tl.where(causal, block * QUERIES // KEYS, tiles))
    query = block * QUERIES + tl.arange(0, QUERIES)
    q = _load_block(q8, work_tile, QUERIES, WIDTH)
    q_scale = tl.load(scales.query + work_tile * QUERIES + tl.arange(0, QUERIES))

    # The online softmax. O is `o * o_scale`, in chunks of channels, and is not normalized.
    row_max = tl.full([QUERIES], -FLOAT_MAX, tl.float32)
    zeros = tl.zeros_like(row_max)
    row_sum, uncentred_sum, o_scale, weighted_sum = zeros, zeros, zeros, zeros
    chunk_type: tl.constexpr = tl.float16 if ACCUMULATOR == "fp16" else tl.float32
    o: tl.tuple = ()
    for _ in tl.static_range(CHUNKS):
        o += (tl.zeros([QUERIES, CHANNELS], chunk_type),)

    for tile in range(tiles):
        index = first + tile
        k_shared = tl.load(scales.shared + index * 2)
        v_shared = tl.load(scales.shared + index * 2 + 1)
        k = _load_block(k8, index, KEYS, WIDTH)
        values: tl.tuple = ()
        for chunk in tl.static_range(CHUNKS):
            values += (_load_block(v8, index * CHUNKS + chunk, CHANNELS, KEYS),)
        scores = tl.dot(q, tl.trans(k))

        even = (tile < full_tiles) & (tl.minimum(k_shared, v_shared) > 0)
        max_score = tl.max(scores, 1)
        even_max = max_score.to(tl.float32) * (q_scale * k_shared)
        if even:
            tile_max, tile_uncentred_sum = even_max, zeros
            p, tile_sum, p_scale, p_sum = even_weights(
                scores, max_score, q_scale * k_shared, v_shared, P_LIMIT, values[0].dtype
            )
        else:
            key = tile * KEYS + tl.arange(0, KEYS)
            logits = scores.to(tl.float32) * tl.load(scales.key + first * KEYS + key)[None, :]
            logits *= q_scale[:, None]
            if mask is not None:
                mask_rows = rows_of(mask, entry, head, tl.minimum(query, queries - 1))
                pointers = elements(mask, mask_rows, key)
                logits = apply_mask(logits, tl.load(pointers, (key < keys)[None, :], other=0))
            last = tl.where(causal, tl.minimum(query, keys - 1), keys - 1) - tile * KEYS
            logits = tl.where(tl.arange(0, KEYS)[None, :] <= last[:, None], logits, -INF)
            tile_max = tl.maximum(tl.max(logits, 1), -FLOAT_MAX)  # so -inf - max is -inf
            p, tile_sum, p_scale, p_sum, tile_uncentred_sum = uneven_weights(
                logits,
                tile_max,
                tl.load(scales.value + first * KEYS + key),
                P_LIMIT,
                values[0].dtype,
            )
        # Triton gives each warp whole rows only if the two products are linked outside the branch.
        tile_max = tl.where(even, even_max, tile_max)
        p = pack_weights(p, P_FORMAT, values[0].dtype)

        new_max = tl.maximum(row_max, tile_max)
        rescale, tile_weight = exp(row_max - new_max), exp(tile_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + tile_sum * tile_weight
        uncentred_sum = uncentred_sum * rescale + tile_uncentred_sum * tile_weight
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
    centred_share = 1 - uncentred_sum / row_sum
    present = query < queries
    rows = rows_of(out, entry, head, start + query)
    stats = statistics_of(table, sizes, entry, kv_head, WIDTH)
    for chunk in tl.static_range(CHUNKS):
        channels = chunk * CHANNELS + tl.arange(0, CHANNELS)
        mean = o[chunk].to(tl.float32) * (o_scale / row_sum)[:, None]
        result = mean * tl.load(stats + V_SPREAD * WIDTH + channels[None, :])
        result += centred_share[:, None] * tl.load(stats + V_MEAN * WIDTH + channels[None, :])
        result = tl.clamp(result, -OUT_LIMIT, OUT_LIMIT, tl.PropagateNan.ALL)
        result = tl.where(fully_masked[:, None], 0.0, result).to(out.data.dtype.element_ty)
        tl.store(elements(out, rows, channels), result, inside(out, present, channels))
    if wants_lse != 0:
        shift = tl.load(scales.lse_shift + work_tile * QUERIES + tl.arange(0, QUERIES))
        log_sum = tl.where(fully_masked, -INF, row_max + tl.log(row_sum) + shift)
        tl.store(lse + (entry * heads + head).to(tl.int64) * queries + query, log_sum, present)
