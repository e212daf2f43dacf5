"""Which timings are believed, on a clock that the test scripts."""

import itertools
import threading

import pytest
import torch

from sageattn256.utils import steady_timing
from sageattn256.utils.steady_timing import steady_ms

CPU = torch.device("cpu")
QUIET = {"theirs": 0.4, "ours": 0.32}


def timed(monkeypatch, run_ms, small_kernel_ms=0.005):
    """`run_ms` gives a run's length from its length on a quiet GPU."""

    def mean_ms(call, repeats, device):
        return run_ms(call() * repeats) / repeats

    monkeypatch.setattr(steady_timing, "mean_ms", mean_ms)
    monkeypatch.setattr(steady_timing, "small_kernel_ms", lambda *_: small_kernel_ms)
    return steady_ms({name: lambda ms=ms: ms for name, ms in QUIET.items()}, CPU)


def test_jitter_and_one_stall_are_allowed(monkeypatch):
    factors = itertools.chain([1, 1, 1, 5], itertools.cycle([0.98, 1, 1.03]))
    assert timed(monkeypatch, lambda ms: ms * next(factors)) == pytest.approx(QUIET, rel=0.03)


def test_bursts_of_other_work_are_not(monkeypatch):
    factors = itertools.cycle([1, 3, 1, 1.5, 1])
    assert timed(monkeypatch, lambda ms: ms * next(factors)) is None


def test_nor_another_process_that_takes_every_other_time_slice(monkeypatch):
    assert timed(monkeypatch, lambda ms: ms + 2.5 * (ms // 2.5)) is None


def test_nor_a_stream_that_slows_every_round_alike(monkeypatch):
    assert timed(monkeypatch, lambda ms: 3 * ms) is not None
    assert timed(monkeypatch, lambda ms: 3 * ms, small_kernel_ms=0.2) is None


@pytest.mark.gpu
def test_on_a_gpu_a_busy_stream_is_noticed():
    x, busy = torch.ones(8192, 8192, device="cuda", dtype=torch.float16), torch.cuda.Stream()
    calls = {"product": lambda: x[:1024] @ x}
    steady_ms(calls, x.device)  # loads every kernel
    with torch.cuda.stream(busy):
        for _ in range(900):
            x @ x
    found = steady_ms(calls, x.device)
    still_busy = not busy.query()
    busy.synchronize()
    assert still_busy and found is None


@pytest.mark.gpu
def test_on_a_gpu_it_leaves_another_threads_capture_alone():
    x, graph = torch.ones(1024, 1024, device="cuda"), torch.cuda.CUDAGraph()
    began, timed = threading.Event(), threading.Event()
    outs = []

    def capture():
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            out = x + 1
            began.set()
            timed.wait(60)
            out = out + 1
        outs.append(out)

    thread = threading.Thread(target=capture)
    thread.start()
    assert began.wait(60)
    try:
        steady_ms({"product": lambda: x @ x}, x.device)
    finally:
        timed.set()
        thread.join()
    graph.replay()
    assert torch.equal(outs[0], x + 2)
