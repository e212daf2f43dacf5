"""Everything about a call that its data does not change: variant, workspace and grids."""

import ctypes
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ... import architectures, recipe
from ...problem import Operand, Problem, Tensors
from ...recipe import Precision
from ...runtime import driver
from .params import Arguments, Params, set_pointers
from .schedule import Work, schedule
from .variants import COUNTERS_BYTES, MERGE_ROWS, Variant

# Groups of keys in a run. Short runs even out a short kernel, and long ones start less often.
_SHORT_RUN, _LONG_RUN = 2, 16


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _moves_in_vectors(x: Operand) -> bool:
    whole = all(stride * x.dtype.itemsize % 16 == 0 for stride in x.strides[:3])
    return whole and x.strides[3] == 1 and x.shape[3] % 8 == 0


def _masks_keys_alone(problem: Problem) -> bool:
    mask = problem.mask
    if mask is None or mask.dtype != torch.bool:
        return False
    return mask.strides[2] == 0 and (mask.strides[1] == 0 or problem.heads == problem.kv_heads)


def choose_variant(
    architecture: architectures.Architecture, backend: str, problem: Problem, precision: Precision
) -> Variant:
    head_dim, mask = recipe.padded_head_dim(problem.head_dim), problem.mask
    inputs = (problem.q, problem.k, problem.v)
    return Variant(
        architecture.target,
        backend,
        head_dim,
        precision,
        architectures.tiles(architecture, backend, head_dim, precision, problem.causal),
        dtypes=tuple(x.dtype for x in inputs),
        mask_dtype=None if mask is None else mask.dtype,
        mask_contiguous=mask is None or mask.strides[3] == 1 or problem.keys == 1,
        mask_of_keys=_masks_keys_alone(problem),
        aligned=problem.aligned and all(map(_moves_in_vectors, inputs)),
    )


