"""The whole backward pass, pre-pass included, beside torch's."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from .. import backends
from ..capture import Capture
from ..core.accuracy import exact_attention, relative_error
from ..utils.table import render
from .contenders import OURS, TORCH, Contender, ours, torch_default, torch_flash
from .masks import IDEOGRAM, two_segments
from .reports import failure, number
from .settings import Row, Settings
from .shapes import AURAFLOW, WIDE, Shape
from .speed import FLASH
from .timing import error_text, surviving

SHAPES = [
    AURAFLOW,
    Shape(1, 18, 16384, 256, name="Ideogram 4"),
    Shape(1, 24, 4608, 128, name="Flux"),
    Shape(1, 12, 32760, 128, name="Wan 1.3B"),
    Shape(2, 10, 4096, 64, name="SDXL"),
]
_ROUNDS = 5
_BAND = 2048  # queries that float64 differentiates at once

Backward = Callable[[], tuple[Tensor, ...]]


def measure(settings: Settings) -> Iterator[Row]:
    contenders = {TORCH: torch_default, OURS: ours(backend=settings.backend)}
    for case in settings.cases(SHAPES):
        yield compare_backward(case, contenders)
    if settings.shapes or settings.replay:
        return
    yield compare_backward(two_segments(IDEOGRAM.inputs(settings.device)), contenders)
    if settings.backend is None and "hopper" in backends.available(settings.device):
        # What other cards run, against what torch runs on them.
        others = {name: ours(backend=name) for name in ("mma", "mma:sm_89")}
        for head_dim in (256, 128, 64):
            case = replace(WIDE, head_dim=head_dim).inputs(settings.device)
            yield compare_backward(case, {FLASH: torch_flash, **others})


def compare_backward(
    case: Capture,
    contenders: Mapping[str, Contender],
    elsewhere: Mapping[str, tuple[Contender, Capture]] | None = None,
) -> Row:
    """`compare` for the backward pass."""
    entries = {name: (contender, case) for name, contender in contenders.items()}
    entries |= elsewhere or {}
    generator = torch.Generator(case.q.device).manual_seed(1)
    d_out = torch.empty_like(case.q).normal_(generator=generator)
    of_case = first_head_gradients(case, d_out)
    calls, errors, failures = {}, {}, {}
    for name, (contender, inputs) in entries.items():
        expected = of_case if inputs is case else first_head_gradients(inputs, d_out)
        try:
            call = _backward(contender, inputs, d_out)
            found = (x[:1, : y.shape[1]] for x, y in zip(call(), expected, strict=True))
            errors[name], calls[name] = list(map(relative_error, found, expected)), call
        except Exception as error:  # it is shown in this contender's cell
            failures[name] = error_text(error)
    times, late_failures = surviving(calls, case.q.device, _ROUNDS)
    failures |= late_failures
    baseline = times.get(next(iter(contenders)))

    def result(name: str) -> Row:
        if name in failures:
            return {"failure": failures[name]}
        finite = all(map(math.isfinite, errors[name]))
        return {
            "ms": times[name],
            "ratio": baseline and baseline / times[name],
            "error": max(errors[name]) if finite else None,
            "errors": errors[name] if finite else None,
        }

    results = {name: result(name) for name in entries}
    return {"case": case.layer, "shape": list(case.q.shape), "results": results}


def _backward(contender: Contender, case: Capture, d_out: Tensor) -> Backward:
    q, k, v = (x.detach().requires_grad_() for x in (case.q, case.k, case.v))
    with torch.enable_grad():
        out = contender(replace(case, q=q, k=k, v=v))()
    return partial(torch.autograd.grad, out, (q, k, v), d_out, retain_graph=True)


@torch.enable_grad()
def first_head_gradients(case: Capture, d_out: Tensor) -> list[Tensor]:
    """The float64 gradients of the first batch entry's first KV head and of its query heads."""
    batch, heads, queries, _ = case.q.shape
    sharing = heads // case.k.shape[1]
    inputs = case.q[:1, :sharing], case.k[:1, :1], case.v[:1, :1]
    q, k, v = (x.detach().double().requires_grad_() for x in inputs)
    positions, mask = torch.arange(queries, device=q.device), case.attn_mask
    if mask is not None:
        mask = mask.expand(batch, heads, queries, k.shape[2])[:1, :sharing]
    for first in range(0, queries, _BAND):
        rows = slice(first, first + _BAND)
        out = exact_attention(
            q[:, :, rows],
            k,
            v,
            is_causal=case.is_causal,
            sm_scale=case.sm_scale,
            attn_mask=None if mask is None else mask[:, :, rows],
            positions=positions[rows],
        )
        out.backward(d_out[:1, :sharing, rows].double())
    return [x.grad for x in (q, k, v) if x.grad is not None]


def report(rows: list[Row]) -> str:
    def cells(result: Row) -> list[str]:
        if "failure" in result:
            return [failure(result), "", ""]
        errors = " / ".join(f"{error:.2%}" for error in result["errors"] or ()) or "not finite"
        return [number(result["ms"], ".3f"), number(result["ratio"], ".2f", "x"), errors]

    lines = (
        ["" if i else row["case"], name, *cells(result)]
        for row in rows
        for i, (name, result) in enumerate(row["results"].items())
    )
    return render(["Shape", "Backward pass", "ms", "ratio", "error of dQ / dK / dV"], lines)
