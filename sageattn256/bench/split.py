"""How a call's time divides between the pre-pass and the attention kernel."""

import statistics
from collections.abc import Iterable, Iterator
from itertools import pairwise, zip_longest
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from ..utils.table import render
from .contenders import BoundAttention, ours
from .reports import number
from .settings import Row, Settings
from .shapes import MODELS

CALLS = 6
PRE_PASS = ("classify_mask", "statistics", "quantize_kv")
ATTENTION = ("hopper_attention", "mma_attention", "merge_splits")
PARTS = ("pre_pass_us", "both_us", "attention_us")


class TracedKernel(NamedTuple):
    start_us: float
    end_us: float
    name: str


def measure(settings: Settings) -> Iterator[Row]:
    for case in settings.cases(MODELS):
        attend = ours(backend=settings.backend)(case)
        yield {"case": case.layer, **divide(_trace(attend, settings.device))}


def divide(kernels: Iterable[TracedKernel], calls: int = CALLS) -> Row:
    """Median microseconds in each part, from the kernels of `calls` back-to-back calls.

    The parts are the pre-pass alone, the time in which it and attention both run, and attention
    alone. They add up to the call, as the kernels' own durations would not.
    """
    launches: list[tuple[list[TracedKernel], list[TracedKernel]]] = []
    for kernel in sorted(kernels):
        if any(name in kernel.name for name in PRE_PASS):
            if not launches or launches[-1][1]:
                launches.append(([], []))
            launches[-1][0].append(kernel)
        elif launches and any(name in kernel.name for name in ATTENTION):
            launches[-1][1].append(kernel)

    parts = []
    for (_, before), (pre_pass, attention) in pairwise(each for each in launches if each[1]):
        start, quantized = max(pre_pass[0].start_us, _end(before)), _end(pre_pass)
        joined = min(attention[0].start_us, quantized)
        parts.append((joined - start, quantized - joined, _end(attention) - quantized))

    # A call whose workspace is bounded has one launch for each group of heads.
    groups = max(round(len(launches) / calls), 1)
    # The first call is left out: it starts on an idle GPU, which waits for the host's launches.
    totals = [
        [sum(part) for part in zip(*parts[end - groups : end], strict=True)]
        for end in range(len(parts), groups - 1, -groups)
    ]
    medians = [statistics.median(part) for part in zip(*totals, strict=True)]
    return dict(zip_longest(PARTS, medians))


def report(rows: list[Row]) -> str:
    def line(row: Row) -> list[str]:
        times = [row[part] for part in PARTS]
        share = times[0] and times[0] / sum(times)
        return [row["case"], *(number(us, ".1f") for us in times), number(share, ".1%")]

    headers = ["Shape", "pre-pass alone us", "both us", "attention alone us", "pre-pass alone"]
    table = render(headers, map(line, rows))
    if any(row["pre_pass_us"] is None for row in rows):
        table += "\n\n-: the profiler saw no kernels of the hopper or mma backend."
    return table


def _end(kernels: list[TracedKernel]) -> float:
    return max(kernel.end_us for kernel in kernels)


def _trace(attend: BoundAttention, device: torch.device) -> list[TracedKernel]:
    attend()
    torch.cuda.synchronize(device)
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        for _ in range(CALLS):
            attend()
        torch.cuda.synchronize(device)
    return [
        TracedKernel(event.time_range.start, event.time_range.end, event.name)
        for event in profiler.events()
        if event.device_type == torch.autograd.DeviceType.CUDA
    ]
