"""A call's launches."""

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
from .layout import NEVER_PACKED, Strided, has_vectors, sizes_of, strided
from .masks import rank_unmasked_keys, unmasked_keys
from .quantize import quantize_keys, quantize_queries, quantize_values
from .tiles import Tiles
from .workspace import allocate, mask_heads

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
        self.absent = torch.empty(0, dtype=torch.int32, device=problem.device)

    def __call__(self, tensors: Tensors) -> None:
        device = self.problem.device
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            for kernel, grid, arguments, options in self.steps(tensors):
                kernel[grid](*arguments, **options)

    def steps(self, tensors: Tensors) -> Iterator[Step]:
        """The launches in order; attention is the last."""
        for step in self._steps(tensors):
            # Triton's default depends on its release and on the environment.
            yield step._replace(options=step.options | {"enable_fp_fusion": True})

    def _steps(self, tensors: Tensors) -> Iterator[Step]:
        problem, precision, tiles, width = self.problem, self.precision, self.tiles, self.width
        starts = tensors.query_starts, tensors.key_starts
        sizes = sizes_of(problem, *(self.absent if x is None else x for x in starts))
        inputs = (tensors.q, problem.q), (tensors.k, problem.k), (tensors.v, problem.v)

        table, q8, k8, v8, scales, unmasked = allocate(problem, precision, tiles, problem.device)
        key_tiles = triton.cdiv(problem.keys, tiles.keys)

        mask = None
        if problem.mask is not None and tensors.mask is not None:
            is_bool, strides = problem.mask.dtype == torch.bool, problem.mask.strides
            data = tensors.mask.view(torch.uint8) if is_bool else tensors.mask
            mask = strided(data, strides, problem.keys, vectors=False, unit=strides[3] == 1)
            masks = problem.batch * mask_heads(problem)
            flagging = (mask, unmasked, sizes), {"TILE": tiles.keys}
            yield Step(unmasked_keys, (masks * key_tiles,), *flagging)
            yield Step(rank_unmasked_keys, (masks,), (unmasked, sizes), {})

        all_kv_heads = problem.batch * problem.kv_heads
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
        key_grid = (all_kv_heads * key_tiles,)
        warps = max(4, tiles.keys * width // _QUANTIZED_PER_WARP)
        for kernel, x, x8, own, number_format in (
            (quantize_keys, k, k8, qk_scales, qk_format),
            (quantize_values, v, v8, scales, v_format),
        ):
            options = {**number_format, "TILE": tiles.keys, "WIDTH": width, "num_warps": warps}
            yield Step(kernel, key_grid, (x, x8, own, table, unmasked, sizes), options)

        out = self._tokens(tensors.out, problem.out)
        lse = table if tensors.lse is None else tensors.lse  # any pointer, to spare a variant
        mask_varies = mask is not None and not problem.masks_keys_alone
        flags = int(mask_varies), int(tensors.lse is not None)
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

    def _blocks(self, x: Tensor) -> Any:
        return TensorDescriptor.from_tensor(x, [1, *x.shape[1:]]) if self.tiles.descriptors else x
