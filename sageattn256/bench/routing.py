"""Whether `scaled_dot_product_attention` picks the faster way, and what picking costs."""

import contextlib
import pickle
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from .. import router, scaled_dot_product_attention
from ..capture import Capture
from ..router import store
from ..router.stats import Stats
from ..utils.table import render
from ..utils.timing import synchronize
from .compare import compare
from .contenders import TORCH, Contender, like_torch, ours, torch_default
from .reports import failure, number
from .settings import Row, Settings
from .shapes import GRID, SMALL, Shape

ROUTER, OURS = "router", "sageattn"
DEFAULT, EFFICIENT = "its default kernels", "its memory-efficient kernel alone, as on Windows"
RUNS = (25, 2.0)  # many short ones, since the host's speed drifts and the quickest calls wait on it

# Sizes that a table gets wrong, and heads that our kernels pad.
AWKWARD = [
    Shape(2, 10, 4000, 64),
    Shape(4, 24, 2900, 128),
    Shape(2, 8, 4096, 160),
    *(Shape(1, 16, tokens, head_dim) for head_dim in (72, 96, 160) for tokens in (2048, 8192)),
]
MASKED = Shape(2, 16, 4096, 64, name="random bool mask")


def measure(settings: Settings, runs: tuple[int, float] = RUNS) -> Iterator[Row]:
    """Stores its timings under a name of its own, so it starts with none and spares the user's."""
    prefix = f"bench-{uuid.uuid4().hex}-"
    with mock.patch.object(store, "PREFIX", prefix):
        router.forget()
        row: Row = {}
        try:
            for kernels, case in _cases(settings):
                yield (row := _measure(case, runs) | {"kernels": kernels})
            if settings.device.type == "cuda":
                row["timings_in_second_process"] = _in_second_process(settings, prefix)
        finally:
            router.forget(on_disk=True)


def held_to(kernels: str) -> contextlib.AbstractContextManager[Any]:
    if kernels == DEFAULT:
        return contextlib.nullcontext()
    return sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def _cases(settings: Settings) -> Iterator[tuple[str, Capture]]:
    """Each case is yielded while torch is held to the kernels that are named beside it."""
    for kernels in (DEFAULT, EFFICIENT) if settings.device.type == "cuda" else (DEFAULT,):
        with held_to(kernels):
            for case in settings.cases([*GRID, *AWKWARD, MASKED, *SMALL]):
                if case.layer == str(MASKED):
                    generator = torch.Generator(settings.device).manual_seed(0)
                    size = MASKED.batch, 1, MASKED.tokens, MASKED.tokens
                    mask = torch.rand(size, generator=generator, device=settings.device) < 0.5
                    case = replace(case, attn_mask=mask)
                yield kernels, case


def _measure(case: Capture, runs: tuple[int, float]) -> Row:
    contenders: dict[str, Contender] = {
        TORCH: torch_default,
        ROUTER: partial(like_torch, scaled_dot_product_attention),
        OURS: ours(),
    }
    seconds = {}
    for name in (TORCH, OURS, ROUTER):  # the first two compile, and the last then only times
        start = time.perf_counter()
        with contextlib.suppress(Exception):  # `compare` reports it
            contenders[name](case)()
        synchronize(case.q.device)
        seconds[name] = time.perf_counter() - start
    row = compare(case, contenders, runs=runs)
    stats = Stats()
    like_torch(partial(router.attend, router.Caller(stats=stats), router.TORCH), case)()
    [(_, _, outcome)] = stats.rows()
    return row | {
        "route": "quantized" if stats.quantized else f"torch: {outcome.detail}",
        "measured": outcome.speedup or None,
        "first_call_ms": 1e3 * seconds[ROUTER],
    }


def _in_second_process(settings: Settings, prefix: str) -> int:
    command = [sys.executable, "-m", __name__, prefix]
    child = subprocess.run(command, input=pickle.dumps(settings), capture_output=True)
    if child.returncode:
        raise RuntimeError(f"the second process failed:\n{child.stderr.decode(errors='replace')}")
    return int(child.stdout.split()[-1])


def _count_timings(settings: Settings) -> int:
    """The number of cases for which the router calls torch's attention to time it."""
    timings = 0
    for _, case in _cases(settings):
        attend = mock.Mock(wraps=router.TORCH.attend)
        baseline = router.TORCH._replace(attend=attend)
        like_torch(partial(router.attend, router.Caller(), baseline), case)()
        timings += attend.called
    return timings


def share(row: Row) -> float | None:
    """The router's speed, over that of the faster of torch and `sageattn`."""
    routed, *others = (row["results"][name].get("ms") for name in (ROUTER, TORCH, OURS))
    return min(others) / routed if routed and all(others) else None


def report(rows: list[Row]) -> str:
    def cell(result: Row) -> str:
        if "failure" in result:
            return failure(result)
        return f"{1e3 * result['ms']:.1f} us, {number(result['ratio'], '.2f', 'x')}"

    def line(row: Row) -> list[str]:
        base, routed = (row["results"][name].get("ms") for name in (TORCH, ROUTER))
        return [
            row["case"],
            *map(cell, row["results"].values()),
            number(base and routed and 1e3 * (routed - base), "+.1f", " us"),
            number(share(row), ".2f"),
            number(row.get("measured"), ".2f", "x"),
            number(row.get("first_call_ms"), ".0f", " ms"),
            row["route"],
        ]

    extras = ["router - torch", "share", "router's timing", "first call", "went"]
    parts = []
    for kernels in dict.fromkeys(row.get("kernels", DEFAULT) for row in rows):
        own = [row for row in rows if row.get("kernels", DEFAULT) == kernels]
        least = min(filter(None, map(share, own)), default=None)
        summary = f"The least share of the faster way is {number(least, '.2f')}."
        if first_ms := sum(row.get("first_call_ms", 0) for row in own):
            summary += f" All first calls, with their timings, took {first_ms / 1e3:.2f} s."
        table = render(["Shape", *rows[0]["results"], *extras], map(line, own))
        parts += [f"Against torch with {kernels}:", table, summary]
    if (again := rows[-1].get("timings_in_second_process")) is not None:
        parts.append(f"A second process timed {again} of these calls.")
    return "\n\n".join(parts)


if __name__ == "__main__":
    store.PREFIX = sys.argv[1]
    print(_count_timings(pickle.load(sys.stdin.buffer)))
