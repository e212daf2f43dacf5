"""Bounds a call's workspace, by working through its KV heads in groups."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import product
from typing import NamedTuple

from ..core.problem import OPERANDS, Launch, Problem, Tensors, views

MAX_WORKSPACE = 256 * 2**20  # bytes; one KV head may need more


class Group(NamedTuple):
    entries: slice  # of the batch
    kv_heads: slice
    heads: slice

    @classmethod
    def first(cls, problem: Problem) -> "Group":
        """The smallest group: one KV head, of one batch entry or of all packed sequences."""
        entries = slice(None if problem.packed else 1)
        return cls(entries, slice(0, 1), slice(0, problem.heads // problem.kv_heads))

    def part_of(self, operand: str) -> tuple[slice, slice]:
        return self.entries, self.kv_heads if operand in ("k", "v") else self.heads

    def mask_part(self, problem: Problem) -> tuple[int, ...]:
        """Equal for two groups that have the same part of the masks."""
        masks = [x for x in (problem.mask, problem.block_mask) if x]
        starts = self.entries.start or 0, self.heads.start
        varies = (any(x.strides[axis] for x in masks) for axis in (0, 1))
        return tuple(start for start, counts in zip(starts, varies, strict=True) if counts)

    def of_problem(self, problem: Problem) -> Problem:
        parts = {}
        for name in OPERANDS:
            if operand := getattr(problem, name):
                axes = zip(operand.shape, self.part_of(name), strict=False)
                sizes = [len(range(size)[part]) for size, part in axes]
                parts[name] = replace(operand, shape=(*sizes, *operand.shape[2:]))
        return replace(problem, batch=len(range(problem.batch)[self.entries]), **parts)

    def of_tensors(self, hnd: Tensors) -> Tensors:
        named = ((name, getattr(hnd, name)) for name in (*OPERANDS, "lse", "found"))
        return hnd._replace(**{name: x[self.part_of(name)] for name, x in named if x is not None})


def groups(problem: Problem, workspace_bytes: Callable[[Problem], int]) -> list[Group]:
    """The fewest even groups that fit the workspace: whole batch entries, else KV heads.

    Groups that have the same part of the masks follow one another.
    """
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
    found = (group(part, first, count) for part, first in product(entries, firsts))
    return sorted(found, key=lambda each: each.mask_part(problem))


def bounded(
    problem: Problem,
    workspace_bytes: Callable[[Problem], int],
    prepare: Callable[[Problem], Launch],
) -> Launch:
    """`prepare(problem)`, or a launch of its groups in turn, each of which frees its workspace."""
    if workspace_bytes(problem) <= MAX_WORKSPACE:
        return prepare(problem)
    prepare = cache(prepare)
    launches = [(g, prepare(g.of_problem(problem))) for g in groups(problem, workspace_bytes)]

    def launch(tensors: Tensors) -> None:
        hnd = views(problem, tensors)
        for group, launch_group in launches:
            launch_group(group.of_tensors(hnd))

    return launch
