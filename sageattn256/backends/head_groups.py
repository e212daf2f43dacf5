"""Bounds a call's workspace, by working through its KV heads in groups."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import product
from typing import NamedTuple

from ..problem import OPERANDS, Launch, Problem, Tensors

MAX_WORKSPACE = 256 * 2**20  # bytes; one KV head may need more


class Group(NamedTuple):
    entries: slice  # of the batch
    kv_heads: slice
    heads: slice

    def part_of(self, operand: str) -> tuple[slice, slice]:
        return self.entries, self.kv_heads if operand in ("k", "v") else self.heads

    def of_problem(self, problem: Problem) -> Problem:
        parts = {}
        for name in OPERANDS:
            if operand := getattr(problem, name):
                axes = zip(operand.shape, self.part_of(name), strict=False)
                sizes = [len(range(size)[part]) for size, part in axes]
                parts[name] = replace(operand, shape=(*sizes, *operand.shape[2:]))
        return replace(problem, batch=len(range(problem.batch)[self.entries]), **parts)

    def viewer(self, problem: Problem) -> Callable[[Tensors], Tensors]:
        """Takes a call's tensors to this group's HND views. Slicing would keep the GPU waiting."""
        part, places = self.of_problem(problem), {}
        for name in OPERANDS:
            if operand := getattr(part, name):
                axes = zip(self.part_of(name), operand.strides, strict=False)
                places[name] = operand, sum((own.start or 0) * stride for own, stride in axes)

        def view(whole: Tensors) -> Tensors:
            views = {n: x.view(getattr(whole, n), offset) for n, (x, offset) in places.items()}
            lse = None if whole.lse is None else whole.lse[self.part_of("lse")]
            return whole._replace(lse=lse, **views)

        return view


def groups(problem: Problem, workspace_bytes: Callable[[Problem], int]) -> list[Group]:
    """The fewest groups of about equal size that fit: whole batch entries, else heads of one."""
    ratio = problem.heads // problem.kv_heads

    def group(entries: slice, first: int, count: int) -> Group:
        return Group(
            entries, slice(first, first + count), slice(ratio * first, ratio * (first + count))
        )

    def largest(total: int, first_group: Callable[[int], Group]) -> int:
        sizes = dict.fromkeys(-(-total // parts) for parts in range(1, total + 1))
        fits = (
            n for n in sizes if workspace_bytes(first_group(n).of_problem(problem)) <= MAX_WORKSPACE
        )
        return next(fits, 0)

    entries = [slice(None)]  # packed sequences stay together
    if not problem.packed:
        step = largest(problem.batch, lambda n: group(slice(n), 0, problem.kv_heads)) or 1
        entries = [slice(first, first + step) for first in range(0, problem.batch, step)]
    count = largest(problem.kv_heads, lambda n: group(entries[0], 0, n)) or 1
    firsts = range(0, problem.kv_heads, count)
    return [group(part, first, count) for part, first in product(entries, firsts)]


def bounded(
    problem: Problem,
    workspace_bytes: Callable[[Problem], int],
    prepare: Callable[[Problem], Launch],
) -> Launch:
    """`prepare(problem)`, or a launch of its groups in turn, each of which frees its workspace."""
    if workspace_bytes(problem) <= MAX_WORKSPACE:
        return prepare(problem)
    prepare = cache(prepare)
    parts = groups(problem, workspace_bytes)
    steps = [(group.viewer(problem), prepare(group.of_problem(problem))) for group in parts]

    def launch(tensors: Tensors) -> None:
        for view, launch_group in steps:
            launch_group(view(tensors))

    return launch
