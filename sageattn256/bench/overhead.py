"""What a call costs besides its kernels' time: host time, start-up, memory, and their growth."""

from collections.abc import Iterator

import torch

from .. import backends, scaled_dot_product_attention
from ..utils.table import render
from .contenders import TORCH, like_torch, ours, torch_default
from .memory import extra_bytes
from .settings import Row, Settings
from .shapes import AURAFLOW, MODELS, Shape
from .startup import TINY, first_calls
from .timing import host_us, interleaved

GROWTH = 10
REFERENCE_SHAPE = Shape(1, 2, 1024, 256)


def measure(settings: Settings) -> Iterator[Row]:
    device = settings.device
    backend, _ = backends.select(device, settings.backend)
    yield from _host_times(settings)

    growing = [(backend, shape) for shape in settings.shapes or [AURAFLOW]]
    if not settings.shapes:
        growing.append(("reference", REFERENCE_SHAPE))
    for name, shape in growing:
        usual, longer = (_size(name, size, device) for size in (shape, shape.longer(GROWTH)))
        yield usual
        yield longer | {
            "time_growth": longer["ms"] / usual["ms"],
            "memory_growth": longer["extra_bytes"] / max(usual["extra_bytes"], 1),
        }
    if not settings.shapes:
        yield from (_size(backend, shape, device) for shape in MODELS if shape != AURAFLOW)

    cold, cached = first_calls(device, backend)
    yield {"kind": "startup", "backend": backend, "cold_s": cold, "cached_s": cached}


def report(rows: list[Row]) -> str:
    def size(row: Row) -> list[str]:
        memory = f"{row['extra_bytes'] / 2**20:.1f}", f"{row['extra_share']:.2f}"
        growth = (f"{row[key]:.1f}x" if key in row else "" for key in growths)
        return [row["case"], row["backend"], f"{row['ms']:.3f}", *memory, *growth]

    growths = ("time_growth", "memory_growth")
    tables = {
        "host": (
            [f"Host time at {TINY}", "us", "times torch's"],
            lambda row: [row["call"], f"{row['us']:.1f}", f"{row['times_torch']:.2f}"],
        ),
        "size": (
            ["Shape", "backend", "ms", "extra MiB", "of Q, K and V", "time grew", "memory grew"],
            size,
        ),
        "startup": (
            ["First call of a process", "empty cache, s", "filled cache, s"],
            lambda row: [row["backend"], f"{row['cold_s']:.2f}", f"{row['cached_s']:.3f}"],
        ),
    }
    return "\n\n".join(
        render(headers, map(line, chosen))
        for kind, (headers, line) in tables.items()
        if (chosen := [row for row in rows if row["kind"] == kind])
    )


def _host_times(settings: Settings) -> Iterator[Row]:
    case = TINY.inputs(settings.device)
    calls = {
        TORCH: torch_default(case),
        "sageattn": ours(backend=settings.backend)(case),
        "router": like_torch(scaled_dot_product_attention, case),
    }
    times = host_us(calls, settings.device)
    for name, us in times.items():
        yield {"kind": "host", "call": name, "us": us, "times_torch": us / times[TORCH]}


def _size(backend: str, shape: Shape, device: torch.device) -> Row:
    case = shape.inputs(device)
    attend = ours(backend=backend)(case)
    ms = interleaved({backend: attend}, device, rounds=3)[backend]
    extra = extra_bytes(attend, device)
    return {
        "kind": "size",
        "case": case.layer,
        "backend": backend,
        "ms": ms,
        "extra_bytes": extra,
        "extra_share": extra / (case.q.nbytes + case.k.nbytes + case.v.nbytes),
    }
