"""The attention kernel: one tile of queries a program, over the workspace."""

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


@triton.jit(do_not_specialize=["mask_varies", "wants_lse"])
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
    """Unless `mask_varies`, the mask does nothing to a tile whose keys are all live."""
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
    own = first_tile(sizes, entry, (start, queries), head, heads, QUERIES) + block

    causal = plain(sizes.causal) != 0
    tiles = tl.cdiv(tl.where(causal, tl.minimum(keys, (block + 1) * QUERIES), keys), KEYS)
    unmasked = tl.where(mask_varies != 0, 0, tl.where(causal, block * QUERIES // KEYS, tiles))
    query = block * QUERIES + tl.arange(0, QUERIES)
    q = _load_block(q8, own, QUERIES, WIDTH)
    q_scale = tl.load(scales.query + own * QUERIES + tl.arange(0, QUERIES))

    # The softmax's numerator is `chunks * unit`, and its denominator `total`, both over e^top.
    top = tl.full([QUERIES], -FLOAT_MAX, tl.float32)
    total, unit, mass = tl.zeros_like(top), tl.zeros_like(top), tl.zeros_like(top)
    chunk_type: tl.constexpr = tl.float16 if ACCUMULATOR == "fp16" else tl.float32
    chunks: tl.tuple = ()
    for _ in tl.static_range(CHUNKS):
        chunks += (tl.zeros([QUERIES, CHANNELS], chunk_type),)

    for tile in range(tiles):
        index = first + tile
        k_shared = tl.load(scales.shared + index * 2)
        v_shared = tl.load(scales.shared + index * 2 + 1)
        k = _load_block(k8, index, KEYS, WIDTH)
        values: tl.tuple = ()
        for chunk in tl.static_range(CHUNKS):
            values += (_load_block(v8, index * CHUNKS + chunk, CHANNELS, KEYS),)
        scores = tl.dot(q, tl.trans(k))

        even = (tile < unmasked) & (tl.minimum(k_shared, v_shared) > 0)
        best = tl.max(scores, 1)
        even_top = best.to(tl.float32) * (q_scale * k_shared)
        if even:
            tile_top = even_top
            p, tile_total, tile_unit, tile_sum = even_weights(
                scores, best, q_scale * k_shared, v_shared, P_LIMIT, values[0].dtype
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
            tile_top = tl.maximum(tl.max(logits, 1), -FLOAT_MAX)  # so that -inf - top is -inf
            p, tile_total, tile_unit, tile_sum = uneven_weights(
                logits,
                tile_top,
                tl.load(scales.value + first * KEYS + key),
                P_LIMIT,
                values[0].dtype,
            )
        # Triton gives each warp whole rows only if the two products are linked outside the branch.
        tile_top = tl.where(even, even_top, tile_top)
        p = pack_weights(p, P_FORMAT, values[0].dtype)

        new_top = tl.maximum(top, tile_top)
        decay, weight = exp(top - new_top), exp(tile_top - new_top)
        top, total = new_top, total * decay + tile_total * weight
        unit, mass, one, other = merge_factors(
            unit * decay, mass * decay, tile_unit * weight, tile_sum, ACCUMULATOR
        )
        merged: tl.tuple = ()
        for chunk in tl.static_range(CHUNKS):
            product = _product(
                p, values[chunk], scales.value_sums, index * CHUNKS + chunk, ACCUMULATOR
            )
            merged += (merge(chunks[chunk], product, one, other),)
        chunks = merged

    blind = total == 0
    present = query < queries
    rows = rows_of(out, entry, head, start + query)
    known = statistics_of(table, sizes, entry, kv_head, WIDTH)
    for chunk in tl.static_range(CHUNKS):
        channels = chunk * CHANNELS + tl.arange(0, CHANNELS)
        mean = chunks[chunk].to(tl.float32) * (unit / total)[:, None]
        result = mean * tl.load(known + V_SPREAD * WIDTH + channels[None, :])
        result += tl.load(known + V_MEAN * WIDTH + channels[None, :])
        result = tl.clamp(result, -OUT_LIMIT, OUT_LIMIT, tl.PropagateNan.ALL)
        result = tl.where(blind[:, None], 0.0, result).to(out.data.dtype.element_ty)
        tl.store(elements(out, rows, channels), result, inside(out, present, channels))
    if wants_lse != 0:
        shift = tl.load(scales.lse_shift + own * QUERIES + tl.arange(0, QUERIES))
        log_sum = tl.where(blind, -INF, top + tl.log(total) + shift)
        tl.store(lse + (entry * heads + head).to(tl.int64) * queries + query, log_sum, present)
