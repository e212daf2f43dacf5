"""A denoising step of each full-size diffusers model, with and without the patch.

Weights are random, so nothing is downloaded. They cost the same time as trained ones, but the
difference between the outputs says little about a trained model's pictures.
"""

import fnmatch
import gc
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core.accuracy import relative_error
from ..integrations.diffusers import patch_diffusers
from ..utils.table import render
from ..utils.timing import synchronize
from .families import FAMILIES, Family, Inputs
from .routing import DEFAULT, EFFICIENT, held_to
from .settings import Row, Settings
from .timing import error_text


class Case(NamedTuple):
    name: str
    family: Family
    side: int
    text: int
    pairs: int  # few for steps of seconds, many for those that jitter with the host
    kernels: str = DEFAULT  # torch's, on both sides
    compiled: bool = False  # each repeated block, on both sides
    density: float | None = None
    train: bool = False  # forward, backward and update of a LoRA, with gradient checkpointing


_PLAIN = (
    Case("AuraFlow 1024 px", FAMILIES["AuraFlow"], 64, 256, 6),
    Case("AuraFlow 1536 px", FAMILIES["AuraFlow"], 96, 256, 4),
    Case("Ideogram 4 2048 px", FAMILIES["Ideogram 4"], 128, 2048, 2),
    Case("Flux 1024 px", FAMILIES["Flux"], 64, 512, 6),
    Case("Qwen-Image 1024 px", FAMILIES["Qwen-Image"], 64, 128, 6),
    Case("SDXL 1024 px", FAMILIES["SDXL"], 128, 77, 50),
    Case("SD 1.5 512 px", FAMILIES["SD 1.5"], 64, 77, 70),
    Case("Wan 14B 480p", FAMILIES["Wan 14B"], 30, 512, 1),
)
_AURAFLOW, _, _IDEOGRAM, _FLUX, _, _SDXL, _, _WAN = _PLAIN
_LARGE_SDXL = _SDXL._replace(name="SDXL 1536 px", side=192, pairs=6)  # not bound by the host
CASES = (
    *_PLAIN,
    *(
        step._replace(name=f"{step.name}, memory-efficient kernel", kernels=EFFICIENT)
        for step in (_SDXL._replace(pairs=20), _LARGE_SDXL, _FLUX, _AURAFLOW)
    ),
    *(step._replace(name=f"{step.name}, compiled", compiled=True) for step in (_FLUX, _AURAFLOW)),
    _WAN._replace(name=f"{_WAN.name}, density 0.2", density=0.2),
    *(
        step._replace(name=f"{step.name}, LoRA training", train=True, pairs=step.pairs // 2)
        for step in (_AURAFLOW, _IDEOGRAM)
    ),
)
LORA_RANK = 16


def matching(patterns: Sequence[str]) -> list[Case]:
    """The steps whose name fits one of these shell patterns, in any case. None means all."""
    names = [step.name.lower() for step in CASES]
    found = {pattern: fnmatch.filter(names, pattern.lower()) for pattern in patterns or ["*"]}
    for pattern, own in found.items():
        if not own:
            rows = "; ".join(step.name for step in CASES)
            raise ValueError(f"no row matches {pattern!r}. The rows are: {rows}")
    return [step for step in CASES if any(step.name.lower() in own for own in found.values())]


def measure(settings: Settings, steps: Iterable[Case] | None = None) -> Iterator[Row]:
    """One row a step. A model that fails, as one too large for the GPU does, gets an `error`."""
    for step in matching(settings.models) if steps is None else steps:
        try:
            row = _measure(step, settings.device)
        except Exception as error:
            row = {"error": error_text(error)}
        gc.collect()
        torch.cuda.empty_cache()
        yield {"model": step.name, **row}


def report(rows: list[Row]) -> str:
    times = ("torch ms", "patched ms", "speed-up", "range")
    headers = ("model", *times, "quantized", "exact", "difference")
    table = [
        (
            row["model"],
            f"{row['torch_ms']:.1f}",
            f"{row['patched_ms']:.1f}",
            f"{row['speedup']:.3f}x",
            "{:.3f}-{:.3f}".format(*row["speedup_range"]),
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


def compare(exact: Callable[[], float], patched: Callable[[], float], pairs: int) -> Row:
    """Run two functions that return their milliseconds in pairs, each going first in every other.

    A host's speed drifts by more than the patch costs, but hardly within a pair. So the speed-up is
    the median of the pairs' ratios. Its range is a confidence interval of about 95% for that
    median, and with few pairs the least and the greatest ratio.
    """
    times = [
        (exact(), patched()) if turn % 2 else (patched(), exact())[::-1] for turn in range(pairs)
    ]
    ratios = sorted(before / after for before, after in times)
    outside = max(int(pairs / 2 - math.sqrt(pairs)), 0)
    return {
        "torch_ms": statistics.median(before for before, _ in times),
        "patched_ms": statistics.median(after for _, after in times),
        "speedup": statistics.median(ratios),
        "speedup_range": [ratios[outside], ratios[-1 - outside]],
    }


def _compile_blocks(model: nn.Module) -> None:
    """As `compile_repeated_blocks` does, which not every model has."""
    torch.compiler.reset()
    for blocks in model.children():
        for block in blocks if isinstance(blocks, nn.ModuleList) else ():
            block.compile(fullgraph=True, dynamic=False)


def _inference(model: nn.Module, inputs: Inputs) -> Callable[[], Tensor]:
    return torch.no_grad()(lambda: model(**inputs, return_dict=False)[0])


def _lora_training(model: Any, inputs: Inputs) -> Callable[[], Tensor]:
    """A step that returns the gradients. Its learning rate is 0, so that both sides stay alike."""
    from peft import LoraConfig, inject_adapter_in_model

    targets = ["to_q", "to_k", "to_v", "to_out.0"]
    lora = LoraConfig(r=LORA_RANK, target_modules=targets, init_lora_weights="gaussian")
    inject_adapter_in_model(lora, model.requires_grad_(False))
    model.train().enable_gradient_checkpointing()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=0)

    @torch.enable_grad()
    def step() -> Tensor:
        optimizer.zero_grad()
        model(**inputs, return_dict=False)[0].float().square().mean().backward()
        optimizer.step()
        return torch.cat([weight.grad.flatten() for weight in weights if weight.grad is not None])

    return step


def _measure(step: Case, device: torch.device) -> Row:
    torch.manual_seed(0)
    # One model for both sides: Python runs a copy of a tree of modules at another speed.
    model = build(step.family, device)
    inputs: Inputs = step.family.inputs(model, step.side, step.text)
    outputs: dict[str, Tensor] = {}
    if step.compiled:
        _compile_blocks(model)
    run = (_lora_training if step.train else _inference)(model, inputs)

    def timed(side: str) -> float:
        synchronize(device)
        start = time.perf_counter()
        outputs[side] = run()
        synchronize(device)
        return 1e3 * (time.perf_counter() - start)

    def exact() -> float:
        with patch.lifted():
            return timed("torch")

    patch = patch_diffusers(model, density=step.density, train=step.train)
    with held_to(step.kernels), patch:
        exact()  # each side's first step loads its kernels, and the router times its calls
        timed("patched")
        counts = {"quantized": patch.stats.quantized, "exact": patch.stats.exact}
        times = compare(exact, lambda: timed("patched"), step.pairs)
    difference = relative_error(outputs["patched"], outputs["torch"])
    if not math.isfinite(difference):
        finite = {side: bool(out.isfinite().all()) for side, out in outputs.items()}
        raise ArithmeticError(f"the outputs cannot be compared; finite: {finite}, ms: {times}")
    return {**times, **counts, "difference": difference}
