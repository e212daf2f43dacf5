"""What budgeted calls found, summed on their device until it is read."""

import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..utils.one_off import one_off

Stream = torch.cuda.Stream | None  # None on a CPU


class Finding(NamedTuple):
    """What a layer's calls with `max_error` found. Errors are the calls' own estimates."""

    calls: int
    density: float  # the mean over calls and heads
    error: float  # likewise
    worst_error: float  # of any head in any call


class _Totals:
    def __init__(self, device: torch.device, stream: Stream) -> None:
        def allocate() -> Tensor:
            with _on(stream):
                return torch.zeros(2, 2, dtype=torch.float64, device=device)

        # This thread may be in inference mode, or in the warm-up of a compiled CUDA graph, whose
        # memory pool must keep nothing that outlives the graph's run.
        with one_off(), ThreadPoolExecutor(1) as thread:
            self.sums, self.largest = thread.submit(allocate).result()
        self.calls = 0


class Findings:
    """Four numbers on the device for each layer and stream. Only `read` waits for the GPU."""

    def __init__(self) -> None:
        self._totals: dict[tuple[str, torch.device, Stream], _Totals] = {}
        self._lock = threading.Lock()

    def add(self, layer: str, found: Tensor) -> None:
        """`found` is as in `Tensors`, and is being filled on the current stream."""
        stream = torch.cuda.current_stream(found.device) if found.is_cuda else None
        key = layer, found.device, stream
        with self._lock:
            if (totals := self._totals.get(key)) is None:
                totals = self._totals[key] = _Totals(found.device, stream)
            totals.sums.add_(found.mean((0, 1)))
            torch.maximum(totals.largest, found.amax((0, 1)), out=totals.largest)
            totals.calls += 1

    def read(self) -> dict[str, Finding]:
        parts: defaultdict[str, list[tuple[Any, ...]]] = defaultdict(list)
        with self._lock:
            for (layer, _, stream), totals in self._totals.items():
                with _on(stream):
                    *sums, _, worst = torch.cat([totals.sums, totals.largest]).tolist()
                parts[layer].append((totals.calls, *sums, worst))
        return {layer: _merged(*zip(*own, strict=True)) for layer, own in parts.items()}


def _merged(calls: tuple, densities: tuple, errors: tuple, worst: tuple) -> Finding:
    count = sum(calls)
    return Finding(count, sum(densities) / count, sum(errors) / count, max(worst))


def _on(stream: Stream) -> AbstractContextManager:
    return nullcontext() if stream is None else torch.cuda.stream(stream)
