"""A call's workspace and launches."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ... import recipe
from ...problem import Operand, Problem, Tensors
from ...recipe import Precision
from . import statistics
from .attention import attend
from .formats import STORAGE
from .layout import (
    NEVER_PACKED,
    Sizes,
    Strided,
    has_vectors,
    opaque,
    sizes_of,
    strided,
    tiles_per_head,
)
from .masks import UnmaskedKeys, rank_unmasked_keys, unmasked_keys
from .quantize import Scales, quantize_keys, quantize_queries, quantize_values
from .tiles import Tiles

_QUANTIZED_PER_WARP = 2048  # elements of a key tile, which stays in registers until it has a scale


class Step(NamedTuple):
    """One launch. `options` has the kernel's constants and the compiler's settings."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]


class Plan:
    """Launches one problem. Each call has its own workspace, so streams and graphs can share it."""

    def __init__(self, problem: Problem, precision: Precision, tiles: Tiles) -> None:
        self.problem, self.precision, self.tiles = problem, precision, tiles
        self.width = recipe.padded_head_dim(problem.head_dim)
        # A null pointer for what a call lacks, where None would be a kernel of its own.
        self.absent = self._empty(0, dtype=torch.int32)

    def __call__(self, tensors: Tensors) -> None:
        device = self.problem.device
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            for kernel, grid, arguments, options in self.steps(tensors):
                kernel[grid](*arguments, **options)

    def steps(self, tensors: Tensors) -> Iterator[Step]:
        """The launches in order; attention is the last."""
        problem, precision, tiles, width = self.problem, self.precision, self.tiles, self.width
        starts = tensors.query_starts, tensors.key_starts
        sizes = sizes_of(problem, *(self.absent if x is None else x for x in starts))
        inputs = (tensors.q, problem.q), (tensors.k, problem.k), (tensors.v, problem.v)

        mask, mask_heads = None, 0
        if problem.mask is not None and tensors.mask is not None:
            is_bool, strides = problem.mask.dtype == torch.bool, problem.mask.strides
            data = tensors.mask.view(torch.uint8) if is_bool else tensors.mask
            mask = strided(data, strides, problem.keys, vectors=False, unit=strides[3] == 1)
            mask_heads = problem.kv_heads if strides[1] else 1
        unmasked = self._unmasked(mask_heads)
        if mask is not None:
            yield from self._mask_steps(mask, unmasked, mask_heads, sizes)

        all_kv_heads = problem.batch * problem.kv_heads
        table = self._empty(all_kv_heads, statistics.ROWS.value, width)
        v_centring = recipe.V_CENTRING[precision.pv]
        options: dict[str, Any] = {"WIDTH": width, "num_warps": width // 16}
        vectors = all(has_vectors(*x) for x in inputs)
        q, k, v = (self._tokens(*x, vectors) for x in inputs)
        one_dtype = problem.q.dtype == problem.k.dtype == problem.v.dtype
        for role, three in enumerate([(q, k, v)] if one_dtype else [(x, x, x) for x in (q, k, v)]):
            arguments = (*three, unmasked, table, sizes, role, v_centring)
            grid = (all_kv_heads, 3 if one_dtype else 1)
            yield Step(statistics.gather_statistics, grid, arguments, options)

        q, k, v = (self._tokens(*x) for x in inputs)
        q8, k8, v8, scales = self._workspace()
        qk_scales = scales._replace(value_sums=None)  # the same variants for every PV format
        qk_format = {"FORMAT": precision.qk, "LIMIT": recipe.QK_LIMIT[precision.qk]}
        v_format = {"FORMAT": precision.pv, "LIMIT": recipe.V_LIMIT[precision.pv]}
        query_grid = (problem.batch * problem.heads * triton.cdiv(problem.queries, tiles.queries),)
        yield Step(
            quantize_queries,
            query_grid,
            (q, q8, qk_scales, table, sizes, problem.scale, tiles.queries),
            {**qk_format, "WIDTH": width},
        )
        key_grid = (all_kv_heads * triton.cdiv(problem.keys, tiles.keys),)
        warps = max(4, tiles.keys * width // _QUANTIZED_PER_WARP)
        for kernel, x, x8, own, number_format in (
            (quantize_keys, k, k8, qk_scales, qk_format),
            (quantize_values, v, v8, scales, v_format),
        ):
            options = {**number_format, "TILE": tiles.keys, "WIDTH": width, "num_warps": warps}
            yield Step(kernel, key_grid, (x, x8, own, table, unmasked, sizes), options)

        out = self._tokens(tensors.out, problem.out)
        lse = table if tensors.lse is None else tensors.lse  # any pointer, to spare a variant
        flags = int(self._mask_varies()), int(tensors.lse is not None)
        if not problem.packed:  # worth a kernel: spans that are loaded take scarce registers
            sizes = sizes._replace(packed=NEVER_PACKED)
        blocks = map(self._blocks, (q8, k8, v8))
        yield Step(
            attend,
            query_grid,
            (*blocks, scales, table, mask, out, lse, sizes, *flags),
            {
                "ACCUMULATOR": precision.accum,
                "P_FORMAT": precision.pv,
                "P_LIMIT": recipe.P_LIMIT[precision.pv],
                "OUT_LIMIT": torch.finfo(problem.out.dtype).max,
                "QUERIES": tiles.queries,
                "KEYS": tiles.keys,
                "CHANNELS": tiles.channels,
                "WIDTH": width,
                "num_warps": tiles.warps,
                "num_stages": tiles.stages,
            },
        )

    def _tokens(self, data: Tensor, operand: Operand, vectors: bool = True) -> Strided:
        """Two kernels serve all layouts: one moves whole vectors, the other single elements."""
        vectors = vectors and has_vectors(data, operand)
        strides = (0, *operand.strides[1:]) if self.problem.packed else operand.strides
        return strided(data, strides, self.problem.head_dim, vectors=vectors, unit=vectors)

    def _empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.problem.device)

    def _unmasked(self, heads: int) -> UnmaskedKeys:
        keys = heads * tiles_per_head(self.problem, self.problem.k, self.tiles.keys)
        return UnmaskedKeys(
            flags=self._empty(keys, self.tiles.keys, dtype=torch.int8),
            keys=self._empty(keys, self.tiles.keys, dtype=torch.int32),
            counts=self._empty(self.problem.batch, heads, dtype=torch.int32),
            heads=opaque(heads),
            tile=opaque(self.tiles.keys),
        )

    def _mask_steps(
        self, mask: Strided, unmasked: UnmaskedKeys, heads: int, sizes: Sizes
    ) -> Iterator[Step]:
        all_heads = self.problem.batch * heads
        grid = (all_heads * triton.cdiv(self.problem.keys, self.tiles.keys),)
        yield Step(unmasked_keys, grid, (mask, unmasked, sizes), {"TILE": self.tiles.keys})
        yield Step(rank_unmasked_keys, (all_heads,), (unmasked, sizes), {})

    def _workspace(self) -> tuple[Tensor, Tensor, Tensor, Scales]:
        problem, tiles, width = self.problem, self.tiles, self.width
        of_queries = problem.heads * tiles_per_head(problem, problem.q, tiles.queries)
        of_keys = problem.kv_heads * tiles_per_head(problem, problem.k, tiles.keys)
        storage = STORAGE | {"int8": torch.float16} if tiles.widened else STORAGE
        qk, pv = storage[self.precision.qk], storage[self.precision.pv]
        scales = Scales(
            query=self._empty(of_queries, tiles.queries),
            lse_shift=self._empty(of_queries, tiles.queries),
            key=self._empty(of_keys, tiles.keys),
            value=self._empty(of_keys, tiles.keys),
            shared=self._empty(of_keys, 2),
            value_sums=self._empty(of_keys, width, dtype=torch.int32) if pv == torch.int8 else None,
        )
        return (
            self._empty(of_queries, tiles.queries, width, dtype=qk),
            self._empty(of_keys, tiles.keys, width, dtype=qk),
            self._empty(of_keys * width // tiles.channels, tiles.channels, tiles.keys, dtype=pv),
            scales,
        )

    def _blocks(self, x: Tensor) -> Any:
        return TensorDescriptor.from_tensor(x, [1, *x.shape[1:]]) if self.tiles.descriptors else x

    def _mask_varies(self) -> bool:
        """Whether the mask says more than which keys are unmasked."""
        problem, mask = self.problem, self.problem.mask
        if mask is None:
            return False
        within_group = mask.strides[1] != 0 and problem.heads != problem.kv_heads
        return mask.dtype != torch.bool or mask.strides[2] != 0 or within_group
