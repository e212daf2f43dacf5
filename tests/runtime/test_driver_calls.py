"""What ctypes hands the driver, as read by C code that is compiled against NVIDIA's header."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sageattn256.runtime import driver

TRITON = importlib.util.find_spec("triton")
pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not TRITON or not shutil.which("cc"),
    reason="needs a C compiler, and the cuda.h that Triton carries",
)


@pytest.fixture(autouse=True)
def recording(tmp_path, monkeypatch):
    headers = Path(TRITON.origin).parent / "backends/nvidia/include"
    source, library = Path(__file__).with_name("recording_driver.c"), tmp_path / "libcuda.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-I", headers, source, "-o", library], check=True)
    monkeypatch.setattr(driver, "_LIBRARY", str(library))
    for name in ("_api", "_context"):
        monkeypatch.setattr(driver, name, getattr(driver, name).__wrapped__)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_chain_reaches_the_driver_whole(capfd, overlap):
    functions = driver.load(b"cu\0bin", 1, {"a": 0, "bb": 99000})
    loading = ["retain 11", "push 0xc00000000", "allow 0xd00000001 0", "allow 0xd00000002 99000"]
    assert capfd.readouterr().out.splitlines() == [*loading, "pop"]

    steps = [driver.Step(functions["a"], 2**30, 64, 0), driver.Step(functions["bb"], 3, 384, 99000)]
    driver.Chain(steps, 1, overlap).launch(0xE00000000, 0xA00000000, 0xB00000000, 2**33)
    assert capfd.readouterr().out.splitlines()[1:] == [
        "push 0xc00000000",
        f"set 0xb00000000 0 {2**33} on 0xe00000000",
        f"launch 0xd00000001 {2**30}x1x1 64x1x1 0 0xa00000000 on 0xe00000000 early=0",
        f"launch 0xd00000002 3x1x1 384x1x1 99000 0xa00000000 on 0xe00000000 early={overlap:d}",
        "pop",
    ]


def test_a_chain_launches_on_the_stream_of_each_call(capfd):
    function = driver.load(b"cu\0bin", 1, {"a": 0})["a"]
    chain = driver.Chain([driver.Step(function, 1, 32, 0)], 1, overlap=False)
    streams = [0xE00000000, 0xF00000000, 0xE00000000]
    for stream in streams:
        chain.launch(stream, 0xA00000000)
    lines = [line.split() for line in capfd.readouterr().out.splitlines()]
    assert [int(words[-2], 16) for words in lines if words[0] == "launch"] == streams


def test_a_failure_is_named_and_leaves_the_context_as_it_was(capfd):
    with pytest.raises(RuntimeError, match=r"INVALID_IMAGE \(200\)"):
        driver.load(b"garbage", 0, {"a": 0})
    assert capfd.readouterr().out.splitlines()[-2:] == ["push 0xc00000000", "pop"]
