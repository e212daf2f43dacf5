"""Timings that can be kept for good, because nothing else was using the GPU.

Everything here waits for events, never for the device: that would spoil another thread's capture
of a CUDA graph.
"""

import math
import random
import statistics
from collections.abc import Callable, Mapping

import torch

from .timing import SHORTEST_MS, mean_ms
from .torch_private import spin_stream

RUN_MS = 2.0  # of calls back to back
ROUNDS, ROUNDS_OF_LONG_CALLS, LONG_MS = 6, 4, 10.0
SPREAD = 1.07  # all rounds but one must lie within this factor of their median
MOST_WAIT_MS = 0.02  # for a small kernel, which takes 6 microseconds on an idle H100
_SPIN_CYCLES = 10**6


def steady_ms(
    calls: Mapping[str, Callable[[], object]], device: torch.device
) -> dict[str, float] | None:
    """Median milliseconds a call, for each of `calls`; None if the timing was disturbed."""
    for call in calls.values():
        call()  # compiles
    first = {name: mean_ms(call, 1, device) for name, call in calls.items()}
    repeats = {name: math.ceil(RUN_MS / max(ms, SHORTEST_MS)) for name, ms in first.items()}
    rounds: dict[str, list[float]] = {name: [] for name in calls}
    waits, shuffler = [], random.Random(0)
    for turn in range(ROUNDS if max(first.values()) < LONG_MS else ROUNDS_OF_LONG_CALLS):
        # Runs of two lengths, since another process's time slices could stretch equal runs alike.
        for name in shuffler.sample(list(calls), len(calls)):
            rounds[name].append(mean_ms(calls[name], repeats[name] * (1 + turn % 2), device))
        waits.append(small_kernel_ms(device))
    times = {name: statistics.median(found) for name, found in rounds.items()}
    # A stream that is always busy slows every round alike, so only the small kernel shows it.
    shared = sorted(waits)[-2] > MOST_WAIT_MS
    return times if all(map(_agree, rounds.values())) and not shared else None


def small_kernel_ms(device: torch.device) -> float:
    """The time of a matrix product with one short tile for each multiprocessor.

    That is a few microseconds, plus any wait for other streams' kernels. The host queues the
    products while the stream spins, so that the host's speed does not count.
    """
    if device.type != "cuda":
        return 0.0
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    x = torch.zeros(128 * processors, 32, dtype=torch.float16, device=device)
    y = x[:128].T
    out = torch.mm(x, y, out=x.new_empty(len(x), 128))
    with torch.cuda.device(device):
        spin_stream(_SPIN_CYCLES)
    return mean_ms(lambda: torch.mm(x, y, out=out), 8, device)


def _agree(rounds: list[float]) -> bool:
    middle = statistics.median(rounds)
    return sum(not middle / SPREAD <= ms <= middle * SPREAD for ms in rounds) <= 1
