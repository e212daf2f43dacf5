"""Launches a call's groups of heads in one workspace, so that they share a classified mask."""

from collections.abc import Callable
from functools import cache
from itertools import pairwise

import torch

from ...core.problem import Problem, Tensors, views
from ..head_groups import Group, groups
from .launcher import Workspace


def in_groups(
    problems: tuple[Problem, ...],
    workspace_of: Callable[[Problem], Workspace],
    plan: Callable[..., Callable[..., None]],
) -> Callable[..., None]:
    """A launch that takes the Tensors of each problem: the call's, and then its gradients'.

    `plan(part, classified=...)` makes the launch of a part of the first.
    """
    problem = problems[0]
    # No grouping can make do with less than one KV head's mask, so that does not count.
    least = workspace_of(Group.first(problem).of_problem(problem)).mask_bytes

    def bounded_bytes(part: Problem) -> int:
        workspace = workspace_of(part)
        return workspace.size + workspace.beside - least

    found = groups(problem, bounded_bytes)
    if len(found) == 1:
        return plan(problem, classified=False)
    plan, parts = cache(plan), [group.of_problem(problem) for group in found]
    repeats = [a.mask_part(problem) == b.mask_part(problem) for a, b in pairwise(found)]
    plans = [plan(x, classified=y) for x, y in zip(parts, [False, *repeats], strict=True)]
    size = max(workspace_of(part).size for part in set(parts))

    def launch(*tensors: Tensors) -> None:
        hnd = list(map(views, problems, tensors))
        memory = torch.empty(size, dtype=torch.uint8, device=problem.device)
        for group, launch_group in zip(found, plans, strict=True):
            launch_group(*map(group.of_tensors, hnd), memory)

    return launch
