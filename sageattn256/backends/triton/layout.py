"""Where a call's tokens lie: in the caller's tensors, and in the workspace.

The workspace holds whole tiles, ordered by (sequence, head, tile). The pre-pass writes every
element of a tile, so that the attention kernel loads them without a predicate.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...problem import Operand, Problem, Tensors


class Strided(NamedTuple):
    """One of the caller's tensors, and its strides. A mask's keys take the place of channels."""

    data: Any
    batch: int
    head: int
    token: int
    channel: int


class Sizes(NamedTuple):
    """A call's counts, each passed through `opaque`. The starts are None unless it is packed."""

    query_starts: Any
    key_starts: Any
    query_tokens: int
    key_tokens: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    causal: int


def strided(data: Any, operand: Operand) -> Strided:
    return Strided(data, *operand.strides)


def sizes_of(problem: Problem, tensors: Tensors) -> Sizes:
    counts = (problem.q.shape[2], problem.k.shape[2], problem.queries, problem.keys)
    counts_and_heads = (*counts, problem.heads, problem.kv_heads, problem.causal)
    return Sizes(tensors.query_starts, tensors.key_starts, *map(opaque, counts_and_heads))


def opaque(number: int) -> int:
    """Odd and above 1. Triton compiles anew for 1 and for multiples of 16, and
    `do_not_specialize` does not reach into tuples."""
    return 2 * number + 3


@triton.jit
def plain(number: tl.tensor) -> tl.tensor:
    """The inverse of `opaque`."""
    return ((number - 3) >> 1).to(tl.int32)


def tiles_per_head(problem: Problem, operand: Operand, tile: int) -> int:
    """The workspace tiles that one head needs for all sequences, wherever they start."""
    tokens = operand.shape[2]
    return tokens // tile + problem.batch if problem.packed else problem.batch * -(-tokens // tile)


@triton.jit
def _span(
    starts: "tl.tensor | None", tokens: tl.tensor, longest: tl.tensor, entry: tl.tensor
) -> tuple:
    if starts is None:
        start, length = entry * 0, plain(longest)
    else:  # under graph capture nobody has checked the starts
        start = tl.minimum(tl.maximum(tl.load(starts + entry), 0), plain(tokens))
        end = tl.minimum(tl.maximum(tl.load(starts + entry + 1), start), plain(tokens))
        length = tl.minimum(end - start, plain(longest))
    return start, length


@triton.jit
def query_span(sizes: Sizes, entry: tl.tensor) -> tuple:
    """A sequence's first query, and how many it has."""
    return _span(sizes.query_starts, sizes.query_tokens, sizes.queries, entry)


@triton.jit
def key_span(sizes: Sizes, entry: tl.tensor) -> tuple:
    """A sequence's first key, and how many it has that causality lets some query see."""
    start, keys = _span(sizes.key_starts, sizes.key_tokens, sizes.keys, entry)
    _, queries = query_span(sizes, entry)
    return start, tl.where(plain(sizes.causal) != 0, tl.minimum(keys, queries), keys)


@triton.jit
def first_tile(
    sizes: Sizes,
    entry: tl.tensor,
    span: tl.tuple,
    head: tl.tensor,
    heads: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Where one head of one sequence begins in the workspace."""
    tiles = tl.cdiv(span[1], TILE)
    earlier = entry * tiles if sizes.query_starts is None else span[0] // TILE + entry
    return earlier.to(tl.int64) * heads + head * tiles


@triton.jit
def program(heads: tl.tensor, longest: tl.tensor, TILE: tl.constexpr) -> tuple:
    """This program's (sequence, head, tile). The grid is flat: its other axes end at 65,535."""
    tiles = tl.cdiv(plain(longest), TILE)
    index = tl.program_id(0)
    return index // tiles // heads, index // tiles % heads, index % tiles


@triton.jit
def first_channel(x: Strided, entry: tl.tensor, head: tl.tensor, token: tl.tensor) -> tl.tensor:
    base = x.data + entry.to(tl.int64) * x.batch + head.to(tl.int64) * x.head
    return base + token.to(tl.int64) * x.token


@triton.jit
def rows_of(x: Strided, entry: tl.tensor, head: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Pointers to these tokens' first channels, as a column."""
    return first_channel(x, entry, head, tokens[:, None])


@triton.jit
def load_rows(
    x: Strided, rows: tl.tensor, present: tl.tensor, channels: tl.tensor, head_dim: tl.tensor
) -> tl.tensor:
    """Some channels of `rows_of(x, ...)` in float32, with zeros for what is not there."""
    inside = present[:, None] & (channels < head_dim)[None, :]
    pointers = rows + channels.to(tl.int64)[None, :] * x.channel
    return tl.load(pointers, inside, other=0.0).to(tl.float32)
