"""A denoising step of each full-size diffusers model, with and without the patch.

Weights are random, so nothing is downloaded. They cost the same time as trained ones, but the
difference between the outputs says little about a trained model's pictures.
"""

import copy
import gc
import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..accuracy import relative_error
from ..integrations.diffusers import patch_diffusers
from .families import FAMILIES, Family, Inputs
from .table import render
from .timing import interleaved


class Step(NamedTuple):
    name: str
    family: Family
    side: int
    text: int
    rounds: int  # few for steps of seconds, many for those that jitter with the host


STEPS = (
    Step("AuraFlow 1024 px", FAMILIES["AuraFlow"], 64, 256, 5),
    Step("AuraFlow 1536 px", FAMILIES["AuraFlow"], 96, 256, 3),
    Step("Ideogram 4 2048 px", FAMILIES["Ideogram 4"], 128, 2048, 2),
    Step("Flux 1024 px", FAMILIES["Flux"], 64, 512, 5),
    Step("Qwen-Image 1024 px", FAMILIES["Qwen-Image"], 64, 128, 5),
    Step("SDXL 1024 px", FAMILIES["SDXL"], 128, 77, 21),
    Step("SD 1.5 512 px", FAMILIES["SD 1.5"], 64, 77, 31),
    Step("Wan 14B 480p", FAMILIES["Wan 14B"], 30, 512, 2),
)


def measure(device: torch.device, steps: Iterable[Step] | None = None) -> list[dict[str, Any]]:
    """One row a model. A model that fails, as one too large for the GPU does, gets an `error`."""
    device = torch.device(device)
    if steps is None and device.type != "cuda":
        raise ValueError(f"the full-size models need a GPU, got device {device}")
    rows = []
    for step in STEPS if steps is None else steps:
        try:
            rows.append({"model": step.name, **_measure(step, device)})
        except Exception as error:
            rows.append({"model": step.name, "error": f"{type(error).__name__}: {error}"})
        gc.collect()
        torch.cuda.empty_cache()
    return rows


def report(rows: list[dict[str, Any]]) -> str:
    headers = ("model", "torch ms", "patched ms", "speed-up", "quantized", "exact", "difference")
    table = [
        (
            row["model"],
            f"{row['torch_ms']:.1f}",
            f"{row['patched_ms']:.1f}",
            f"{row['torch_ms'] / row['patched_ms']:.3f}x",
            row["quantized"],
            sum(row["exact"].values()),
            f"{row['difference']:.2%}",
        )
        for row in rows
        if "error" not in row
    ]
    failures = [f"{row['model']} failed: {row['error']}" for row in rows if "error" in row]
    return "\n".join([render(headers, table), *failures])


def build(family: Family, device: torch.device) -> nn.Module:
    """The model with random bfloat16 weights, which never exist in float32 or on another device."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with device:
            return family.create()
    finally:
        torch.set_default_dtype(default)


@torch.no_grad()
def _measure(step: Step, device: torch.device) -> dict[str, Any]:
    torch.manual_seed(0)
    model = build(step.family, device)
    inputs: Inputs = step.family.inputs(model, step.side, step.text)
    # Two trees of modules over the same weights, so that patching is not what gets timed. Both are
    # copies, since Python runs a copied tree a little slower than the original.
    weights = {id(x): x for x in itertools.chain(model.parameters(), model.buffers())}
    plain, patched = (copy.deepcopy(model, dict(weights)) for _ in range(2))
    outputs: dict[str, list[Tensor]] = {"torch": [], "patched": []}
    calls = {
        "torch": lambda: outputs["torch"].append(plain(**inputs, return_dict=False)[0]),
        "patched": lambda: outputs["patched"].append(patched(**inputs, return_dict=False)[0]),
    }
    with patch_diffusers(patched) as patch:
        times = interleaved(calls, device, step.rounds)
    difference = relative_error(outputs["patched"][-1], outputs["torch"][-1])
    if not math.isfinite(difference):
        finite = {name: bool(runs[-1].isfinite().all()) for name, runs in outputs.items()}
        raise ArithmeticError(f"the outputs cannot be compared; finite: {finite}, ms: {times}")
    runs = len(outputs["patched"])
    return {
        "torch_ms": times["torch"],
        "patched_ms": times["patched"],
        "quantized": patch.stats.quantized // runs,
        "exact": {reason: count // runs for reason, count in patch.stats.exact.items()},
        "difference": difference,
    }
