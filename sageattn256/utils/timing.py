"""Timing several calls fairly against each other."""

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping

import torch

Timeable = Callable[[], object]

# One timed run repeats a call back to back for about this long, so that the gap before its first
# launch is a small share of it.
RUN_MS = 10.0
SHORTEST_MS = 0.05  # calls shorter than this are repeated no more often for it


def interleaved(
    calls: Mapping[str, Timeable],
    device: torch.device,
    rounds: int = 5,
    run_ms: float = RUN_MS,
    resets: Mapping[str, Timeable] | None = None,
) -> dict[str, float]:
    """Median milliseconds a call, for each of `calls`, after a warm-up.

    A GPU at its power limit lowers its clock for some time after a hungry call. So every round
    times every call, in a new order, and no call always follows the same one.
    Calls are eager, so one that the host cannot issue fast enough shows its host time.
    A call that destroys its input has its entry in `resets` run before each repeat, untimed.
    """
    device = torch.device(device)
    resets = resets or {}

    def time_of(name: str, repeats: int) -> float:
        if name in resets:
            return _mean_ms_between(calls[name], resets[name], repeats, device)
        return mean_ms(calls[name], repeats, device)

    def warm_up(name: str) -> int:
        """Get compilation out of the way, and return how many calls fill a run."""
        time_of(name, 1)
        return math.ceil(run_ms / max(time_of(name, 1), SHORTEST_MS))

    repeats = {name: warm_up(name) for name in calls}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(calls), len(calls)):
            samples[name].append(time_of(name, repeats[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def mean_ms(call: Timeable, repeats: int, device: torch.device) -> float:
    if device.type != "cuda":
        return wall_ms(call, repeats)
    stream = torch.cuda.current_stream(device)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record(stream)
    for _ in range(repeats):
        call()
    end.record(stream)
    end.synchronize()
    return start.elapsed_time(end) / repeats


def _mean_ms_between(call: Timeable, reset: Timeable, repeats: int, device: torch.device) -> float:
    """`mean_ms` with `reset` before each call. The host still waits for the GPU only once."""
    if device.type != "cuda":
        total = 0.0
        for _ in range(repeats):
            reset()
            total += wall_ms(call, 1)
        return total / repeats
    stream = torch.cuda.current_stream(device)
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in pairs:
        reset()
        start.record(stream)
        call()
        end.record(stream)
    pairs[-1][1].synchronize()
    return statistics.fmean(start.elapsed_time(end) for start, end in pairs)


def wall_ms(call: Timeable, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return 1e3 * (time.perf_counter() - start) / repeats
