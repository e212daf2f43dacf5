"""What a backend is told about a call: everything but the data."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

VECTOR_BYTES = 16  # what the kernels load at once, where the inputs' alignment lets them


@dataclass(frozen=True)
class Operand:
    """A tensor's type, shape and strides as (batch, heads, tokens, channels or keys)."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, x: Tensor) -> "Operand":
        """With stride 0 along any axis of size 1, where torch's is arbitrary."""
        strides = (0 if size == 1 else step for size, step in zip(x.shape, x.stride(), strict=True))
        return cls(x.dtype, tuple(x.shape), tuple(strides))

    def view(self, tensor: Tensor) -> Tensor:
        return tensor.as_strided(self.shape, self.strides)

    @property
    def has_aligned_rows(self) -> bool:
        """Whether each token's channels are whole vectors, given an aligned pointer."""
        *outer, channel = self.strides
        whole = all(stride * self.dtype.itemsize % VECTOR_BYTES == 0 for stride in outer)
        return whole and channel == 1 and self.shape[3] % 8 == 0

    def masks_keys_alone(self, heads_per_kv_head: int) -> bool:
        """Whether this mask is bool, and the same for all queries of a KV head."""
        same_for_heads = self.strides[1] == 0 or heads_per_kv_head == 1
        return self.dtype == torch.bool and self.strides[2] == 0 and same_for_heads


class MaskKind(NamedTuple):
    """What selects the kernel for an `attn_mask`."""

    dtype: torch.dtype
    by_query: bool  # it may differ among queries; if bool, also among a KV head's query heads
    contiguous: bool  # along the keys

    @property
    def of_keys(self) -> bool:
        """Whether it only hides keys, as padding does."""
        return self.dtype == torch.bool and not self.by_query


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
    aligned_pointers: bool  # q, k, v and out start at multiples of VECTOR_BYTES
    block_mask: Operand | None = None  # expanded to (batch, heads, query blocks, key blocks)
    block_size: tuple[int, int] = (0, 0)  # its queries and keys, in multiples of 64
    density: float | None = None  # below 1
    max_error: float | None = None  # in (0, 1), and never beside a density
    may_be_linear: bool = False  # the budget chooses the softmax, whatever the precision says
    dense_tokens: range = range(0)

    @property
    def selects(self) -> bool:
        """Whether the call chooses its own blocks, under a density or a budget."""
        return self.density is not None or self.max_error is not None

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
    def aligned(self) -> bool:
        """Whether Q, K, V and the output can be moved in vectors. Kernels and self-check agree."""
        operands = self.q, self.k, self.v, self.out
        return self.aligned_pointers and all(x.has_aligned_rows for x in operands)

    @property
    def mask_kind(self) -> MaskKind | None:
        if self.mask is None:
            return None
        dtype, strides = self.mask.dtype, self.mask.strides
        by_query = strides[2] != 0
        if dtype == torch.bool:
            by_query = not self.mask.masks_keys_alone(self.heads // self.kv_heads)
        return MaskKind(dtype, by_query, contiguous=strides[3] == 1 or self.keys == 1)


class Tensors(NamedTuple):
    """A call's tensors in the caller's own layout. The backend fills `out` and `lse`.

    `out` has contiguous channels. It may be `q` itself, and shares no other input's elements.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    lse: Tensor | None = None  # contiguous float32, of `out`'s first three axes as HND
    mask: Tensor | None = None
    query_starts: Tensor | None = None  # contiguous int32 (batch + 1), for packed sequences
    key_starts: Tensor | None = None
    block_mask: Tensor | None = None
    # Contiguous float32 (batch, heads, 2), which a call with `max_error` fills with each head's
    # density and its estimated relative error, rounding included
    found: Tensor | None = None


Launch = Callable[[Tensors], None]
# Takes a call's tensors and their gradients, of which it fills `q`, `k` and `v`. The gradients have
# a Problem of their own, which differs in the operands' strides.
BackwardLaunch = Callable[[Tensors, Tensors], None]


OPERANDS = ("q", "k", "v", "out", "mask", "block_mask")  # of both Problem and Tensors


def views(problem: Problem, tensors: Tensors) -> Tensors:
    """The tensors as HND views, with the masks expanded."""
    operands = {name: getattr(problem, name) for name in OPERANDS}
    return tensors._replace(**{n: x.view(getattr(tensors, n)) for n, x in operands.items() if x})


def batches(problem: Problem, tensors: Tensors) -> Iterator[Tensors]:
    """The call as HND views: all of it at once, or each packed sequence that has work to do."""
    q, k, v, out, _, mask, *_ = whole = views(problem, tensors)
    if tensors.query_starts is None or tensors.key_starts is None:
        yield whole
        return
    starts = pairwise(tensors.query_starts.tolist()), pairwise(tensors.key_starts.tolist())
    for i, ((q0, q1), (k0, k1)) in enumerate(zip(*starts, strict=True)):
        if q1 > q0 and k1 > k0:
            own = None if mask is None else mask[i : i + 1, :, : q1 - q0, : k1 - k0]
            rows, keys = slice(q0, q1), slice(k0, k1)
            lse = None if tensors.lse is None else tensors.lse[:, :, rows]
            yield Tensors(q[:, :, rows], k[:, :, keys], v[:, :, keys], out[:, :, rows], lse, own)
