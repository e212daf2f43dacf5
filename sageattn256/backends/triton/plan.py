"""A call's launches."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ...core import recipe
from ...core.problem import Operand, Problem, Tensors
from ...core.recipe import Precision
from .attention import attend
from .layout import NEVER_PACKED, Sizes, Strided, sizes_of, strided
from .masks import rank_unmasked_keys, unmasked_keys
from .quantize import quantize_kv, quantize_queries
from .statistics import gather_statistics
from .tiles import Tiles
from .uncentred import sum_uncentred
from .workspace import Workspace, allocate, mask_heads

_QUANTIZED_PER_WARP = 2048  # elements of a key tile, which stays in registers until it has a scale


class KernelCall(NamedTuple):
    """One launch. `options` has the kernel's constants and the compiler's settings."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]


class Plan:
    """Launches one problem. Each call has its own workspace, so streams and graphs can share it."""

    def __init__(self, problem: Problem, precision: Precision, tiles: Tiles) -> None:
        self.problem, self.precision, self.tiles = problem, precision, tiles
        self.aligned, self.mask_kind = problem.aligned, problem.mask_kind
        self.width = recipe.padded_head_dim(problem.head_dim)
        self.key_tiles = triton.cdiv(problem.keys, tiles.keys)  # of one head
        query_tiles = triton.cdiv(problem.queries, tiles.queries)
        self.work_tiles = problem.batch * problem.heads * query_tiles
        # A null pointer for what a call lacks, where None would be a kernel of its own.
        self.absent = torch.empty(0, dtype=torch.int32, device=problem.device)

    def __call__(self, tensors: Tensors) -> None:
        device = self.problem.device
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            for kernel, grid, arguments, options in self.kernel_calls(tensors):
                kernel[grid](*arguments, **options)

    def kernel_calls(self, tensors: Tensors) -> list[KernelCall]:
        """The launches in order; attention is the last."""
        problem = self.problem
        starts = tensors.query_starts, tensors.key_starts
        sizes = sizes_of(problem, *(self.absent if x is None else x for x in starts))
        space = allocate(problem, self.precision, self.tiles, problem.device)
        mask = self._mask(tensors.mask)
        calls = (
            *(() if mask is None else self._find_unmasked_keys(mask, space, sizes)),
            *self._gather_statistics(tensors, space, sizes),
            *self._quantize(tensors, space, sizes),
            *self._attend(tensors, mask, space, sizes),
        )
        # Triton's default depends on its release and on the environment.
        return [call._replace(options=call.options | {"enable_fp_fusion": True}) for call in calls]

    def _find_unmasked_keys(
        self, mask: Strided, space: Workspace, sizes: Sizes
    ) -> Iterator[KernelCall]:
        masks, tile = self.problem.batch * mask_heads(self.problem), {"TILE": self.tiles.keys}
        yield KernelCall(
            unmasked_keys, (masks * self.key_tiles,), (mask, space.unmasked, sizes), tile
        )
        yield KernelCall(rank_unmasked_keys, (masks,), (space.unmasked, sizes), {})

    def _gather_statistics(
        self, tensors: Tensors, space: Workspace, sizes: Sizes
    ) -> Iterator[KernelCall]:
        """Q, K and V in one launch if they are of one dtype, else in a launch each."""
        problem = self.problem
        inputs = (tensors.q, problem.q), (tensors.k, problem.k), (tensors.v, problem.v)
        q, k, v = (self._tokens(*x, self.aligned) for x in inputs)
        one_dtype = problem.q.dtype == problem.k.dtype == problem.v.dtype
        grid = (problem.batch * problem.kv_heads, 3 if one_dtype else 1)
        v_centring = recipe.V_CENTRING[self.precision.pv]
        options = {"WIDTH": self.width, "num_warps": self.width // 16}
        for role, three in enumerate([(q, k, v)] if one_dtype else [(x, x, x) for x in (q, k, v)]):
            arguments = (*three, space.unmasked, space.table, sizes, role, v_centring)
            yield KernelCall(gather_statistics, grid, arguments, options)

    def _quantize(self, tensors: Tensors, space: Workspace, sizes: Sizes) -> Iterator[KernelCall]:
        problem, tiles, width = self.problem, self.tiles, self.width
        qk, pv = self.precision.qk, self.precision.pv
        q = self._tokens(tensors.q, problem.q, self.aligned)
        yield KernelCall(
            quantize_queries,
            (self.work_tiles,),
            (q, space.q8, space.qk_scales, space.table, sizes, problem.scale, tiles.queries),
            {"FORMAT": qk, "LIMIT": recipe.QK_LIMIT[qk], "WIDTH": width},
        )
        k = self._tokens(tensors.k, problem.k, self.aligned)
        v = self._tokens(tensors.v, problem.v, self.aligned)
        yield KernelCall(
            quantize_kv,
            (problem.batch * problem.kv_heads * self.key_tiles,),
            (k, v, space.k8, space.v8, space.scales, space.table, space.unmasked, sizes),
            {
                "K_FORMAT": qk,
                "K_LIMIT": recipe.QK_LIMIT[qk],
                "V_FORMAT": pv,
                "V_LIMIT": recipe.V_LIMIT[pv],
                "TILE": tiles.keys,
                "WIDTH": width,
                "num_warps": max(4, tiles.keys * width // _QUANTIZED_PER_WARP),
            },
        )

    def _attend(
        self, tensors: Tensors, mask: Strided | None, space: Workspace, sizes: Sizes
    ) -> Iterator[KernelCall]:
        problem, precision, tiles = self.problem, self.precision, self.tiles
        shape = {
            "QUERIES": tiles.queries,
            "KEYS": tiles.keys,
            "WIDTH": self.width,
            "num_warps": tiles.warps,
        }
        q, k = (
            self._tokens(*x, self.aligned) for x in ((tensors.q, problem.q), (tensors.k, problem.k))
        )
        inputs = q, k, problem.scale  # for the logits of coarse keys
        coarse_scale = recipe.coarse_scale(self.width, precision.qk)
        arguments = (space.q8, space.k8, space.qk_scales, mask, sizes, *inputs, coarse_scale)
        yield KernelCall(sum_uncentred, (self.work_tiles,), arguments, shape | {"num_stages": 1})

        out = self._tokens(tensors.out, problem.out, self.aligned)
        lse = space.table if tensors.lse is None else tensors.lse  # any pointer spares a variant
        mask_varies = self.mask_kind is not None and not self.mask_kind.of_keys
        flags = int(mask_varies), int(tensors.lse is not None)
        if not problem.packed:  # worth its own kernel: loaded spans take scarce registers
            sizes = sizes._replace(packed=NEVER_PACKED)
        blocks = map(self._blocks, (space.q8, space.k8, space.v8))
        yield KernelCall(
            attend,
            (self.work_tiles,),
            (*blocks, space.scales, space.table, mask, out, lse, sizes, *flags, *inputs),
            {
                "ACCUMULATOR": precision.accum,
                "P_FORMAT": precision.pv,
                "P_LIMIT": recipe.P_LIMIT[precision.pv],
                "OUT_LIMIT": torch.finfo(problem.out.dtype).max,
                "CHANNELS": tiles.channels,
                **shape,
                "num_stages": tiles.stages,
            },
        )

    def _mask(self, mask: Tensor | None) -> Strided | None:
        if mask is None or self.problem.mask is None:
            return None
        strides = self.problem.mask.strides
        data = mask.view(torch.uint8) if mask.dtype == torch.bool else mask
        return strided(data, strides, self.problem.keys, vectors=False, unit=strides[3] == 1)

    def _tokens(self, data: Tensor, operand: Operand, vectors: bool) -> Strided:
        """Two kernels serve all layouts: one moves whole vectors, the other single elements."""
        strides = (0, *operand.strides[1:]) if self.problem.packed else operand.strides
        return strided(data, strides, self.problem.head_dim, vectors=vectors, unit=vectors)

    def _blocks(self, x: Tensor) -> Any:
        return TensorDescriptor.from_tensor(x, [1, *x.shape[1:]]) if self.tiles.descriptors else x
