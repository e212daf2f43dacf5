"""Where a call's tokens lie: in the caller's tensors, and in the workspace.

The workspace holds whole tiles, ordered by (sequence, head, tile). The pre-pass writes every
element of a tile, so that the attention kernel loads them without a predicate.

Triton compiles a kernel anew for an integer that is 1, a multiple of 16 or wider than 32 bits, and
`do_not_specialize` does not reach into tuples. So counts and strides travel in a code that shows
Triton only what it can use.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...core.problem import Operand, Problem

_WIDE = tl.constexpr(2**32)
NEVER_PACKED = 1  # Triton makes it a constant, and drops the code for packed sequences
_VECTOR = 8  # 16-bit elements to one load


class Strided(NamedTuple):
    """One of the caller's tensors, with coded strides. A mask's keys take the place of channels."""

    data: Any
    offset: int
    batch: int
    head: int
    token: int
    channel: int  # or a plain 1, which Triton makes a constant
    channels: int


class Sizes(NamedTuple):
    """A call's counts, each passed through `opaque`. The starts are read only if it is packed."""

    query_starts: Any
    key_starts: Any
    query_tokens: int
    key_tokens: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    causal: int
    packed: int  # or NEVER_PACKED


def strided(
    data: Tensor, strides: Sequence[int], channels: int, *, vectors: bool, unit: bool
) -> Strided:
    """Triton is told of `vectors` that all rows are aligned, and of `unit` that they are dense."""
    offset = 0
    if not vectors:  # a storage's start is aligned, so no offset gets a kernel of its own
        data, offset = data.as_strided((), (), 0), int(data.storage_offset())
    offset, batch, head, token, channel, channels = (
        2 * n + _WIDE.value + (not vectors) for n in (offset, *strides, channels)
    )
    return Strided(data, offset, batch, head, token, 1 if unit else channel, channels)


def has_vectors(operand: Operand) -> bool:
    """Whether the coded strides show Triton aligned rows. For float32 that takes 32 bytes."""
    return operand.has_aligned_rows and all(n % _VECTOR == 0 for n in operand.strides[:3])


@triton.jit
def decoded(number: tl.tensor) -> tl.tensor:
    """A field of `Strided`, in 64 bits."""
    return (tl.cast(number, tl.int64) - _WIDE) >> 1


def sizes_of(problem: Problem, query_starts: Tensor, key_starts: Tensor) -> Sizes:
    counts = (problem.q.shape[2], problem.k.shape[2], problem.queries, problem.keys)
    rest = (problem.heads, problem.kv_heads, problem.causal, problem.packed)
    return Sizes(query_starts, key_starts, *map(opaque, counts + rest))


def opaque(number: int) -> int:
    """Odd and above 1."""
    return 2 * number + 3


@triton.jit
def plain(number: tl.tensor) -> tl.tensor:
    """The inverse of `opaque`."""
    return tl.cast((number - 3) >> 1, tl.int32)


def tiles_per_head(problem: Problem, operand: Operand, tile: int) -> int:
    """The workspace tiles that one head needs for all sequences, wherever they start."""
    tokens = operand.shape[2]
    return tokens // tile + problem.batch if problem.packed else problem.batch * -(-tokens // tile)


@triton.jit
def _span(
    sizes: Sizes, starts: tl.tensor, tokens: tl.tensor, longest: tl.tensor, entry: tl.tensor
) -> tuple:
    start, length = entry * 0, plain(longest)
    if plain(sizes.packed) > 0:  # under graph capture nobody has checked the starts
        start = tl.minimum(tl.maximum(tl.load(starts + entry), 0), plain(tokens))
        end = tl.minimum(tl.maximum(tl.load(starts + entry + 1), start), plain(tokens))
        length = tl.minimum(end - start, plain(longest))
    return start, length


@triton.jit
def query_span(sizes: Sizes, entry: tl.tensor) -> tuple:
    """A sequence's first query, and how many it has."""
    return _span(sizes, sizes.query_starts, sizes.query_tokens, sizes.queries, entry)


@triton.jit
def key_span(sizes: Sizes, entry: tl.tensor) -> tuple:
    """A sequence's first key, and how many it has that causality lets some query see."""
    start, keys = _span(sizes, sizes.key_starts, sizes.key_tokens, sizes.keys, entry)
    _, queries = query_span(sizes, entry)
    return start, tl.where(plain(sizes.causal) != 0, tl.minimum(keys, queries), keys)


@triton.jit
def first_tile(
    sizes: Sizes,
    entry: tl.tensor,
    span: tl.tuple,
    head: tl.tensor,
    heads: tl.tensor,
    tile: tl.tensor,
) -> tl.tensor:
    """Where one head of one sequence begins in the workspace."""
    tiles = tl.cdiv(span[1], tile)
    earlier = tl.where(plain(sizes.packed) > 0, span[0] // tile + entry, entry * tiles)
    return earlier.to(tl.int64) * heads + head * tiles


@triton.jit
def program(heads: tl.tensor, longest: tl.tensor, tile: tl.tensor) -> tuple:
    """This program's (sequence, head, tile). The grid is flat: its other axes end at 65,535."""
    tiles = tl.cdiv(plain(longest), tile)
    index = tl.program_id(0)
    return index // tiles // heads, index // tiles % heads, index % tiles


@triton.jit
def first_channel(x: Strided, entry: tl.tensor, head: tl.tensor, token: tl.tensor) -> tl.tensor:
    base = x.data + (decoded(x.offset) + entry * decoded(x.batch) + head * decoded(x.head))
    return base + token * decoded(x.token)


@triton.jit
def rows_of(x: Strided, entry: tl.tensor, head: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Pointers to these tokens' first channels, as a column."""
    return first_channel(x, entry, head, tokens[:, None])


@triton.jit
def elements(x: Strided, rows: tl.tensor, channels: tl.tensor) -> tl.tensor:
    """Pointers to some channels of `rows_of(x, ...)`."""
    return rows + channels[None, :] * tl.where(x.channel == 1, 1, decoded(x.channel))


@triton.jit
def inside(x: Strided, present: tl.tensor, channels: tl.tensor) -> tl.tensor:
    return present[:, None] & (channels < decoded(x.channels).to(tl.int32))[None, :]


@triton.jit
def load_rows(x: Strided, rows: tl.tensor, present: tl.tensor, channels: tl.tensor) -> tl.tensor:
    """Some channels of `rows_of(x, ...)` in float32, with zeros for what is not there."""
    loaded = tl.load(elements(x, rows, channels), inside(x, present, channels), other=0.0)
    return loaded.to(tl.float32)
