"""Launches the kernels in csrc/sparse, which select for `density` and `max_error`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...core import recipe, sparsity
from ...core.problem import Problem, Tensors
from ...core.sparsity import BINS, DIRECTIONS, POOL, PROBES, Sparsity
from ...errors import UnsupportedError
from ...runtime.driver import KernelLaunch
from .launcher import Launcher, Workspace
from .selection_variants import (
    MOST_THREADS,
    THREADS,
    SelectionParams,
    SelectionVariant,
    element_bytes,
    partition_bytes,
)
from .variants import Variant

MOST_TOKENS = 2_000_000  # so that a head's groups of keys can be numbered in 16 bits


class Selection(NamedTuple):
    """What the attention kernels take. The first five are as in backends/reference/sparse."""

    order: Tensor
    query_order: Tensor  # `order` itself, where the two are shared
    pooled_k: Tensor
    pooled_v: Tensor
    pooled_bias: Tensor
    unmasked_positions: Tensor  # for each pool, a bit for each key that is not masked
    # For each block of queries of each head:
    lists: Tensor  # its groups: those of the pooled keys, which are stored last, then its pools
    list_ranges: Tensor  # its first tile along that list, and the end
    stand_ins: Tensor  # a bit for each pooled key that it attends to


def own_tiles(spec: Sparsity) -> int:
    return math.ceil(spec.keys / spec.cta_k)


def pooled_tiles(spec: Sparsity) -> int:
    return math.ceil(spec.pools / spec.cta_k)


def _padded_pools(spec: Sparsity) -> int:
    return pooled_tiles(spec) * spec.cta_k


def _sides(spec: Sparsity) -> int:
    return 1 if spec.shares_order else 2


def _heap_size(spec: Sparsity) -> int:
    return 2 << len(spec.part_samples())


def _results(problem: Problem, spec: Sparsity) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """The shape and type of each tensor that a selection allocates."""
    kv_heads = problem.batch, problem.kv_heads
    blocks = problem.batch, problem.heads, spec.query_blocks
    groups = (own_tiles(spec) + pooled_tiles(spec)) * spec.tile_pools
    own_order = (
        {} if spec.shares_order else {"query_order": ((*kv_heads, spec.queries), torch.int32)}
    )
    return own_order | {
        "order": ((*kv_heads, spec.keys), torch.int32),
        "pooled_k": ((*kv_heads, spec.pools, problem.head_dim), problem.k.dtype),
        "pooled_v": ((*kv_heads, spec.pools, problem.head_dim), problem.v.dtype),
        "pooled_bias": ((*kv_heads, spec.pools), torch.float32),
        "unmasked_positions": ((*kv_heads, _padded_pools(spec)), torch.int32),
        "lists": ((*blocks, groups), torch.uint16),
        "list_ranges": ((*blocks, 2), torch.int32),
        "stand_ins": ((*blocks, _padded_pools(spec) // 32), torch.int32),
    }


def selection_bytes(problem: Problem, spec: Sparsity) -> int:
    return sum(math.prod(shape) * x.itemsize for shape, x in _results(problem, spec).values())


def scratch_of(problem: Problem, spec: Sparsity) -> Workspace:
    """The arrays that only these kernels use. The attention kernels' workspace then covers them."""
    head_dim, members = recipe.padded_head_dim(problem.head_dim), problem.heads // problem.kv_heads
    size, sides, pools = element_bytes(head_dim), _sides(spec), _padded_pools(spec)
    ordered = spec.keys + (sides - 1) * spec.queries
    of_kv_head = {
        "samples": 3 * size["Sample"],
        "directions": sides * size["Directions"],
        "features": DIRECTIONS * ordered,
        "staging": 4 * ordered,
        "parts": sides * _heap_size(spec) * size["Part"],
        "logits": 4 * spec.keys,
        "pooled_int8": pools * head_dim,
        "pool_terms": pools * size["PoolTerms"],
        "bins": members * spec.query_blocks * pools,
        "histograms": members * 4 * BINS,
        "thresholds": members * size["Threshold"],
    }
    if spec.max_error is not None:
        of_kv_head |= {
            "weights": 4 * POOL * pools,
            "probes": members * PROBES * 2 * head_dim,
            "sketches": size["Sketch"],
            "pooled_sketches": pools * size["PooledSketch"],
            "records": members * PROBES * spec.pools * size["ProbeRecord"],
            "errors": members * PROBES * size["ProbeErrors"],
        }
    workspace = Workspace()
    for name, count in of_kv_head.items():
        workspace.pointers[name] = workspace.reserve(problem.batch * problem.kv_heads * count)
    return workspace


