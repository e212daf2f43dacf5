"""Launches the kernels in csrc/sparse, which order, pool and choose for `density`."""

import ctypes
import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...core import recipe, sparsity
from ...core.problem import Problem
from ...core.sparsity import (
    BINS,
    DIRECTION_SAMPLES,
    DIRECTIONS,
    MOST_PART_SAMPLES,
    Selection,
    Sparsity,
)
from ...errors import UnsupportedError
from ...runtime import nvrtc
from ...runtime.driver import KernelLaunch
from .launcher import Launcher, Workspace
from .structs import fields
from .variants import Variant, dtype_name

MOST_TOKENS = 2_000_000  # so that a head's tiles can be counted in 32 bits

_THREADS = {"sample": 512, "project": 128, "pool": 128, "estimate": 128, "choose": 256}
_MOST_THREADS = MOST_PART_SAMPLES // 2  # of `arrange` and `halve`, which partition tokens
_ESTIMATE_ROWS = 8  # query blocks that a block of `estimate` takes
_CHOOSE_TILES = 16  # tiles that a thread of `choose` takes
_CONSTANTS = (
    "POOL",
    "QUERY_STRIDE",
    "DIRECTIONS",
    "DIRECTION_SAMPLES",
    "DIRECTION_ROUNDS",
    "FEATURE_RMS",
    "HALVING_ROUNDS",
    "BINS",
    "VARIANCE_POWER",
    "VARIANCE_LIMIT",
)


class SelectionParams(ctypes.Structure):
    """The selection kernels' one argument. csrc/sparse/params.cuh explains its fields."""

    __slots__ = ()
    _fields_ = fields("sparse/params.cuh", "SelectionArguments")


def _sample_bytes(head_dim: int) -> int:
    return (2 * DIRECTION_SAMPLES + 4) * head_dim + 16


def _directions_bytes(head_dim: int) -> int:
    return 2 * (DIRECTIONS + 1) * head_dim + 16


@dataclass(frozen=True)
class SelectionVariant:
    """One cubin. It serves every precision and mask of the attention kernels with these tiles."""

    target: str
    head_dim: int  # padded
    cta_q: int
    cta_k: int
    dtypes: tuple[torch.dtype, ...]  # of Q, K and V
    aligned: bool

    @classmethod
    def serving(cls, variant: Variant) -> "SelectionVariant":
        tiles = variant.config.cta_q, variant.config.cta_k
        return cls(variant.target, variant.head_dim, *tiles, variant.dtypes, variant.aligned)

    def __str__(self) -> str:
        dtypes = "+".join(dict.fromkeys(map(dtype_name, self.dtypes)))
        name = f"{self.target} select d{self.head_dim} {self.cta_q}x{self.cta_k} {dtypes}"
        return name if self.aligned else f"{name} unaligned"

    @property
    def default(self) -> bool:
        return self.aligned and torch.float32 not in self.dtypes

    @property
    def kernels(self) -> dict[str, int]:
        """The kernels to load from the cubin, each with its largest dynamic shared memory."""
        partitioning = dict.fromkeys(("arrange", "halve"), _partition_bytes(_MOST_THREADS))
        return dict.fromkeys(("find_directions", *_THREADS), 0) | partitioning

    def build(self) -> nvrtc.Binary:
        defines = {
            "HEAD_DIM": self.head_dim,
            "CTA_Q": self.cta_q,
            "CTA_K": self.cta_k,
            **{f"{x}_TYPE": dtype_name(t) for x, t in zip("QKV", self.dtypes, strict=True)},
            "ALIGNED": int(self.aligned),
            **{name: getattr(sparsity, name) for name in _CONSTANTS},
            "SAMPLE_JITTER": recipe.SAMPLE_JITTER,
            "OUTLIER_LOG2": recipe.OUTLIER_LOG2,
            "COMMON_TILE": math.lcm(self.cta_q, self.cta_k),
            **{f"{kernel.upper()}_THREADS": count for kernel, count in _THREADS.items()},
            "MOST_THREADS": _MOST_THREADS,
            "ESTIMATE_ROWS": _ESTIMATE_ROWS,
            "CHOOSE_TILES": _CHOOSE_TILES,
            "PARAMS_BYTES": ctypes.sizeof(SelectionParams),
            "SAMPLE_BYTES": _sample_bytes(self.head_dim),
            "DIRECTIONS_BYTES": _directions_bytes(self.head_dim),
        }
        options = [f"{name}={value}" for name, value in defines.items()]
        return nvrtc.build("sparse/select.cu", self.target, options)


def selection_variants(attention: Iterable[Variant]) -> list[SelectionVariant]:
    """The selection variants that serve these attention kernels at the default precision."""
    usual = (variant for variant in attention if variant.precision == recipe.Precision())
    return list(dict.fromkeys(map(SelectionVariant.serving, usual)))


