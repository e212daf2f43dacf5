"""Sequences that are packed into (tokens, heads, head_dim) tensors, as dense calls to route."""

from collections.abc import Callable
from itertools import groupby, pairwise

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..ops.checks import check_starts
from ..utils.torch_private import assert_on_device, disable_dynamo

# Takes NHD tensors with some sequences as their batch, and the numbers of those sequences.
Dense = Callable[[Tensor, Tensor, Tensor, slice], Tensor]


def attend_if_even(
    dense: Dense,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: tuple[Tensor, Tensor],
    longest: tuple[int, int],
) -> Tensor | None:
    """One dense call, where the sizes alone show one sequence or equal lengths. It never waits.

    The sizes cannot show tokens that lie in no sequence, so the GPU asserts that there are none.
    """
    count, sides = len(starts[0]) - 1, ((len(q), longest[0]), (len(k), longest[1]))
    for tokens, most in sides:
        if tokens == 0 or not (tokens <= most if count == 1 else tokens == count * most):
            return None
    for given, x in ((starts[0], q), (starts[1], k)):
        even = torch.arange(0, len(x) + 1, len(x) // count, dtype=given.dtype, device=given.device)
        is_even = (given == even).all()
        if given.is_cuda or is_compiling():
            assert_on_device(is_even, "sageattn256: cu_seqlens must run from 0 to the last token")
        elif not is_even:
            return None
    q, k, v = (x.unflatten(0, (count, -1)) for x in (q, k, v))
    return dense(q, k, v, slice(0, count)).flatten(0, 1)


@disable_dynamo  # a graph that held the lengths would serve those alone
def attend_by_length(
    dense: Dense,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: tuple[Tensor, Tensor],
    longest: tuple[int, int],
) -> Tensor:
    """A dense call for each run of equally long sequences. It waits for the GPU's lengths."""
    lengths = []
    for name, x, given, most in zip("qk", (q, k), starts, longest, strict=True):
        check_starts(name, bounds := given.tolist(), len(x), most)
        lengths.append([end - start for start, end in pairwise(bounds)])
    runs = [(len(list(run)), *sizes) for sizes, run in groupby(zip(*lengths, strict=True))]

    def split(x: Tensor, side: int) -> tuple[Tensor, ...]:
        """Each run's tokens, and then those in no sequence."""
        sizes = [run[0] * run[side] for run in runs]
        return x.split([*sizes, len(x) - sum(sizes)])

    parts, first = [], 0
    *of_runs, (rest, _, _) = zip(split(q, 1), split(k, 2), split(v, 2), strict=True)
    for (count, queries, keys), tensors in zip(runs, of_runs, strict=True):
        if queries and keys:
            q, k, v = (x.unflatten(0, (count, -1)) for x in tensors)
            parts.append(dense(q, k, v, slice(first, first + count)).flatten(0, 1))
        else:
            parts.append(torch.zeros_like(tensors[0]))
        first += count
    return torch.cat([*parts, torch.zeros_like(rest)])
