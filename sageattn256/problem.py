"""What a backend is told about a call: everything but the data."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Operand:
    """A tensor's type, shape and strides as (batch, heads, tokens, channels or keys)."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def view(self, tensor: Tensor) -> Tensor:
        return tensor.as_strided(self.shape, self.strides)


@dataclass(frozen=True)
class Problem:
    """A checked call with at least one query and one key.

    Packed sequences are one batch entry in `q`, `k`, `v` and `out`. `batch` then counts the
    sequences, and `queries` and `keys` bound their lengths. `mask` is always expanded to
    (batch, heads, queries, keys), with stride 0 where it broadcasts.
    """

    device: torch.device
    q: Operand
    k: Operand
    v: Operand
    out: Operand
    mask: Operand | None
    batch: int
    queries: int
    keys: int
    packed: bool
    causal: bool
    scale: float
    aligned: bool  # q, k and v start at multiples of 16 bytes

    @property
    def heads(self) -> int:
        return self.q.shape[1]

    @property
    def kv_heads(self) -> int:
        return self.k.shape[1]

    @property
    def head_dim(self) -> int:
        return self.q.shape[3]

    @property
    def masks_keys_alone(self) -> bool:
        """Whether the mask is bool, and the same for all queries of a KV head."""
        mask = self.mask
        if mask is None or mask.dtype != torch.bool:
            return False
        return mask.strides[2] == 0 and (mask.strides[1] == 0 or self.heads == self.kv_heads)


class Tensors(NamedTuple):
    """A call's tensors in the caller's own layout. The backend fills `out` and `lse`."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    lse: Tensor | None = None  # contiguous float32 (batch, heads, queries)
    mask: Tensor | None = None
    query_starts: Tensor | None = None  # contiguous int32 (batch + 1), for packed sequences
    key_starts: Tensor | None = None


Launch = Callable[[Tensors], None]


def batches(problem: Problem, tensors: Tensors) -> Iterator[Tensors]:
    """The call as HND views: all of it at once, or each packed sequence that has work to do."""
    q, k = problem.q.view(tensors.q), problem.k.view(tensors.k)
    v, out = problem.v.view(tensors.v), problem.out.view(tensors.out)
    mask = None
    if problem.mask is not None and tensors.mask is not None:
        mask = problem.mask.view(tensors.mask)
    if tensors.query_starts is None or tensors.key_starts is None:
        yield Tensors(q, k, v, out, tensors.lse, mask)
        return
    starts = pairwise(tensors.query_starts.tolist()), pairwise(tensors.key_starts.tolist())
    for i, ((q0, q1), (k0, k1)) in enumerate(zip(*starts, strict=True)):
        if q1 > q0 and k1 > k0:
            own = None if mask is None else mask[i : i + 1, :, : q1 - q0, : k1 - k0]
            rows, keys = slice(q0, q1), slice(k0, k1)
            yield Tensors(q[:, :, rows], k[:, :, keys], v[:, :, keys], out[:, :, rows], None, own)