def _partition_bytes(threads: int) -> int:
    return 4 * BINS * (1 + threads // 32)


def _padded_pools(spec: Sparsity) -> int:
    return 32 * math.ceil(spec.pools / 32)


def _heap_size(spec: Sparsity) -> int:
    return 2 << len(spec.part_samples())


def _scratch(problem: Problem, spec: Sparsity) -> dict[str, int]:
    """A KV head's bytes in each array that only these kernels use."""
    head_dim, members = recipe.padded_head_dim(problem.head_dim), problem.heads // problem.kv_heads
    return {
        "samples": 2 * _sample_bytes(head_dim),
        "directions": _directions_bytes(head_dim),
        "features": DIRECTIONS * spec.tokens,
        "logits": 4 * spec.tokens,
        "staging": 4 * spec.tokens,
        "parts": 8 * _heap_size(spec),
        "pooled_centred": 2 * head_dim * _padded_pools(spec),
        "pooled_q": 2 * head_dim * spec.pools * members,
        "pool_weights": 8 * _padded_pools(spec),
        "histograms": 4 * BINS * members,
    }


def selection_bytes(problem: Problem, spec: Sparsity) -> int:
    """The memory for one KV head's selection, and for the scratch arrays that produce it."""
    pool = problem.head_dim * (problem.k.dtype.itemsize + problem.v.dtype.itemsize) + 4
    tiles = problem.heads // problem.kv_heads * spec.query_blocks * spec.key_tiles
    return 4 * spec.tokens + pool * spec.pools + tiles + sum(_scratch(problem, spec).values())


def _params_of(problem: Problem, spec: Sparsity) -> tuple[SelectionParams, Workspace]:
    """The kernels' params but for their pointers, and the workspace with their scratch arrays."""
    workspace = Workspace()
    for name, size in _scratch(problem, spec).items():
        workspace.pointers[name] = workspace.reserve(problem.batch * problem.kv_heads * size)
    p = SelectionParams(
        q_strides=problem.q.strides,
        k_strides=problem.k.strides,
        v_strides=problem.v.strides,
        mask_strides=_mask_strides(problem),
        all_kv_heads=problem.batch * problem.kv_heads,
        kv_heads=problem.kv_heads,
        heads_per_kv_head=problem.heads // problem.kv_heads,
        tokens=spec.tokens,
        head_dim=problem.head_dim,
        first_dense_token=spec.dense_tokens.start,
        dense_tokens=len(spec.dense_tokens),
        pools=spec.pools,
        padded_pools=_padded_pools(spec),
        query_blocks=spec.query_blocks,
        key_tiles=spec.key_tiles,
        heap_size=_heap_size(spec),
        density=spec.density,
        scale_log2=problem.scale / math.log(2),
    )
    return p, workspace


def _mask_strides(problem: Problem) -> tuple[int, ...]:
    if problem.mask is None:
        return (0,) * 4
    batch, head, *rest = problem.mask.strides
    return batch, head * (problem.heads // problem.kv_heads), *rest


def _launches(problem: Problem, spec: Sparsity) -> list[KernelLaunch]:
    """Each kernel in turn, with the blocks that it needs for one KV head."""
    members = problem.heads // problem.kv_heads

    def launch(kernel: str, blocks: float, times: int = 1) -> KernelLaunch:
        return KernelLaunch(kernel, math.ceil(blocks) * times, _THREADS[kernel])

    def partitioning(kernel: str, blocks: int, threads: int) -> KernelLaunch:
        return KernelLaunch(kernel, blocks, threads, _partition_bytes(threads))

    arranging = 1 if problem.mask else math.ceil(spec.tokens / (8 * _MOST_THREADS))
    tiles = spec.query_blocks * spec.key_tiles
    return [
        partitioning("arrange", arranging, _MOST_THREADS),
        launch("sample", 2),
        KernelLaunch("find_directions", 1, DIRECTION_SAMPLES),
        launch("project", spec.tokens / _THREADS["project"]),
        *(
            partitioning("halve", 1 << level, samples // 2)
            for level, samples in enumerate(spec.part_samples())
        ),
        launch("pool", _padded_pools(spec) / (_THREADS["pool"] // 32)),
        launch("estimate", spec.query_blocks / _ESTIMATE_ROWS, members),
        launch("choose", tiles / (_CHOOSE_TILES * _THREADS["choose"]), members),
    ]


class Selector:
    """Selects for one problem, which the attention kernels of `variant` will run.

    The problem is self-attention, with a bool mask of keys or none.
    """

    def __init__(self, problem: Problem, spec: Sparsity, variant: Variant) -> None:
        if spec.tokens > MOST_TOKENS:
            raise UnsupportedError(f"density takes at most {MOST_TOKENS} tokens, got {spec.tokens}")
        self._problem, self._wanted = problem, spec
        p, workspace = _params_of(problem, spec)
        launches = [x._replace(blocks=x.blocks * p.all_kv_heads) for x in _launches(problem, spec)]
        cubin, pointers = (
            SelectionVariant.serving(variant),
            ("q", "k", "v", "mask", *Selection._fields),
        )
        self._launch = Launcher(cubin, problem.device, p, workspace, launches, pointers)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Selection:
        """Only the tensors' addresses count: the problem has their shapes and strides."""
        selection = self._allocate()
        self._launch((q, k, v, mask, *selection))
        return selection

    def _allocate(self) -> Selection:
        problem, spec = self._problem, self._wanted

        def empty(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.empty((problem.batch, *shape), dtype=dtype, device=problem.device)

        pools = problem.kv_heads, spec.pools
        return Selection(
            empty(torch.int32, problem.kv_heads, spec.tokens),
            empty(problem.k.dtype, *pools, problem.head_dim),
            empty(problem.v.dtype, *pools, problem.head_dim),
            empty(torch.float32, *pools),
            empty(torch.uint8, problem.heads, spec.query_blocks, spec.key_tiles),
        )
