"""Inputs that leave the kernels' fastest path: uneven values, mixed tiles, awkward token counts."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ..capture import Capture
from ..core.recipe import HEAD_DIMS
from ..utils.table import render
from .compare import SHORT_RUNS, compare
from .contenders import OURS, TORCH, ours, torch_default
from .reports import brief, number
from .settings import Row, Settings
from .shapes import AURAFLOW, Shape
from .timing import surviving

SHAPES = [Shape(2, 16, 4096, head_dim) for head_dim in HEAD_DIMS]
# AuraFlow has a token for each 16 x 16 pixels, 256 for the prompt and 8 registers.
ASPECT_RATIOS = [
    replace(AURAFLOW, tokens=width * height // 256 + 264, name=f"AuraFlow {width} x {height}")
    for width, height in (
        (1536, 640),
        (1408, 704),
        (1728, 576),
        (1216, 832),
        (1600, 640),
        (1152, 896),
        (1248, 832),
        (1088, 960),
        (1024, 1024),
    )
]


def log_normal_values(case: Capture) -> Capture:
    """Each token of V times the exponential of a standard normal number."""
    generator = torch.Generator(case.v.device).manual_seed(1)
    sizes = torch.randn((*case.v.shape[:3], 1), generator=generator, device=case.v.device).exp()
    return replace(case, v=case.v.clone().mul_(sizes), layer=f"{case.layer}, log-normal V")


def random_mask(case: Capture) -> Capture:
    """Each query sees a random half of the keys, so every tile is partly masked."""
    generator = torch.Generator(case.q.device).manual_seed(1)
    size = (1, 1, case.q.shape[2], case.k.shape[2])
    mask = torch.rand(size, generator=generator, device=case.q.device) < 0.5
    return replace(case, attn_mask=mask, layer=f"{case.layer}, random mask")


def measure(settings: Settings) -> Iterator[Row]:
    quantized = ours(backend=settings.backend)
    contenders = {TORCH: torch_default, OURS: quantized}
    for change, shapes in ((log_normal_values, SHAPES), (random_mask, SHAPES[:2])):
        for plain in settings.cases(shapes):
            case = change(plain)
            calls = {"changed": quantized(case), "plain": quantized(plain)}
            ms, failures = surviving(calls, settings.device, *SHORT_RUNS)
            slowdown = None if failures else ms["changed"] / ms["plain"]
            yield compare(case, contenders) | {"slowdown": slowdown}
    for case in settings.cases(ASPECT_RATIOS):
        yield compare(case, contenders) | {"slowdown": None}


def report(rows: list[Row]) -> str:
    lines = (
        [row["case"], *map(brief, row["results"].values()), number(row["slowdown"], ".2f", "x")]
        for row in rows
    )
    return render(["Shape", TORCH, OURS, "our time / Gaussian, unmasked"], lines)
