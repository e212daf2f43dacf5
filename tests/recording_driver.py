"""Puts recording_driver.c in the place of the CUDA driver."""

import ctypes
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sageattn256.runtime import driver

OnLaunch = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_int)


@pytest.fixture
def recording_driver(tmp_path, monkeypatch):
    """The library, which prints each call that it gets."""
    triton = importlib.util.find_spec("triton")
    if sys.platform != "linux" or not triton or not shutil.which("cc"):
        pytest.skip("needs a C compiler, and the cuda.h that Triton carries")
    headers = Path(triton.origin).parent / "backends/nvidia/include"
    source, library = Path(__file__).with_suffix(".c"), tmp_path / "libcuda.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-I", headers, source, "-o", library], check=True)
    monkeypatch.setattr(driver, "_LIBRARY", str(library))
    for name in ("_api", "_context"):
        monkeypatch.setattr(driver, name, getattr(driver, name).__wrapped__)
    return driver._api()
