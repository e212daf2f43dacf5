"""Everything about a call that its data does not change: its argument, workspace and grids."""

import ctypes
import struct
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...core.problem import Problem, Tensors
from ...core.sparsity import POOL, Sparsity
from ...runtime import driver
from ...utils.torch_private import current_stream
from .schedule import Work, schedule
from .sparse import Selector, selection_bytes
from .structs import REGIONS, Params
from .variants import MERGE_ROWS, Variant

# Groups of keys in a run. Short runs even out a short kernel, and long ones start less often.
# One that first has to look up its tokens in `density`'s order starts more slowly.
_SHORT_RUN, _ORDERED_RUN, _LONG_RUN = 2, 8, 16


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def describe(problem: Problem, variant: Variant, sms: int) -> Params:
    """The kernels' argument, but for its pointers and the workspace's layout."""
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
    if problem.density:
        p.pools, p.first_tile_with_bits = _ceil_div(p.keys, POOL), p.key_tiles
        p.key_tiles += _ceil_div(p.pools, tiles.cta_k)
    if problem.mask or variant.sparsity:
        _describe_masks(p, problem, variant)
    _spread_work(p, problem, variant, sms)
    return p


def _describe_masks(p: Params, problem: Problem, variant: Variant) -> None:
    if problem.mask:
        p.mask_strides = problem.mask.strides
    if problem.block_mask:
        p.block_strides = problem.block_mask.strides
        p.blocks_per_mask_row = problem.block_size[0] // variant.config.cta_q
        p.tiles_per_mask_column = problem.block_size[1] // variant.config.cta_k
    if problem.density:  # the chosen tiles are a contiguous block mask
        row = p.first_tile_with_bits
        p.block_strides = (p.heads * p.query_blocks * row, p.query_blocks * row, row, 1)
        p.blocks_per_mask_row = p.tiles_per_mask_column = 1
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
        p.early_runs = _ceil_div(groups, _ORDERED_RUN if problem.density else _SHORT_RUN)


