"""The forward pass of the `hopper` and `mma` backends: its params, workspace and grids."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...core.problem import Problem, Tensors
from ...core.sparsity import Sparsity
from ...runtime.driver import KernelLaunch
from .launcher import Launcher, Workspace
from .schedule import Work, schedule
from .sparse import Selection, Selector, pooled_tiles, scratch_of, selection_bytes
from .structs import REGIONS, Params
from .variants import MERGE_ROWS, Variant

# How many groups of keys a block of quantize_kv takes in a run. Short runs even out a short kernel,
# and long ones pay for fewer starts. A start costs more where tokens come in a selection's order.
_SHORT_RUN, _ORDERED_RUN, _LONG_RUN = 2, 16, 16
# The `Tensors` that Params has too. The last, `found`, is selection's.
POINTERS = Tensors._fields[:-1]


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def plan(problem: Problem, variant: Variant, classified: bool = False) -> Callable[..., None]:
    """What launches one problem's forward kernels, after those that select its pools.

    If `classified`, the launch is given a workspace that already holds this problem's masks.
    """
    sms = torch.cuda.get_device_properties(problem.device).multi_processor_count
    p, workspace = params_of(problem, variant, sms, classified)
    sparsity = _sparsity(problem, variant)
    pointers = POINTERS + (Selection._fields if sparsity else ())
    launches = classifying(p, variant, classified) + _launches(p, variant, sms)
    launch = Launcher(variant, problem.device, p, workspace, launches, pointers)
    if sparsity is None:
        return launch
    select = Selector(problem, sparsity, variant)

    def select_and_launch(x: Tensors, memory: Tensor | None = None) -> None:
        launch(x[:-1] + select(x, memory), memory)

    return select_and_launch


def params_of(
    problem: Problem, variant: Variant, sms: int, classified: bool = False
) -> tuple[Params, Workspace]:
    """The kernels' params but for their pointers, and the workspace that they lay out."""
    tiles = variant.config
    p = Params(
        q_strides=problem.q.strides,
        k_strides=problem.k.strides,
        v_strides=problem.v.strides,
        out_strides=problem.out.strides,
        batch=problem.batch,
        heads=problem.heads,
        kv_heads=problem.kv_heads,
        heads_per_kv_head=problem.heads // problem.kv_heads,
        queries=problem.queries,
        keys=problem.keys,
        head_dim=problem.head_dim,
        packed_queries=problem.q.shape[2],
        packed_keys=problem.k.shape[2],
        query_blocks=_ceil_div(problem.queries, tiles.cta_q),
        key_tiles=_ceil_div(problem.keys, tiles.cta_k),
        causal=problem.causal,
        scale=problem.scale,
    )
    if sparsity := _sparsity(problem, variant):
        p.pools, p.pooled_tiles, p.mask_rows = sparsity.pools, pooled_tiles(sparsity), 1
        p.key_tiles += p.pooled_tiles
    elif problem.mask or problem.block_mask:
        _set_mask_fields(p, problem, variant)
    _spread_work(p, problem, variant, sms)
    return p, _lay_out(p, problem, variant, classified)


def _set_mask_fields(p: Params, problem: Problem, variant: Variant) -> None:
    if problem.mask:
        p.mask_strides = problem.mask.strides
    if problem.block_mask:
        p.block_strides = problem.block_mask.strides
        p.blocks_per_mask_row = problem.block_size[0] // variant.config.cta_q
        p.tiles_per_mask_column = problem.block_size[1] // variant.config.cta_k
    varies = [p.mask_strides[axis] or p.block_strides[axis] for axis in range(3)]
    p.mask_batches = p.batch if varies[0] or problem.packed else 1
    p.mask_heads = p.heads if varies[1] else 1
    p.mask_blocks = p.query_blocks if varies[2] else 1
    p.mask_rows = min(p.queries, variant.config.cta_q) if p.mask_strides[2] else 1
    one_writer = p.mask_blocks == 1 and p.mask_heads <= p.kv_heads
    p.unmasked_cleared = not one_writer or problem.packed or variant.sparsity is not None


