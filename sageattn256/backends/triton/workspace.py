"""The buffers that one call's kernels share. `layout.py` says where a token lies in them."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...core import recipe
from ...core.problem import Problem
from ...core.recipe import Precision
from . import statistics
from .formats import STORAGE
from .layout import opaque, tiles_per_head
from .masks import UnmaskedKeys
from .quantize import Scales
from .tiles import Tiles


class Workspace(NamedTuple):
    table: Tensor  # each KV head's statistics
    q8: Tensor
    k8: Tensor
    v8: Tensor
    scales: Scales
    unmasked: UnmaskedKeys

    @property
    def qk_scales(self) -> Scales:
        """For the kernels that never read V, so that they compile once for all PV formats."""
        return self.scales._replace(value_sums=None)


def mask_heads(problem: Problem) -> int:
    """The KV heads whose unmasked keys may differ; 0 without a mask."""
    if problem.mask is None:
        return 0
    return problem.kv_heads if problem.mask.strides[1] else 1


def allocate(
    problem: Problem, precision: Precision, tiles: Tiles, device: torch.device
) -> Workspace:
    def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    width, of_mask = recipe.padded_head_dim(problem.head_dim), mask_heads(problem)
    key_tiles = tiles_per_head(problem, problem.k, tiles.keys)
    of_queries = problem.heads * tiles_per_head(problem, problem.q, tiles.queries)
    of_keys = problem.kv_heads * key_tiles
    storage = STORAGE | {"int8": torch.float16} if tiles.widened else STORAGE
    qk, pv = storage[precision.qk], storage[precision.pv]
    return Workspace(
        table=empty(problem.batch * problem.kv_heads, statistics.ROWS.value, width),
        q8=empty(of_queries, tiles.queries, width, dtype=qk),
        k8=empty(of_keys, tiles.keys, width, dtype=qk),
        v8=empty(of_keys * width // tiles.channels, tiles.channels, tiles.keys, dtype=pv),
        scales=Scales(
            query=empty(of_queries, tiles.queries),
            lse_shift=empty(of_queries, tiles.queries),
            uncentred_max=empty(of_queries, tiles.queries),
            uncentred_sum=empty(of_queries, tiles.queries),
            coarse_above=empty(of_queries),
            coarse_tiles=empty(of_queries, 2, dtype=torch.int32),
            largest_key=empty(of_keys),
            key=empty(of_keys, tiles.keys),
            value=empty(of_keys, tiles.keys),
            uncentred=empty(of_keys, tiles.keys, dtype=torch.int8),
            shared=empty(of_keys, 2),
            value_sums=empty(of_keys, width, dtype=torch.int32) if pv == torch.int8 else None,
        ),
        unmasked=UnmaskedKeys(
            flags=empty(of_mask * key_tiles, tiles.keys, dtype=torch.int8),
            keys=empty(of_mask * key_tiles, tiles.keys, dtype=torch.int32),
            counts=empty(problem.batch, of_mask, dtype=torch.int32),
            heads=opaque(of_mask),
            tile=opaque(tiles.keys),
        ),
    )


def workspace_bytes(problem: Problem, precision: Precision, tiles: Tiles) -> int:
    *tensors, scales, unmasked = allocate(problem, precision, tiles, torch.device("meta"))
    return sum(x.nbytes for x in (*tensors, *scales, *unmasked) if isinstance(x, Tensor))
