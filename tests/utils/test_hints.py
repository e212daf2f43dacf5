"""Suggested commands are right for the Python and the system that they are printed on."""

import runpy
import subprocess
from pathlib import Path

import pytest
from torch.torch_version import TorchVersion

from sageattn256.utils import hints

PORTABLE = r"C:\ComfyUI_windows_portable\python_embeded\python.exe"


def test_the_pip_command_runs_this_pythons_pip_in_the_systems_shell():
    import pip

    printed = subprocess.check_output(hints.pip("--version"), shell=True, text=True)
    assert printed.startswith(f"pip {pip.__version__} from {Path(pip.__file__).parent}")


def test_our_own_command_runs_this_copy_from_any_folder(tmp_path):
    (tmp_path / "sageattn256.py").touch()  # hides an editable install from -m
    printed = subprocess.check_output(hints.command("doctor", "--help"), shell=True, cwd=tmp_path)
    assert b"--all-precisions" in printed


@pytest.mark.parametrize(
    ("system", "python", "torch", "expected"),
    [
        ("win32", PORTABLE, "2.9.1+cu130", f"{PORTABLE} -m pip install triton-windows==3.5.*"),
        (
            "win32",
            r"D:\R&D\python.exe",
            "9.0",
            r'"D:\R&D\python.exe" -m pip install triton-windows',
        ),
        ("linux", "/my env/python", "2.10.0", "'/my env/python' -m pip install 'triton==3.6.*'"),
    ],
)
def test_triton_has_its_systems_name_and_torchs_release(
    monkeypatch, system, python, torch, expected
):
    with monkeypatch.context() as patched:
        patched.setattr("torch.__version__", torch)
        patched.setattr("sys.executable", python)
        patched.setattr("sys.platform", system)
        command = hints.install_triton()
    assert command == expected


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_an_old_torch_is_refused_with_its_version(monkeypatch):
    monkeypatch.setattr("torch.__version__", TorchVersion("2.8.0a0+34c6371d24.nv25.8"))
    runpy.run_module("sageattn256.utils.torch_version")
    monkeypatch.setattr("torch.__version__", TorchVersion("2.7.1+cu128"))
    with pytest.raises(ImportError, match=r"torch 2\.8 or later, got 2\.7\.1\+cu128.*pytorch\.org"):
        runpy.run_module("sageattn256.utils.torch_version")
