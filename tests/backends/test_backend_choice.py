"""Which backend and precision each GPU gets, with the GPU and the installation mocked."""

import sys

import pytest
import torch

from sageattn256 import SetupError, UnsupportedError, backends
from sageattn256.backends.features import FEATURES
from sageattn256.core.recipe import BACKENDS, LINEAR, PRECISIONS, Precision
from sageattn256.runtime import driver

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
CUDA_KERNELS = {
    "sm80": ["mma"],
    "sm86": ["mma"],
    "sm87": ["mma"],
    "sm89": ["mma"],
    "sm90": ["hopper", "mma"],
    "sm100": [],
    "sm120": ["mma"],
    "sm121": ["mma"],
}
NO_NVRTC = "NVRTC does not load; run the hint"

every_gpu = pytest.mark.parametrize("gpu", CUDA_KERNELS)
with_and_without_nvrtc = pytest.mark.parametrize("nvrtc", [True, False], ids="nvrtc={}".format)
with_and_without_triton = pytest.mark.parametrize("triton", [True, False], ids="triton={}".format)


def forget():
    for cached in (backends.select, backends._why_unusable, backends._warn_of_triton):
        cached.cache_clear()


@pytest.fixture
def machine(monkeypatch):
    def set_up(gpu, nvrtc=True, triton=True):
        def check_setup():
            if not nvrtc:
                raise SetupError(NO_NVRTC)

        monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: divmod(int(gpu[2:]), 10))
        monkeypatch.setattr(driver, "check_setup", check_setup)
        if triton:
            monkeypatch.setattr(backends, "_has_triton", lambda: True)
        else:
            monkeypatch.setitem(sys.modules, "triton", None)

    forget()
    yield set_up
    forget()


@every_gpu
@with_and_without_nvrtc
@with_and_without_triton
def test_a_gpu_gets_its_best_kernel_or_the_hint(machine, gpu, nvrtc, triton):
    machine(gpu, nvrtc, triton)
    kernels = CUDA_KERNELS[gpu] * nvrtc + ["triton"] * triton
    assert backends.available(GPU) == [*kernels, "reference"]
    if kernels:
        assert backends.select(GPU) == (kernels[0], Precision())
    else:
        with pytest.raises(SetupError, match=NO_NVRTC if CUDA_KERNELS[gpu] else "needs Triton"):
            backends.select(GPU)


@every_gpu
@with_and_without_nvrtc
def test_a_backend_asked_for_is_given_or_refused_but_never_replaced(machine, gpu, nvrtc):
    machine(gpu, nvrtc)
    for name in BACKENDS:
        if name in backends.available(GPU):
            assert backends.select(GPU, name)[0] == name
        else:
            with pytest.raises(SetupError if name in CUDA_KERNELS[gpu] else UnsupportedError):
                backends.select(GPU, name)


@with_and_without_nvrtc
@with_and_without_triton
@pytest.mark.parametrize("backend", [None, "hopper", "mma", "triton"])
def test_volta_is_unsupported_whatever_is_installed(machine, nvrtc, triton, backend):
    machine("sm70", nvrtc, triton)
    assert backends.available(GPU) == ["reference"]
    with pytest.raises(UnsupportedError, match=r"from (Turing|Ampere|Hopper) on, got .*\(7, 0\)"):
        backends.select(GPU, backend)


def test_every_backend_says_what_it_can_do():
    assert tuple(FEATURES) == BACKENDS


def test_turing_gets_the_mma_kernel_and_never_triton(machine):
    machine("sm75")
    assert backends.available(GPU) == ["mma", "reference"]
    machine("sm75", nvrtc=False)
    forget()
    with pytest.raises(SetupError, match=NO_NVRTC):
        backends.select(GPU)


def test_an_amd_gpu_is_not_taken_for_the_nvidia_one_with_its_number(machine, monkeypatch):
    machine("sm90")
    monkeypatch.setattr("torch.version.hip", "6.4")
    with pytest.raises(UnsupportedError, match="NVIDIA GPU"):
        backends.select(GPU)


def test_a_cpu_gets_the_reference_with_nothing_installed(machine):
    machine("sm90", nvrtc=False, triton=False)
    assert backends.available(CPU) == ["reference"]
    assert backends.select(CPU) == ("reference", Precision())


def test_falling_back_to_triton_is_logged_once_with_the_hint(machine, caplog):
    machine("sm90", nvrtc=False)
    backends.select(GPU)
    backends.select(GPU, pv_dtype="fp16")
    backends.select(torch.device("cuda", 1))
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert "Triton" in record.message and NO_NVRTC in record.message


@pytest.mark.parametrize(
    ("gpu", "installed", "backend"),
    [
        ("sm90", {}, None),
        ("sm89", {"triton": False}, None),
        ("sm100", {"nvrtc": False}, None),
        ("sm90", {"nvrtc": False}, "triton"),
    ],
)
def test_nothing_is_logged_when_nothing_is_lost(machine, caplog, gpu, installed, backend):
    machine(gpu, **installed)
    backends.select(GPU, backend)
    assert not caplog.records


@every_gpu
def test_a_precision_is_given_as_asked_or_refused_with_those_that_the_gpu_has(machine, gpu):
    machine(gpu)
    ampere = gpu in ("sm80", "sm86", "sm87")
    theirs = [p for p in PRECISIONS if CUDA_KERNELS[gpu] or p != LINEAR]
    has = [str(p) for p in theirs if not (ampere and "fp8" in str(p))]
    for precision in theirs:
        assert backends.select(GPU, "reference", **precision.options())[1] == precision
        if str(precision) in has:
            assert backends.select(GPU, **precision.options())[1] == precision
            continue
        with pytest.raises(UnsupportedError) as caught:
            backends.select(GPU, **precision.options())
        lacks, _, listed = str(caught.value).partition("; it has ")
        assert str(precision) in lacks and listed.split(", ") == has


@every_gpu
def test_every_backend_but_triton_has_the_linear_softmax(machine, monkeypatch, gpu):
    machine(gpu)
    monkeypatch.setattr("sageattn256.runtime.nvrtc.version", lambda: (13, 0))
    for name in [*CUDA_KERNELS[gpu], "reference"]:
        assert backends.select(GPU, name, softmax="linear") == (name, LINEAR)
        assert LINEAR in backends.precisions(name, GPU)
    assert LINEAR not in backends.precisions("triton", GPU)
    with pytest.raises(UnsupportedError, match="'triton' has no softmax='linear'; these do: 'hop"):
        backends.select(GPU, "triton", softmax="linear")
