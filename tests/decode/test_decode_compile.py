"""What the speed rests on and a CPU can check: the code that Triton generates for real GPUs."""

import multiprocessing
import os
import re
import types
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from paged import paged

from sageattn256.decode.config import Hardware

pytest.importorskip("triton")


def compile_a_call(capability, shared_bytes, q_len):
    """(PTX, stack bytes, shared bytes) of each kernel that a call launches. Patches Triton."""
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ["TRITON_DEFAULT_FP_FUSION"] = "0"
    import triton
    from triton_compiler import resources

    from sageattn256.decode import launch

    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        types.SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
    )
    launch.hardware = lambda device: Hardware(1, shared_bytes, capability >= 90)
    results = []

    def compile_only(function, grid):
        def run(*args, **kwargs):
            kernel = function.run(*args, grid=grid, warmup=True, **kwargs)
            assert kernel.metadata.enable_fp_fusion
            _, stack = resources(kernel)
            results.append((kernel.asm["ptx"], stack, kernel.metadata.shared))

        return run

    triton.JITFunction.__getitem__ = compile_only
    case = paged([5], q_len=q_len, group=4, head_dim=256, dtype=torch.bfloat16)
    launch.attend(*case.tensors, 1.0, None)
    return results


@pytest.fixture(scope="module")
def own_process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.mark.parametrize(
    ("capability", "shared_kib", "q_len"),
    [
        (90, 227, 1),
        pytest.param(90, 227, 5, marks=pytest.mark.matrix),
        pytest.param(86, 99, 5, marks=pytest.mark.matrix),
    ],
)
def test_loads_are_wide_and_asynchronous_and_nothing_spills(
    own_process, capability, shared_kib, q_len
):
    attend, merge = own_process.submit(
        compile_a_call, capability, shared_kib * 1024, q_len
    ).result()
    for _, stack_bytes, shared_bytes in (attend, merge):
        assert stack_bytes == 0
        assert shared_bytes <= shared_kib * 1024
    ptx = attend[0]
    assert set(re.findall(r"cp\.async\.c\w\.shared\.global .*?\], (0x\w+)", ptx)) == {"0x10"}
    # Only single integers (lengths, page numbers, the plan) are loaded any other way.
    assert set(re.findall(r"ld\.global\S*", ptx)) == {"ld.global.b32"}
    if capability >= 90:
        # The kernel may start while the one before it still writes its inputs.
        assert ptx.index("griddepcontrol.wait") < ptx.index("ld.global")
