"""Timing calls that may fail, and the host's share of a call."""

import statistics
from collections.abc import Mapping
from functools import partial

import torch

from ..utils.timing import RUN_MS, Timeable, interleaved, synchronize, wall_ms
from .contenders import InPlace


def surviving(
    calls: Mapping[str, Timeable], device: torch.device, rounds: int = 5, run_ms: float = RUN_MS
) -> tuple[dict[str, float], dict[str, str]]:
    """`interleaved` for calls that may raise: the times of those that never did, and the errors."""
    failures: dict[str, str] = {}

    def attempt(name: str) -> None:
        if name not in failures:
            try:
                calls[name]()
            except Exception as error:
                failures[name] = error_text(error)

    attempts = {name: partial(attempt, name) for name in calls}
    resets = {name: call.reset for name, call in calls.items() if isinstance(call, InPlace)}
    times = interleaved(attempts, device, rounds, run_ms, resets)
    return {name: ms for name, ms in times.items() if name not in failures}, failures


def error_text(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def host_us(
    calls: Mapping[str, Timeable], device: torch.device, rounds: int = 9
) -> dict[str, float]:
    """Median microseconds until each call returns, without waiting for the GPU."""
    # So few repeats that the driver's launch queue never fills and makes the host wait.
    repeats = 50 if device.type == "cuda" else 2
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + rounds):
        for name, call in calls.items():
            synchronize(device)
            samples[name].append(1e3 * wall_ms(call, repeats))
    synchronize(device)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}
