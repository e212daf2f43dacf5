"""Small calls that run the same compiled kernels as a given call, and reach their rarer paths.

Whatever selects a kernel is a field of `Kind`, and `Sample` builds its inputs from that alone.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...core.accuracy import exact_attention
from ...core.problem import MaskKind, Operand, Problem, Tensors, batches
from ...core.recipe import padded_head_dim

CPU = torch.device("cpu")
_BATCH, _HEADS = 2, 2  # over one KV head
# By tiles of 128 keys: one that a mask leaves whole, one that it hides, one with outliers, and a
# ragged one with a key that one query favours so much that its sums are rescaled.
_WHOLE, _HIDDEN = slice(0, 128), slice(128, 256)
_OUTLIER_VALUE, _COARSE_KEY, _FAVOURED_KEY = 270, 370, 400
_FAVOURING_QUERY = -3


@dataclass(frozen=True)
class Kind:
    """What the calls have in common that run the same compiled kernels."""

    head_dim: int  # padded
    dtypes: tuple[torch.dtype, ...]  # of Q, K and V
    aligned: bool  # as Problem.aligned
    channel_steps: tuple[int, ...]  # 1 where channels are contiguous, else 2
    mask: MaskKind | None
    causal: bool
    packed: bool
    block_size: tuple[int, int] | None = None  # of a block mask
    selects: bool = False

    @classmethod
    def of(cls, problem: Problem) -> "Kind":
        inputs = problem.q, problem.k, problem.v
        steps = tuple(1 if x.strides[3] == 1 else 2 for x in inputs)
        width, dtypes = padded_head_dim(problem.head_dim), tuple(x.dtype for x in inputs)
        blocks = None if problem.block_mask is None else problem.block_size
        flags = problem.causal, problem.packed, blocks, problem.selects
        return cls(width, dtypes, problem.aligned, steps, problem.mask_kind, *flags)

    @property
    def narrow_head_dim(self) -> int:
        return self.head_dim - (8 if self.aligned else 3)

    def samples(self) -> list["Sample"]:
        """A sample with ragged queries, keys and channels, and one that needs KV splits."""
        narrow = self.narrow_head_dim
        if self.selects:
            # Gaussian keys have no order to find, so a budget must choose them all. Where attention
            # is flat, pooled keys are exact.
            flat = Sample(self, 429, 429, self.head_dim, density=0.4, q_size=1e-3)
            return [Sample(self, 437, 429, narrow, max_error=0.006), flat]
        split = Sample(replace(self, causal=False), 5, 1101, self.head_dim)
        return [Sample(self, 437, 429, narrow), split]


class Sample:
    """Seeded inputs and their float64 result. A GPU only copies them, and runs our kernels."""

    tolerance = 1  # a factor on the self-check's limits
    extremes = True  # outliers, a favoured key and a fully masked row

    def __init__(
        self,
        kind: Kind,
        queries: int,
        keys: int,
        head_dim: int,
        density: float | None = None,
        max_error: float | None = None,
        q_size: float = 1,
    ) -> None:
        self.kind, self.queries, self.keys, self.head_dim = kind, queries, keys, head_dim
        self.density, self.max_error = density, max_error
        self._random = torch.Generator(CPU).manual_seed(0)
        q, k, v = self._normal(queries, _HEADS), self._normal(keys, 1), self._normal(keys, 1)
        self.shapes = q.shape, k.shape, v.shape  # as NHD
        if self.extremes:
            q[:, _FAVOURING_QUERY] = k[:, _FAVOURED_KEY] * 24 / math.sqrt(head_dim)
            # A huge key with an ordinary logit, so that it has a weight.
            q[..., 0], k[:, _COARSE_KEY, :, 0] = math.sqrt(head_dim) / 4000, 8000
            v[:, _OUTLIER_VALUE] *= 5
        self.v_mean = (torch.arange(head_dim, device=CPU) % 32 == 7).double()
        inputs = q * q_size, k + 2, v + self.v_mean
        q, k, v = map(self._laid_out, inputs, kind.dtypes, kind.channel_steps)
        # Only rows that lie in no packed sequence may be left unwritten.
        out = q.new_full(inputs[0].shape, 0 if kind.packed else math.nan)
        self.tensors = Tensors(*map(self._as_hnd, (q, k, v, out)))._replace(
            mask=self._mask(), block_mask=self._block_mask()
        )
        if kind.packed:
            self.tensors = self.tensors._replace(
                query_starts=self._starts(queries), key_starts=self._starts(keys)
            )

    def __str__(self) -> str:
        return f"{self.queries} queries, {self.keys} keys, head_dim {self.head_dim}"

    def problem(self, device: torch.device) -> Problem:
        q, k, v, out = map(Operand.of, self.tensors[:4])
        mask, block_mask = self.tensors.mask, self.tensors.block_mask
        return Problem(
            device=device,
            q=q,
            k=k,
            v=v,
            out=out,
            mask=None if mask is None else Operand.of(mask),
            batch=_BATCH,
            queries=self.queries,
            keys=self.keys,
            packed=self.kind.packed,
            causal=self.kind.causal,
            scale=self.head_dim**-0.5,
            aligned_pointers=self.kind.aligned,
            block_mask=None if block_mask is None else Operand.of(block_mask),
            block_size=self.kind.block_size or (0, 0),
            density=self.density,
            max_error=self.max_error,
        )

    def problems(self, device: torch.device) -> tuple[Problem, ...]:
        """The arguments of `Subject.prepare`."""
        return (self.problem(device),)

    def on(self, device: torch.device) -> tuple[Tensors, ...]:
        """The arguments of the prepared launch, on this device."""
        return (copies(self.tensors, device),)

    def row_errors(self, launch: Callable[..., None], *tensors: Tensors) -> Tensor:
        """Launch, and give each row's error relative to its size without V's mean."""
        launch(*tensors)
        out, expected = copied(tensors[0].out, CPU).double(), self._expected()
        return (out - expected).norm(dim=-1) / (expected - self.v_mean).norm(dim=-1)

    def _expected(self) -> Tensor:
        expected = torch.zeros_like(self.tensors.out, dtype=torch.float64)
        for part in batches(self.problem(CPU), self.tensors._replace(out=expected)):
            part.out.copy_(self._exact(part))
        return expected

    def _exact(self, part: Tensors) -> Tensor:
        mask = self._with_blocks(part.mask)
        return exact_attention(*part[:3], is_causal=self.kind.causal, attn_mask=mask)

    def _with_blocks(self, mask: Tensor | None) -> Tensor | None:
        if self.tensors.block_mask is None or self.kind.block_size is None:
            return mask
        rows = torch.arange(self.queries, device=CPU) // self.kind.block_size[0]
        columns = torch.arange(self.keys, device=CPU) // self.kind.block_size[1]
        kept = self.tensors.block_mask[:, :, rows[:, None], columns]
        if mask is None:
            return kept
        return mask & kept if mask.dtype == torch.bool else mask.where(kept, -math.inf)

    def _normal(self, tokens: int, heads: int) -> Tensor:
        shape = (_BATCH, tokens, heads, self.head_dim)
        return torch.randn(shape, generator=self._random, dtype=torch.float32, device=CPU)

    def _laid_out(self, x: Tensor, dtype: torch.dtype, step: int) -> Tensor:
        """`x` in the kind's layout, with NaN in the gaps, so that a stray load shows."""
        offset = 0 if self.kind.aligned else 1
        rows = x.new_full((*x.shape[:3], offset + step * self.head_dim), math.nan, dtype=dtype)
        return rows[..., offset::step].copy_(x)

    def _as_hnd(self, x: Tensor) -> Tensor:
        return (x.flatten(0, 1)[None] if self.kind.packed else x).transpose(1, 2)

    def _starts(self, longest: int) -> Tensor:
        return torch.tensor([0, longest, longest + longest * 2 // 3], dtype=torch.int32, device=CPU)

    def _mask(self) -> Tensor | None:
        if self.kind.mask is None:
            return None
        dtype, by_query, contiguous = self.kind.mask
        shape = (_BATCH, 1, self.queries if by_query else 1, self.keys)
        draws = torch.rand(shape, generator=self._random, dtype=torch.float32, device=CPU)
        bias = (2 * draws - 1).masked_fill(draws < 0.3, -math.inf)
        bias[..., _WHOLE], bias[..., _HIDDEN] = 0, -math.inf
        if self.extremes:
            bias[..., _FAVOURED_KEY] = 0
            bias[0, 0, 1:2] = -math.inf  # if the mask has rows
        mask = bias.isfinite() if dtype == torch.bool else bias.to(dtype)
        if not contiguous:
            mask = mask.repeat_interleave(2, -1)[..., ::2]
        return mask.expand(_BATCH, _HEADS, self.queries, self.keys)

    def _block_mask(self) -> Tensor | None:
        if self.kind.block_size is None:
            return None
        rows, columns = self.kind.block_size
        shape = (_BATCH, _HEADS, -(-self.queries // rows), -(-self.keys // columns))
        kept = torch.rand(shape, generator=self._random, dtype=torch.float32, device=CPU) < 0.6
        kept[..., 0] = True
        if self.extremes:
            kept[..., (self.queries + _FAVOURING_QUERY) // rows, _FAVOURED_KEY // columns] = True
        return kept


def copies(tensors: Tensors, device: torch.device) -> Tensors:
    return Tensors._make(None if x is None else copied(x, device) for x in tensors)


def copied(x: Tensor, device: torch.device) -> Tensor:
    """A copy of `x` with the same strides and storage offset."""
    storage = x.new_empty(0).set_(x.untyped_storage()).to(device, copy=True)
    return storage.as_strided(x.shape, x.stride(), x.storage_offset())