def _stored_tiles(p: Params, problem: Problem, variant: Variant) -> int:
    if problem.packed:
        return p.kv_heads * (p.packed_keys // variant.config.cta_k + p.batch)
    return p.kv_heads * p.batch * p.key_tiles


@cache
def _functions(variant: Variant, device: int) -> dict[str, Any]:
    kernels = {"statistics": 0, "quantize_kv": 0, "merge_splits": 0}
    kernels[f"{variant.backend}_attention"] = variant.shared_bytes
    if variant.mask_dtype or variant.sparsity:
        kernels["classify_mask"] = 0
    return driver.load(variant.build().cubin, device, kernels)


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


class _Arguments(ctypes.Structure):
    """What the driver takes: a list of pointers to arguments. Ours points just behind itself."""

    _fields_ = (("first", ctypes.c_uint64), ("params", Params))


# Fills in `first`, and the pointers of Params that every call has: its tensors and its workspace.
_set_pointers = struct.Struct(f"{2 + len(Tensors._fields)}Q").pack_into


class Plan:
    """Launches one problem's kernels. Safe to share between threads and streams."""

    def __init__(self, problem: Problem, variant: Variant) -> None:
        self._device = problem.device
        gpu = torch.cuda.get_device_properties(problem.device)
        p = describe(problem, variant, gpu.multi_processor_count)
        self._words_to_clear = unmasked_words(p, variant) if p.unmasked_cleared else 0
        self._workspace_bytes = lay_out(p, problem, variant)
        self._clear_at: int = p.unmasked_region
        self._arguments = bytes(_Arguments(params=p))
        steps = _steps(p, variant, problem.device.index, gpu.multi_processor_count)
        self._chain = driver.Chain(steps, problem.device.index, overlap=gpu.major >= 9)
        wanted = _sparsity(problem, variant)
        self._select = wanted and Selector(problem, wanted, variant)

    def __call__(self, tensors: Tensors) -> None:
        q, k, v, out, lse, mask, query_starts, key_starts, block_mask = tensors
        stream = current_stream(self._device.index)
        arguments = _Arguments.from_buffer_copy(self._arguments)
        if self._select:
            *selection, block_mask = self._select(q, k, v, mask)
            p = arguments.params
            p.order, p.pooled_k, p.pooled_v, p.pooled_bias = map(_address, selection)
        # torch's allocator hands this out again only to later work on the same stream.
        workspace = torch.empty(self._workspace_bytes, dtype=torch.uint8, device=self._device)
        base = workspace.data_ptr()
        at = ctypes.addressof(arguments)
        _set_pointers(
            arguments,
            0,
            at + 8,
            q.data_ptr(),
            k.data_ptr(),
            v.data_ptr(),
            out.data_ptr(),
            _address(lse),
            _address(mask),
            _address(query_starts),
            _address(key_starts),
            _address(block_mask),
            base,
        )
        self._chain.launch(stream, at, base + self._clear_at, self._words_to_clear)


def _sparsity(problem: Problem, variant: Variant) -> Sparsity | None:
    if problem.density is None:
        return None
    tiles = variant.config.cta_q, variant.config.cta_k
    return Sparsity(problem.keys, problem.density, *tiles, problem.dense_tokens)


def workspace_bytes(problem: Problem, variant: Variant, sms: int) -> int:
    """All the memory that a call takes beside its results."""
    wanted = _sparsity(problem, variant)
    selection = 0 if wanted is None else selection_bytes(problem, wanted)
    own = lay_out(describe(problem, variant, sms), problem, variant)
    return own + problem.batch * problem.kv_heads * selection


def unmasked_words(p: Params, variant: Variant) -> int:
    heads = p.mask_batches * min(p.mask_heads, p.kv_heads)
    return heads * p.key_tiles * variant.config.cta_k // 32


def lay_out(p: Params, problem: Problem, variant: Variant) -> int:
    """Place the workspace's regions, and return its size."""
    tiles = _stored_tiles(p, problem, variant)
    mask_blocks = p.mask_batches * p.mask_heads * p.mask_blocks
    has_bits = problem.density or (variant.mask_dtype == torch.bool and not variant.mask_of_keys)
    tiles_with_bits = p.key_tiles - p.first_tile_with_bits if has_bits else 0
    partial_rows = (p.work_tiles - p.unsplit_work_tiles) * min(p.queries, variant.config.cta_q)
    elements = {
        "tile_region": tiles,
        "scale_region": tiles,
        "channel_region": p.batch * p.kv_heads,
        "coverage_region": mask_blocks * p.key_tiles,
        "mask_bit_region": mask_blocks * tiles_with_bits * p.mask_rows,
        "unmasked_region": unmasked_words(p, variant),
        "partial_region": partial_rows,
        "counter_region": 1,
        "runs_done_region": p.batch * p.kv_heads,
    }
    end = 0
    for region, kind in REGIONS.items():
        setattr(p, region, end)
        end += _ceil_div(elements[region] * variant.element_bytes[kind], 128) * 128
    return end


def _steps(p: Params, variant: Variant, device: int, sms: int) -> list[driver.Step]:
    resident = p.work_tiles
    if variant.warp_specialized:  # its blocks are persistent
        resident = min(resident, sms * variant.attention_blocks)
    split_rows = (p.work_tiles - p.unsplit_work_tiles) // p.kv_splits * variant.config.cta_q
    threads = variant.threads
    grids = {
        "classify_mask": (p.mask_batches * p.mask_heads * p.mask_blocks, threads["classify"], 0),
        "statistics": (3 * p.batch * p.kv_heads, threads["statistics"], 0),
        "quantize_kv": (2 * p.early_heads * p.early_runs, threads["quantize"], 0),
        f"{variant.backend}_attention": (resident, threads["attention"], variant.shared_bytes),
        "merge_splits": (split_rows // MERGE_ROWS, threads["merge"], 0),
    }
    functions = _functions(variant, device)
    return [driver.Step(functions[name], *grid) for name, grid in grids.items() if grid[0]]