def describe(problem: Problem, variant: Variant, processors: int) -> Params:
    """The kernels' argument, but for its pointers and the workspace's layout."""
    tiles = variant.tiles
    p = Params(
        q_strides=problem.q.strides,
        k_strides=problem.k.strides,
        v_strides=problem.v.strides,
        out_strides=problem.out.strides,
        batch=problem.batch,
        heads=problem.heads,
        kv_heads=problem.kv_heads,
        heads_a_kv_head=problem.heads // problem.kv_heads,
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
    if problem.mask is not None:
        strides = p.mask_strides = problem.mask.strides
        p.mask_batches = p.batch if strides[0] or problem.packed else 1
        p.mask_heads = p.heads if strides[1] else 1
        p.mask_blocks = p.query_blocks if strides[2] else 1
        one_writer = p.mask_blocks == 1 and p.mask_heads <= p.kv_heads and not problem.packed
        p.live_cleared = not one_writer
    _spread_work(p, problem, variant, processors)
    return p


def _spread_work(p: Params, problem: Problem, variant: Variant, processors: int) -> None:
    # Pieces may take half the memory of K's and V's tiles, which bounds the whole workspace.
    room = _stored_tiles(p, problem, variant) * variant.tile_bytes // 2
    work = Work(
        planes=p.batch * p.kv_heads,
        blocks=p.batch * p.heads * p.query_blocks,
        keys=p.keys,
        processors=processors,
        most_pieces=room // (min(p.queries, variant.tiles.cta_q) * variant.partial_bytes),
        uneven=problem.causal or problem.packed,
    )
    # Narrower heads are quantized no faster apart, and packed sequences hide their amount of work.
    may_overlap = variant.backend == "hopper" and variant.head_dim == 256 and not problem.packed
    chosen = schedule(work, may_overlap and variant.quantize_blocks > 1)
    p.whole_items, p.splits = work.blocks - chosen.split_blocks, chosen.splits
    p.items = p.whole_items + chosen.split_blocks * chosen.splits
    # Two waves of causal blocks take as long as the longest block.
    two_waves = min(p.batch * p.heads, _ceil_div(2 * processors, p.query_blocks))
    p.mixed_heads = two_waves if problem.causal else 1

    p.early_planes, p.staying = chosen.early_planes, chosen.staying
    groups = p.key_tiles * variant.tiles.cta_k // variant.group_keys
    if chosen.staying:  # attention can start only once all blocks have
        p.early_runs = processors * variant.quantize_blocks // (2 * chosen.early_planes)
        p.late_runs = _ceil_div(groups, _LONG_RUN)
    else:
        p.early_runs = _ceil_div(groups, _SHORT_RUN)


def _stored_tiles(p: Params, problem: Problem, variant: Variant) -> int:
    if problem.packed:
        return p.kv_heads * (p.packed_keys // variant.tiles.cta_k + p.batch)
    return p.kv_heads * p.batch * p.key_tiles


@cache
def _functions(variant: Variant, device: int) -> dict[str, Any]:
    kernels = {"statistics": 0, "quantize_kv": 0, "merge_splits": 0}
    kernels[f"{variant.backend}_attention"] = variant.shared_bytes
    if variant.mask_dtype is not None:
        kernels["classify_mask"] = 0
    return driver.load(variant.build().cubin, device, kernels)


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


class Plan:
    """Launches one problem's kernels. Safe to share between threads and streams."""

    def __init__(self, backend: str, problem: Problem, precision: Precision) -> None:
        self._device = problem.device
        gpu = torch.cuda.get_device_properties(problem.device)
        architecture = architectures.ARCHITECTURES[gpu.major, gpu.minor]
        variant = choose_variant(architecture, backend, problem, precision)
        p = describe(problem, variant, gpu.multi_processor_count)
        self._words_to_clear = _live_words(p, variant) if p.live_cleared else 0
        self._workspace_bytes = _lay_out(p, problem, variant)
        self._live_at: int = p.live_at
        self._arguments = bytes(Arguments(params=p))
        self._steps = _steps(p, variant, problem.device.index, gpu.multi_processor_count)
        self._overlap = gpu.major >= 9
        self._chains: dict[int, driver.Chain] = {}

    def __call__(self, tensors: Tensors) -> None:
        q, k, v, out, lse, mask, query_starts, key_starts = tensors
        index = self._device.index
        stream = torch._C._cuda_getCurrentRawStream(index)
        chain = self._chains.get(stream)
        if chain is None:
            chain = self._chains[stream] = driver.Chain(self._steps, index, stream, self._overlap)
        # torch's allocator hands this out again only to later work on the same stream.
        workspace = torch.empty(self._workspace_bytes, dtype=torch.uint8, device=self._device)
        base = workspace.data_ptr()
        arguments = Arguments.from_buffer_copy(self._arguments)
        at = ctypes.addressof(arguments)
        set_pointers(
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
            base,
        )
        chain.launch(at, base + self._live_at, self._words_to_clear)


def _live_words(p: Params, variant: Variant) -> int:
    planes = p.mask_batches * min(p.mask_heads, p.kv_heads)
    return planes * p.key_tiles * variant.tiles.cta_k // 32


def _lay_out(p: Params, problem: Problem, variant: Variant) -> int:
    """Place the workspace's regions, and return its size."""
    tiles = _stored_tiles(p, problem, variant)
    partials = (p.items - p.whole_items) * min(p.queries, variant.tiles.cta_q)
    end = 0
    for region, size in {
        "tiles": tiles * variant.tile_bytes,
        "scales": tiles * variant.tile_scales_bytes,
        "channels": p.batch * p.kv_heads * variant.channels_bytes,
        "coverage": p.mask_batches * p.mask_heads * p.mask_blocks * p.key_tiles,
        "live": 4 * _live_words(p, variant),
        "partials": partials * variant.partial_bytes,
        "counters": COUNTERS_BYTES,
        "runs_done": 4 * p.batch * p.kv_heads,
    }.items():
        setattr(p, f"{region}_at", end)
        end += _ceil_div(size, 128) * 128
    return end


def _steps(p: Params, variant: Variant, device: int, processors: int) -> list[driver.Step]:
    resident = min(p.items, processors) if variant.backend == "hopper" else p.items
    split_rows = (p.items - p.whole_items) // p.splits * variant.tiles.cta_q
    threads = variant.threads
    grids = {
        "classify_mask": (p.mask_batches * p.mask_heads * p.mask_blocks, threads["classify"], 0),
        "statistics": (3 * p.batch * p.kv_heads, threads["statistics"], 0),
        "quantize_kv": (2 * p.early_planes * p.early_runs, threads["quantize"], 0),
        f"{variant.backend}_attention": (resident, threads["attention"], variant.shared_bytes),
        "merge_splits": (split_rows // MERGE_ROWS, threads["merge"], 0),
    }
    functions = _functions(variant, device)
    return [driver.Step(functions[name], *grid) for name, grid in grids.items() if grid[0]]
