"""The Triton kernels compile for each architecture, and use it as intended. No GPU is needed."""

import re

import pytest
import torch

pytest.importorskip("triton")

from triton_compiler import build, resources, steps

from sageattn256 import SetupError
from sageattn256.backends import triton as backend
from sageattn256.backends.triton import plan, workspace
from sageattn256.core.architectures import ARCHITECTURES, KIB
from sageattn256.core.problem import Tensors
from sageattn256.core.recipe import Precision
from sageattn256.ops import checks
from sageattn256.ops.arguments import Arguments

HOPPER, BLACKWELL = (9, 0), (10, 0)


@pytest.mark.parametrize(
    ("capability", "precision"),
    [
        ((8, 6), Precision()),
        pytest.param((8, 0), Precision(), marks=pytest.mark.matrix),
        pytest.param((8, 6), Precision("int8", "fp16", "fp32"), marks=pytest.mark.matrix),
        pytest.param((8, 9), Precision("fp8", "fp8", "fp16+fp32"), marks=pytest.mark.matrix),
        pytest.param((12, 0), Precision("int8", "fp8", "fp16"), marks=pytest.mark.matrix),
    ],
    ids=str,
)
def test_attention_fits_each_mma_architecture(capability, precision):
    uncentred, kernel = (build(capability, step) for step in steps(capability, precision)[-2:])
    assert uncentred.metadata.shared <= ARCHITECTURES[capability].shared_memory
    assert kernel.metadata.shared <= ARCHITECTURES[capability].shared_memory
    assert "warpsPerCTA = [4, 1], instrShape" in kernel.asm["ttgir"]  # a warp has whole rows
    half_sums = ".row.col.f16." in kernel.asm["ptx"]
    assert half_sums == (precision.accum != "fp32")


def test_what_triton_3_4_cannot_compile_gets_a_message(monkeypatch):
    x = torch.empty(1, 1, 8, 64)
    problem = checks.problem_of(Arguments(x, x, x))
    monkeypatch.setattr(backend, "_INTERPRETED_AS", (8, 9))
    monkeypatch.setattr("triton.__version__", "3.4.0")
    backend.prepare(problem, Precision("int8", "fp8", "fp32"))
    with pytest.raises(SetupError, match=r"3\.4\.0 cannot compile int8/fp8/fp16 .*Triton 3\.5"):
        backend.prepare(problem, Precision("int8", "fp8", "fp16"))
    monkeypatch.setattr("triton.__version__", "3.10.0+git1234")
    backend.prepare(problem, Precision("int8", "fp8", "fp16"))


@pytest.mark.matrix
def test_hopper_overlaps_its_loads_and_sums_in_fp16_without_spills():
    kernel = build(HOPPER, steps(HOPPER, Precision("int8", "fp8", "fp16"))[-1])
    ptx = kernel.asm["ptx"]
    assert "k32.s32.s8.s8" in ptx and "k32.f16.e4m3.e4m3" in ptx and "mma.sync" not in ptx
    assert "memdesc<3x128x256xi8" in kernel.asm["ttgir"]  # three tiles of K in flight
    assert kernel.metadata.shared <= ARCHITECTURES[HOPPER].shared_memory
    assert resources(kernel)[1] == 0
    assert kernel.metadata.global_scratch_size == 0  # descriptors go by value, with no allocator


def test_fusion_does_not_depend_on_tritons_default(monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    mask = torch.ones(256, 256, dtype=torch.bool)
    for step in steps(HOPPER, Precision(), head_dim=64, mask=mask, packed=True):
        assert build(HOPPER, step).metadata.enable_fp_fusion, step.kernel


def test_the_workspace_of_a_long_video_is_bounded(monkeypatch):
    groups = []

    def record(self, tensors):
        size = workspace.workspace_bytes(self.problem, self.precision, self.tiles)
        groups.append((tensors.q.shape[1], size))

    monkeypatch.setattr(plan.Plan, "__call__", record)
    x = torch.empty(1, 40, 75600, 128, dtype=torch.bfloat16, device="meta")
    problem = checks.problem_of(Arguments(x, x, x))
    backend.prepare(problem, Precision())(Tensors(x, x, x, x))
    assert [heads for heads, _ in groups] == [8] * 5
    assert all(3 * heads * 75600 * 128 < size <= 256 * 2**20 for heads, size in groups)


@pytest.mark.matrix
def test_sm100_uses_tcgen05_within_its_tensor_memory():
    for step in steps(BLACKWELL, Precision())[-2:]:
        kernel = build(BLACKWELL, step)
        assert "tcgen05.mma" in kernel.asm["ptx"] and "mma.sync" not in kernel.asm["ptx"]
        assert 0 < kernel.metadata.tmem_size <= 512
        assert kernel.metadata.shared <= 227 * KIB


def test_every_step_of_a_packed_and_masked_call_compiles_without_spills():
    mask = torch.ones(256, 256, dtype=torch.bool)
    launches = steps(HOPPER, Precision(), head_dim=64, mask=mask, packed=True)
    assert [resources(build(HOPPER, step))[1] for step in launches] == [0] * 7


def test_lengths_packing_and_masks_share_the_pre_pass():
    def hashes(**call):
        launches = steps(HOPPER, Precision(), 64, **call)
        return [build(HOPPER, step).hash for step in launches[-5:-3]]  # statistics and queries

    mask = torch.ones(256, 256, dtype=torch.bool)
    assert hashes(tokens=1) == hashes(tokens=77, packed=True) == hashes(mask=mask)


def test_a_masks_shape_and_offset_compile_nothing_new():
    def hashes(mask):
        launches = steps(HOPPER, Precision(), 64, mask=mask, packed=True)
        return [build(HOPPER, step).hash for step in launches]

    room = torch.ones(2, 257, 259, dtype=torch.bool)
    assert hashes(room[0, 0, :256]) == hashes(room[:, 1:, 2:-1])


def test_aligned_tensors_move_in_whole_vectors():
    for step in steps(HOPPER, Precision(), head_dim=40):
        assert not re.search(r"(ld|st)\.global\.b16", build(HOPPER, step).asm["ptx"]), step.kernel