def _spread_work(p: Params, problem: Problem, variant: Variant, sms: int) -> None:
    # KV splits may take two thirds of the memory of K's and V's tiles, which bounds the workspace.
    room = _stored_tiles(p, problem, variant) * variant.element_bytes["Tile"] * 2 // 3
    split_bytes = min(p.queries, variant.config.cta_q) * variant.element_bytes["Partial"]
    work = Work(
        kv_heads=p.batch * p.kv_heads,
        blocks=p.batch * p.heads * p.query_blocks,
        keys=p.keys,
        head_dim=variant.head_dim,
        sms=sms * variant.attention_blocks,
        most_splits=room // split_bytes,
        uneven=problem.causal or problem.packed or variant.sparsity is not None,
    )
    # The cost model must know the amount of work, and the speed of the pre-pass.
    work_is_known = not (problem.packed or variant.sparsity)
    chosen = schedule(work, work_is_known and variant.has_lean_prepass)
    p.unsplit_work_tiles, p.kv_splits = work.blocks - chosen.split_blocks, chosen.splits
    p.work_tiles = p.unsplit_work_tiles + chosen.split_blocks * chosen.splits
    # Two waves of causal blocks take as long as the longest block.
    two_waves = min(p.batch * p.heads, _ceil_div(2 * sms, p.query_blocks))
    p.interleaved_heads = two_waves if problem.causal else 1

    p.early_heads, p.prepass_sms = chosen.early_heads, chosen.prepass_sms
    groups = p.key_tiles * variant.config.cta_k // variant.group_keys
    if chosen.prepass_sms:  # attention can start only once all blocks have
        p.early_runs = max(sms * variant.quantize_blocks // (2 * chosen.early_heads), 1)
        p.late_runs = _ceil_div(groups, _LONG_RUN)
    else:
        p.early_runs = _ceil_div(groups, _ORDERED_RUN if variant.pooled else _SHORT_RUN)


def _stored_tiles(p: Params, problem: Problem, variant: Variant) -> int:
    if problem.packed:
        return p.kv_heads * (p.packed_keys // variant.config.cta_k + p.batch)
    return p.kv_heads * p.batch * p.key_tiles


def _sparsity(problem: Problem, variant: Variant) -> Sparsity | None:
    tiles = variant.config.cta_q, variant.config.cta_k
    return Sparsity.of(problem, variant.precision, *tiles) if problem.selects else None


def workspace_of(problem: Problem, variant: Variant, sms: int) -> Workspace:
    """All the memory that a call takes beside its results."""
    workspace = params_of(problem, variant, sms)[1]
    if sparsity := _sparsity(problem, variant):
        workspace.size = max(workspace.size, scratch_of(problem, sparsity).size)
        workspace.beside = selection_bytes(problem, sparsity)
    return workspace


def _unmasked_words(p: Params, variant: Variant) -> int:
    heads = p.mask_batches * min(p.mask_heads, p.kv_heads)
    return heads * p.key_tiles * variant.config.cta_k // 32


def _lay_out(p: Params, problem: Problem, variant: Variant, classified: bool) -> Workspace:
    """Give each region of `p` its place in a new workspace."""
    tiles = _stored_tiles(p, problem, variant)
    mask_blocks = _classified_blocks(p)
    has_bits = variant.mask_dtype == torch.bool and not variant.mask_of_keys
    partial_rows = (p.work_tiles - p.unsplit_work_tiles) * min(p.queries, variant.config.cta_q)
    elements = {
        "tile_region": tiles,
        "scale_region": tiles,
        "channel_region": p.batch * p.kv_heads,
        "coverage_region": mask_blocks * p.key_tiles,
        "mask_bit_region": mask_blocks * p.key_tiles * p.mask_rows * has_bits,
        "unmasked_region": _unmasked_words(p, variant),
        "partial_region": partial_rows,
        "counter_region": 1,
        "runs_done_region": p.batch * p.kv_heads,
    }
    workspace = Workspace()
    workspace.pointers = {"workspace": 0}
    for region, kind in REGIONS.items():
        size = elements[region] * variant.element_bytes[kind]
        zeroed = region == "unmasked_region" and p.unmasked_cleared and not classified
        setattr(p, region, workspace.reserve(size, zeroed))
    workspace.mask_bytes = p.tile_region
    return workspace


def _classified_blocks(p: Params) -> int:
    """The blocks of queries whose masks differ; 0 without a mask."""
    return p.mask_batches * p.mask_heads * p.mask_blocks


def classifying(p: Params, variant: Variant, classified: bool) -> list[KernelLaunch]:
    """The launch of classify_mask, unless the workspace has its results."""
    launch = KernelLaunch("classify_mask", _classified_blocks(p), variant.threads["classify"])
    return [] if classified else [launch]


def statistics_launch(p: Params, variant: Variant) -> KernelLaunch:
    return KernelLaunch("statistics", 3 * p.batch * p.kv_heads, variant.threads["statistics"])


def _launches(p: Params, variant: Variant, sms: int) -> list[KernelLaunch]:
    blocks, threads = p.work_tiles, variant.threads
    if variant.warp_specialized:  # its blocks are persistent
        blocks = min(blocks, sms * variant.attention_blocks)
    split_rows = (p.work_tiles - p.unsplit_work_tiles) // p.kv_splits * variant.config.cta_q
    attention = f"{variant.backend}_attention"
    return [
        statistics_launch(p, variant),
        KernelLaunch("quantize_kv", 2 * p.early_heads * p.early_runs, threads["quantize"]),
        KernelLaunch(attention, blocks, threads["attention"], variant.shared_bytes),
        KernelLaunch("merge_splits", split_rows // MERGE_ROWS, threads["merge"]),
    ]
