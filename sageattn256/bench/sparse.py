"""Sparse attention: the error and speed of densities and budgets, and what a block mask saves."""

import importlib
import importlib.util
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch

from ..capture import Capture
from ..errors import UnsupportedError
from ..ops import forward
from ..ops.arguments import Arguments
from ..utils.table import render
from .compare import compare
from .contenders import KITCHEN, OURS, TORCH, BoundAttention, Contender, ours, torch_default
from .reports import brief, by_contender, number
from .settings import Row, Settings
from .shapes import Shape

SHAPES = [
    Shape(1, 40, 32760, 128, name="Wan 480p"),
    Shape(1, 40, 75600, 128, name="Wan 720p"),
    Shape(1, 18, 16384, 256, name="Ideogram 4"),
]
DENSITIES = (0.1, 0.2, 0.3, 0.5)
BUDGETS = (0.03, 0.05)
BUDGETED = f"{OURS} max_error"
# comfy-kitchen's two methods, by what each adds to the arguments of `sol_attn`.
KITCHEN_METHODS: dict[str, dict[str, int]] = {"Sol-Attn": {}, "Spark": {"key_order_from": 0}}

BLOCKS = Shape(1, 12, 32768, 128)
BLOCK_SIDES, BLOCK_SHARE = (128, 64), 0.25
BY_BLOCKS, EXPANDED = f"{OURS} block_mask", f"{OURS} attn_mask"

_RUNS = (5, 10.0)  # rounds, and milliseconds a run
_SAMPLE = (32, 512)  # the heads and rows that are judged: many, since a few hold much of the error
_CAVEAT = (
    "Random keys have no order to find, so a budget computes them all, and a density's error means"
    " something only with --replay."
)


def measure(settings: Settings) -> Iterator[Row]:
    dense = ours(backend=settings.backend)
    contenders: dict[str, Contender] = {TORCH: torch_default, OURS: dense}
    for density in DENSITIES:
        contenders[f"{OURS} at {density}"] = ours(backend=settings.backend, density=density)
    for budget in BUDGETS:
        contenders[f"{BUDGETED} at {budget}"] = ours(backend=settings.backend, max_error=budget)
    if importlib.util.find_spec("comfy_kitchen"):
        for (method, options), density in product(KITCHEN_METHODS.items(), DENSITIES):
            contenders[f"{KITCHEN} {method} at {density}"] = partial(_sol_attn, density, options)
    for case in settings.cases(SHAPES):
        # Beside each budget, the fixed density that does as much work, unless that is all of it.
        found = (round(_mean_density(case, x, settings.backend), 2) for x in BUDGETS)
        alike = {
            f"{OURS} at {x}": ours(backend=settings.backend, density=x) for x in found if 0 < x < 1
        }
        yield compare(case, contenders | alike, runs=_RUNS, sample=_SAMPLE)
    if not settings.replay:
        for case in settings.cases([BLOCKS]):
            yield from (_with_random_blocks(case, side, settings.backend) for side in BLOCK_SIDES)


def _mean_density(case: Capture, budget: float, backend: str | None) -> float:
    """What a budget comes to, or 1 where the case cannot have one; its own cell then says why."""
    options: dict[str, Any] = {
        "causal": case.is_causal,
        "sm_scale": case.sm_scale,
        "backend": backend,
    }
    found = torch.ones(*case.q.shape[:2], 2, device=case.q.device)
    with suppress(UnsupportedError):
        forward.run(
            Arguments(case.q, case.k, case.v, case.attn_mask, max_error=budget, **options),
            found=found,
        )
    return float(found[..., 0].mean())


def _sol_attn(density: float, options: dict[str, int], case: Capture) -> BoundAttention:
    if case.is_causal or case.attn_mask is not None:
        raise NotImplementedError("takes no mask")
    function = importlib.import_module("comfy_kitchen").sol_attn
    tensors = (x.transpose(1, 2) for x in (case.q, case.k, case.v))
    call = partial(function, *tensors, scale=case.sm_scale, topk_ratio=density, **options)
    return lambda: call().transpose(1, 2)


def _with_random_blocks(case: Capture, side: int, backend: str | None) -> Row:
    queries, keys = case.q.shape[2], case.k.shape[2]
    size = math.ceil(queries / side), math.ceil(keys / side)
    draws = torch.rand(size, generator=torch.Generator().manual_seed(0))
    blocks = (draws < BLOCK_SHARE).to(case.q.device)
    expanded = blocks.repeat_interleave(side, 0).repeat_interleave(side, 1)[:queries, :keys]

    dense = ours(backend=backend)
    sparse = ours(backend=backend, block_mask=blocks, block_size=side)
    name = f"{case.layer}, {BLOCK_SHARE:.0%} of the {side} x {side} blocks"
    masked = replace(case, attn_mask=expanded[None, None], layer=name)
    # Both calls are judged by the expanded mask, which the one with `block_mask` never sees.
    contenders: dict[str, Contender] = {BY_BLOCKS: lambda _: sparse(case), EXPANDED: dense}
    return compare(masked, contenders, elsewhere={OURS: (dense, case)}, runs=_RUNS)


def by_density(rows: list[Row]) -> list[Row]:
    return [row for row in rows if BY_BLOCKS not in row["results"]]


def report(rows: list[Row]) -> str:
    def line(row: Row) -> list[str]:
        results = row["results"]
        masked, dense = (results[name].get("ms") for name in (BY_BLOCKS, OURS))
        cells = (brief(results[name], ratio=False) for name in (BY_BLOCKS, EXPANDED, OURS))
        return [row["case"], *cells, number(masked and dense and masked / dense, ".2f")]

    tables = [by_contender(by_density(rows)), _CAVEAT]
    if lines := [line(row) for row in rows if BY_BLOCKS in row["results"]]:
        tables.append(render(["Shape", BY_BLOCKS, EXPANDED, OURS, "of the dense time"], lines))
    return "\n\n".join(tables)
