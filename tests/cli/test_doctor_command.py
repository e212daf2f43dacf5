from pathlib import Path

import pytest

from sageattn256 import SetupError, sageattn
from sageattn256.bench import contenders
from sageattn256.cli.doctor import installation

DOCTOR = "doctor --device cpu"


@pytest.fixture(autouse=True)
def only_the_reference(monkeypatch, tmp_path):
    """Whether or not this process has Triton's interpreter, or the machine an NVIDIA driver."""
    monkeypatch.setattr("sageattn256.cli.doctor.selftest.BACKENDS", ("hopper", "reference"))
    monkeypatch.setattr(installation.shutil, "which", lambda name: None)


def test_a_sound_installation_has_no_problems(command):
    status, out, _ = command(DOCTOR)
    assert status == 0 and out.endswith("No problems found.\n")
    for line in ("torch: 2.", "NVRTC: CUDA 1", "hopper: not for this device", "x torch's speed"):
        assert line in out
    assert "reference int8/int8/fp32: " in out and "reference int8/int8/fp32/linear: " in out
    assert "fp16/" not in out


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda *qkv, **options: sageattn(*qkv, **options | {"attn_mask": None}), "key padding"),
        (lambda *qkv, **options: sageattn(*qkv, **options) * float("nan"), "nan%"),
        (lambda *qkv, **options: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_wrong_backend_is_caught(command, monkeypatch, fault, message):
    monkeypatch.setattr(contenders, "sageattn", fault)
    status, out, _ = command(DOCTOR)
    assert status == 1 and "FAIL reference" in out and message in out


def test_each_fault_of_the_installation_comes_with_its_hint(command, monkeypatch):
    def no_nvrtc():
        raise SetupError("pip install the compiler")

    Path("file").touch()
    monkeypatch.setenv("SAGEATTN256_CACHE", "file/cache")
    monkeypatch.setattr(installation.nvrtc, "version", no_nvrtc)
    monkeypatch.setattr(installation.shutil, "which", lambda name: name)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.version.cuda", None)
    monkeypatch.setattr("sageattn256.cli.doctor.selftest.BACKENDS", ())
    status, out, _ = command(DOCTOR)
    assert status == 1 and "Problems found: 2" in out
    for hint in ("set SAGEATTN256_CACHE", "pip install the compiler", "CUDA build of torch"):
        assert hint in out


@pytest.mark.gpu
def test_every_backend_passes_on_this_gpu(command, monkeypatch):
    monkeypatch.undo()
    status, out, _ = command("doctor")
    assert status == 0, out
    assert "compute capability" in out and "driver: CUDA" in out
