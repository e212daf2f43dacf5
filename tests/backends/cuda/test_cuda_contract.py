"""Streams, CUDA graphs, devices and recycled memory."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import assert_close, assert_same_bits, coin, every_kernel, qkv

import sageattn256
from sageattn256 import sageattn

pytestmark = every_kernel

# Between them these use every kind of scratch memory: padding, mask tiles and partial outputs.
CALLS = {
    "ragged": lambda: (*qkv(head_dim=40), None),
    "wide": lambda: (*qkv(head_dim=248), None),
    "padding mask": lambda: (*qkv(), coin(333)),
    "dense mask": lambda: (*qkv(400, 400), coin(400, 400) & coin(400, 1).sort(0).values),
    "split keys": lambda: (*qkv(3, 5000), None),
    "several waves": lambda: (*qkv(2400, 2100, heads=11), None),
}
every_call = pytest.mark.parametrize("call", CALLS)


def inputs(backend, call):
    return [backend.put(x) for x in CALLS[call]()]


def run(backend, q, k, v, mask):
    return sageattn(q, k, v, attn_mask=mask, backend=backend.name)


def overwrite(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        if target is not None:
            target.copy_(source)


@every_call
def test_a_cuda_graph_replays_with_new_inputs(backend, call):
    static = inputs(backend, call)
    run(backend, *static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run(backend, *static)
    for gain in (100, 0.01):
        q, k, v, mask = inputs(backend, call)
        fresh = q, k + 1, v * gain, None if mask is None else ~mask
        overwrite(static, fresh)
        graph.replay()
        assert_same_bits(out, run(backend, *fresh))


FIRST_CALL_IN_CAPTURE = """
import sys, torch
from sageattn256 import sageattn

q, k, v = qkv = torch.zeros(3, 1, 2, 333, 64, dtype=torch.bfloat16, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = sageattn(q, k, v, backend=sys.argv[1])
qkv.normal_()
graph.replay()
torch.save((qkv.cpu(), out.cpu()), sys.argv[2])
"""


def test_the_first_call_of_a_process_may_be_inside_a_capture(backend, tmp_path):
    backend.check(*qkv())
    command = [sys.executable, "-c", FIRST_CALL_IN_CAPTURE, backend.name, tmp_path / "call.pt"]
    subprocess.run(command, cwd=Path(sageattn256.__file__).parents[1], check=True, timeout=300)
    tensors, out = torch.load(tmp_path / "call.pt")
    assert_close(out, backend.exact(*tensors))


@every_call
def test_work_goes_to_the_current_stream(backend, call):
    static, fresh = inputs(backend, call), inputs(backend, call)
    expected = run(backend, *fresh)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        run(backend, *static)  # so that nothing is allocated below, which could wait for the GPU
        torch.cuda._sleep(50_000_000)  # a kernel on another stream would read the old inputs
        overwrite(static, fresh)
        out = run(backend, *static).cpu()
    assert_same_bits(out, expected.cpu())


@pytest.mark.parametrize("call", ["dense mask", "split keys", "several waves"])
def test_streams_that_run_at_once_share_no_scratch_memory(backend, call):
    jobs = [(torch.cuda.Stream(), inputs(backend, call)) for _ in range(3)]
    expected = [run(backend, *tensors) for _, tensors in jobs]
    torch.cuda.synchronize()
    outs = []
    for stream, tensors in jobs:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)  # so that the queues fill before any of them starts
            outs.append([run(backend, *tensors) for _ in range(4)])
    torch.cuda.synchronize()
    for found, clean in zip(outs, expected, strict=True):
        for out in found:
            assert_same_bits(out, clean)


@every_call
def test_a_call_never_waits_for_the_gpu(backend, call):
    tensors = inputs(backend, call)
    expected = run(backend, *tensors)
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = run(backend, *tensors)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(out, expected)


@pytest.mark.parametrize("seen", [True, False], ids=["known shape", "new shape"])
def test_a_fresh_thread_needs_no_current_context(backend, seen):
    # With warm allocator pools, nothing in torch makes a context current in the new thread.
    run(backend, *inputs(backend, "ragged"))
    tensors = [backend.put(x) for x in qkv(150 if seen else 149, head_dim=40)]
    with ThreadPoolExecutor(1) as pool:
        out = pool.submit(run, backend, *tensors, None).result()
    assert_close(out.cpu(), backend.exact(*tensors))


def test_work_goes_to_the_tensors_device_whichever_is_current(backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    tensors = qkv()
    for home, current in [(0, 1), (1, 0), (1, 1)]:
        device = torch.device("cuda", home)
        backend.require(device)
        with torch.cuda.device(current):
            out = run(backend, *(x.to(device) for x in tensors), None)
            assert torch.cuda.current_device() == current
        assert out.device == device
        assert_close(out.cpu(), backend.exact(*tensors))


@every_call
def test_nothing_depends_on_what_recycled_memory_holds(backend, call):
    tensors = inputs(backend, call)
    expected = run(backend, *tensors)
    for byte in (0x00, 0x7F, 0xFF):  # zero, a huge float, and NaN or -1
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        # The allocator keeps pools for each stream, so this one has only the poisoned blocks.
        with torch.cuda.stream(torch.cuda.Stream()):
            sizes = [128 << 20] + 16 * [1 << 20]
            poison = [expected.new_full((size,), byte, dtype=torch.uint8) for size in sizes]
            del poison
            assert_same_bits(run(backend, *tensors), expected)
