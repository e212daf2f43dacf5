"""A missing or old part of CUDA gives a message with the hint."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from sageattn256 import SetupError, backends
from sageattn256.runtime import driver, libnvrtc, nvrtc
from sageattn256.utils import hints


@pytest.fixture
def install(monkeypatch):
    """Stands in for the two libraries, with these versions."""

    def answering(*values):
        def function(*references):
            for reference, value in zip(references, values, strict=True):
                reference._obj.value = value

        return function

    def libraries(compiler, cuda):
        fake = SimpleNamespace(
            nvrtcVersion=answering(*compiler),
            cuDriverGetVersion=answering(1000 * cuda[0] + 10 * cuda[1]),
        )
        monkeypatch.setattr(libnvrtc, "load", lambda: fake)
        monkeypatch.setattr(driver, "_api", lambda: fake)

    monkeypatch.setattr(nvrtc, "version", nvrtc.version.__wrapped__)
    return libraries


def complaint(check=driver.check_setup):
    with pytest.raises(SetupError) as caught:
        check()
    return str(caught.value)


@pytest.mark.parametrize(("cuda", "suffix"), [("12.8", "-cu12"), ("13.0", ""), (None, "")])
def test_missing_nvrtc_names_the_package_that_suits_torch(monkeypatch, cuda, suffix):
    monkeypatch.setattr(libnvrtc, "_LIBRARY", "absent-nvrtc-{}")
    monkeypatch.setattr("torch.version.cuda", cuda)
    message = complaint(libnvrtc.load.__wrapped__)
    assert "absent-nvrtc-1" in message and "\n" not in message
    assert message.endswith(hints.pip("install", f"nvidia-cuda-nvrtc{suffix}"))


@pytest.mark.parametrize(
    ("cuda", "folders"),
    [
        ("12.8", ["torch/lib", "nvidia/cuda_nvrtc/lib"]),
        ("13.0", ["nvidia/cu13/bin/x86_64"]),
        (None, ["torch/lib", "nvidia/cu13/bin/x86_64", "nvidia/cuda_nvrtc/lib"]),
    ],
)
def test_torchs_own_nvrtc_comes_first_and_no_other_major_version(
    tmp_path, monkeypatch, cuda, folders
):
    held = {"torch/lib": 12, "nvidia/cuda_nvrtc/lib": 12, "nvidia/cu13/bin/x86_64": 13}
    for folder, major in held.items():
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / libnvrtc._LIBRARY.format(major)).touch()
    monkeypatch.setattr("torch.__file__", str(tmp_path / "torch/__init__.py"))
    monkeypatch.setattr("torch.version.cuda", cuda)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    found = [path.parent for path in libnvrtc._candidates() if path.is_absolute()]
    assert found == [tmp_path / folder for folder in folders]


def test_a_chosen_nvrtc_is_used_or_refused_but_never_replaced(tmp_path, monkeypatch):
    chosen = tmp_path / "my-nvrtc"
    monkeypatch.setenv("SAGEATTN256_NVRTC", str(chosen))
    assert f"library file, got {str(chosen)!r}" in complaint(libnvrtc.load.__wrapped__)
    chosen.write_text("not a library")
    assert list(libnvrtc._candidates()) == [chosen]
    message = complaint(libnvrtc.load.__wrapped__)
    assert "does not load" in message and "unset SAGEATTN256_NVRTC" in message


def test_old_nvrtc_names_both_versions(install):
    install(compiler=(12, 4), cuda=(13, 0))
    message = complaint()
    assert "needs NVRTC 12.6, and this is 12.4" in message and hints.pip("install") in message


def test_a_gpu_that_nvrtc_predates_is_a_setup_error(install):
    install(compiler=(12, 6), cuda=(13, 0))
    assert "sm_120 needs NVRTC 12.8" in complaint(lambda: nvrtc.build("any.cu", "sm_120", []))


def test_a_missing_driver_says_where_to_get_one(monkeypatch):
    monkeypatch.setattr(driver, "_LIBRARY", "absent-driver")
    assert "nvidia.com/drivers" in complaint(driver._api.__wrapped__)


def test_an_old_driver_is_told_the_release_it_needs(install):
    install(compiler=(13, 0), cuda=(12, 4))
    message = complaint()
    assert "CUDA 12.4" in message and "release 580" in message


@pytest.mark.parametrize("versions", [((12, 6), (12, 2)), ((12, 8), (13, 0)), ((13, 1), (13, 0))])
def test_a_driver_of_the_same_major_version_or_later_will_do(install, versions):
    install(*versions)
    driver.check_setup()
    assert (nvrtc.version(), driver.version()) == versions


IMPORT = """
import sys, torch

def touched(*arguments):
    sys.exit("asked torch about CUDA")

torch.cuda._lazy_init = torch.cuda.is_available = torch.cuda.device_count = touched
torch.cuda.get_device_capability = torch.cuda.get_device_properties = touched
before = set(sys.modules)
import sageattn256

print(*{name.partition(".")[0] for name in set(sys.modules) - before})
"""


def test_importing_the_package_touches_neither_cuda_nor_triton_nor_diffusers(request):
    command = [sys.executable, "-c", IMPORT]
    done = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    imported = set(done.stdout.split())
    assert "sageattn256" in imported, done.stderr
    assert not imported & {"cuda", "triton", "diffusers"}


def test_tuning_is_not_offered_what_an_old_nvrtc_cannot_build(install, monkeypatch):
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda device: (8, 9))
    offered = []
    for compiler in ((12, 6), (12, 8)):
        install(compiler, cuda=(13, 0))
        offered.append(set(map(str, backends.precisions("mma", torch.device("cuda", 0)))))
    lacking = {f"{qk}/fp8/{sums}" for qk in ("int8", "fp8") for sums in ("fp16", "fp16+fp32")}
    assert offered[0] == offered[1] - lacking and lacking < offered[1]