def _params_of(problem: Problem, spec: Sparsity) -> SelectionParams:
    """The kernels' params but for their pointers."""
    logit_noise, largest_logit_noise = sparsity.LOGIT_NOISE[spec.precision.qk]
    return SelectionParams(
        q_strides=problem.q.strides,
        k_strides=problem.k.strides,
        v_strides=problem.v.strides,
        mask_strides=_mask_strides(problem),
        all_kv_heads=problem.batch * problem.kv_heads,
        kv_heads=problem.kv_heads,
        heads_per_kv_head=problem.heads // problem.kv_heads,
        queries=spec.queries,
        keys=spec.keys,
        head_dim=problem.head_dim,
        sides=_sides(spec),
        first_dense_key=spec.dense_tokens.start,
        dense_keys=len(spec.dense_tokens),
        first_dense_query=spec.dense_queries.start,
        dense_queries=len(spec.dense_queries),
        pools=spec.pools,
        padded_pools=_padded_pools(spec),
        tile_pools=spec.tile_pools,
        own_tiles=own_tiles(spec),
        query_blocks=spec.query_blocks,
        heap_size=_heap_size(spec),
        # The kernels tell a density from a budget by which is zero, so neither may round to that.
        density=0 if spec.density is None else max(spec.density, 1e-30),
        max_error=0 if spec.max_error is None else max(spec.max_error, 1e-30),
        logit_noise=logit_noise,
        largest_logit_noise=largest_logit_noise,
        term_noise=sparsity.term_noise(spec.precision),
        scale_log2=problem.scale / math.log(2),
    )


def _mask_strides(problem: Problem) -> tuple[int, ...]:
    if problem.mask is None:
        return (0,) * 4
    batch, head, *rest = problem.mask.strides
    return batch, head * (problem.heads // problem.kv_heads), *rest


def _launches(problem: Problem, spec: Sparsity) -> list[KernelLaunch]:
    """Each kernel in turn, with the blocks that it needs for one KV head."""
    members, sides = problem.heads // problem.kv_heads, _sides(spec)
    budgeted = spec.max_error is not None

    def launch(kernel: str, blocks: int) -> KernelLaunch:
        return KernelLaunch(kernel, blocks, THREADS[kernel])

    def blocks_for(kernel: str, threads: int) -> int:
        return math.ceil(threads / THREADS[kernel])

    def partitioning(kernel: str, blocks: int, threads: int) -> KernelLaunch:
        return KernelLaunch(kernel, sides * blocks, threads, partition_bytes(threads))

    arranging = 1 if problem.mask else math.ceil(max(spec.keys, spec.queries) / (8 * MOST_THREADS))
    octets = members * PROBES * recipe.padded_head_dim(problem.head_dim) // 8
    probing = [
        launch("take_probes", 1 + blocks_for("take_probes", octets)),
        launch("probe", blocks_for("probe", 32 * spec.pools)),
        launch("sum_errors", members * PROBES),
    ]
    return [
        partitioning("arrange", arranging, MOST_THREADS),
        launch("sample", 2 + budgeted),
        launch("find_directions", sides),
        launch("project", sum(blocks_for("project", n) for n in (spec.keys, spec.queries)[:sides])),
        *(
            partitioning("halve", 1 << level, samples // 2)
            for level, samples in enumerate(spec.part_samples())
        ),
        launch("pool", blocks_for("pool", 32 * _padded_pools(spec))),
        launch("estimate", members * spec.query_blocks),
        *(probing if budgeted else ()),
        launch("threshold", members),
        launch("choose", blocks_for("choose", 32 * members * spec.query_blocks)),
    ]


class Selector:
    """Selects for one problem, which the attention kernels of `variant` will run.

    The problem is not causal, and has a bool mask of keys or none.
    """

    def __init__(self, problem: Problem, spec: Sparsity, variant: Variant) -> None:
        if (tokens := max(spec.queries, spec.keys)) > MOST_TOKENS:
            message = f"density and max_error take at most {MOST_TOKENS} tokens, got {tokens}"
            raise UnsupportedError(message, "too many tokens")
        self._device, self._results = problem.device, _results(problem, spec)
        p = _params_of(problem, spec)
        launches = [x._replace(blocks=x.blocks * p.all_kv_heads) for x in _launches(problem, spec)]
        pointers = ("q", "k", "v", "mask", "found", *Selection._fields)
        cubin, scratch = SelectionVariant.serving(variant), scratch_of(problem, spec)
        self._launch = Launcher(cubin, problem.device, p, scratch, launches, pointers)

    def __call__(self, x: Tensors, memory: Tensor | None = None) -> Selection:
        """Only the tensors' addresses count: the problem has their shapes and strides."""
        results = {
            name: torch.empty(shape, dtype=dtype, device=self._device)
            for name, (shape, dtype) in self._results.items()
        }
        selection = Selection(**{"query_order": results["order"], **results})
        self._launch((x.q, x.k, x.v, x.mask, x.found, *selection), memory)
        return selection
