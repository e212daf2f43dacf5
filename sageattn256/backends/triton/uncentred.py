"""The uncentred keys' part of each row sum, by which attention adds V's mean back.

Their tiles are few, so a kernel of its own scores them a second time. As one more running sum in
the attention loop it would spill registers, in calls without a sink too.
"""

import triton
import triton.language as tl

from .coarse import TILES_SCANNED, find_coarse_keys, with_coarse_logits
from .formats import FLOAT_MAX, INF
from .layout import Sizes, Strided
from .quantize import Scales
from .scores import load_block, masked, scaled_scores, work_tile
from .softmax import exp


@triton.jit
def sum_uncentred(
    q8: tl.tensor,
    k8: tl.tensor,
    scales: Scales,
    mask: "Strided | None",
    sizes: Sizes,
    q_input: Strided,
    k_input: Strided,
    logit_scale: tl.tensor,
    coarse_scale: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The row max and row sum of one work tile, over the uncentred keys alone.

    It also finds the work tile's coarse keys, which saves a launch.
    """
    work = work_tile(sizes, QUERIES, KEYS)
    if work.block < 0:
        return
    own, first, tiles = work.own, work.first, work.tiles
    slot = own * QUERIES + tl.arange(0, QUERIES)
    q_scale = tl.load(scales.query + slot)
    coarse = find_coarse_keys(q_scale, scales, work, coarse_scale)
    tl.store(scales.coarse_above + own, coarse.above)
    tl.store(scales.coarse_tiles + 2 * own, coarse.first)
    tl.store(scales.coarse_tiles + 2 * own + 1, coarse.end)
    row_max = tl.full([QUERIES], -FLOAT_MAX, tl.float32)
    row_sum = tl.zeros_like(row_max)
    for scanned in range(0, tiles, TILES_SCANNED):
        each = scanned + tl.arange(0, TILES_SCANNED)
        v_shared = tl.load(scales.shared + (first + each) * 2 + 1, each < tiles, other=0.0)
        pending = tl.where(v_shared < 0, each, tiles)
        tile = tl.min(pending, 0)
        while tile < tiles:
            q, k = load_block(q8, own, QUERIES, WIDTH), load_block(k8, first + tile, KEYS, WIDTH)
            logits = scaled_scores(
                tl.dot(q, tl.trans(k)), q_scale, coarse.above, scales, work, tile
            )
            if tl.load(scales.largest_key + first + tile) > coarse.above:
                logits = with_coarse_logits(
                    logits, q_input, k_input, logit_scale, coarse.above, scales, work, tile, WIDTH
                )
            logits = masked(logits, mask, work, tile)
            uncentred = tl.load(scales.uncentred + (first + tile) * KEYS + tl.arange(0, KEYS))
            logits = tl.where(uncentred[None, :] != 0, logits, -INF)
            new_max = tl.maximum(row_max, tl.max(logits, 1))
            row_sum = row_sum * exp(row_max - new_max) + tl.sum(exp(logits - new_max[:, None]), 1)
            row_max = new_max
            tile = tl.min(tl.where(pending > tile, pending, tiles), 0)
    tl.store(scales.uncentred_max + slot, row_max)
    tl.store(scales.uncentred_sum + slot, row_sum)


@triton.jit
def uncentred_sum(scales: Scales, slot: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    """What `sum_uncentred` stored for these queries, rescaled to the row max over all keys."""
    rescale = exp(tl.minimum(tl.load(scales.uncentred_max + slot) - row_max, 0.0))
    return tl.load(scales.uncentred_sum + slot) * rescale
