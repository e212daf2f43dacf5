"""How a call's time divides between the pre-pass and the attention kernel."""

import statistics
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from .contenders import Attend, ours
from .reports import number
from .settings import Row, Settings
from .shapes import MODELS
from .table import render

CALLS = 6
PRE_PASS = ("classify_mask", "statistics", "quantize_kv")
ATTENTION = ("hopper_attention", "mma_attention", "merge_splits")


class Kernel(NamedTuple):
    start_us: float
    end_us: float
    name: str


def measure(settings: Settings) -> Iterator[Row]:
    for case in settings.cases(MODELS):
        attend = ours(backend=settings.backend)(case)
        yield {"case": case.layer, **divide(_trace(attend, settings.device))}


def divide(kernels: Iterable[Kernel]) -> Row:
    """Median microseconds in each part, from the kernels of several back-to-back calls.

    A kernel may start before the one that it waits for has ended, so durations would add up to
    more than the call. The pre-pass lasts until its last kernel ends, and attention from then on.
    """
    calls: list[tuple[list[Kernel], list[Kernel]]] = []
    for kernel in sorted(kernels):
        if any(name in kernel.name for name in PRE_PASS):
            if not calls or calls[-1][1]:
                calls.append(([], []))
            calls[-1][0].append(kernel)
        elif calls and any(name in kernel.name for name in ATTENTION):
            calls[-1][1].append(kernel)

    # The first call is left out: it starts on an idle GPU, which waits for the host's launches.
    pre_pass_us, attention_us = [], []
    for (_, before), (pre_pass, attention) in pairwise(call for call in calls if call[1]):
        pre_pass_us.append(_end(pre_pass) - max(pre_pass[0].start_us, _end(before)))
        attention_us.append(_end(attention) - _end(pre_pass))
    return {
        "pre_pass_us": statistics.median(pre_pass_us) if pre_pass_us else None,
        "attention_us": statistics.median(attention_us) if attention_us else None,
    }


def report(rows: list[Row]) -> str:
    def line(row: Row) -> list[str]:
        first, second = row["pre_pass_us"], row["attention_us"]
        share = first and first / (first + second)
        return [row["case"], number(first, ".1f"), number(second, ".1f"), number(share, ".1%")]

    table = render(["Shape", "pre-pass us", "attention us", "pre-pass share"], map(line, rows))
    if any(row["pre_pass_us"] is None for row in rows):
        table += "\n\n-: the profiler saw no kernels of the hopper or mma backend."
    return table


def _end(kernels: list[Kernel]) -> float:
    return max(kernel.end_us for kernel in kernels)


def _trace(attend: Attend, device: torch.device) -> list[Kernel]:
    attend()
    torch.cuda.synchronize(device)
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        for _ in range(CALLS):
            attend()
        torch.cuda.synchronize(device)
    return [
        Kernel(event.time_range.start, event.time_range.end, event.name)
        for event in profiler.events()
        if event.device_type == torch.autograd.DeviceType.CUDA
    ]
