"""What ctypes hands the driver, as read by C code that is compiled against NVIDIA's header."""

import pytest
from recording_driver import recording_driver  # noqa: F401

from sageattn256 import KernelError
from sageattn256.runtime import driver
from sageattn256.runtime.driver import KernelLaunch

pytestmark = pytest.mark.usefixtures("recording_driver")


@pytest.mark.parametrize("overlap", [False, True])
def test_a_chain_reaches_the_driver_whole(capfd, overlap):
    functions = driver.load(b"cu\0bin", 1, {"a": 0, "bb": 99000})
    loading = ["retain 11", "push 0xc00000000", "allow 0xd00000001 0", "allow 0xd00000002 99000"]
    assert capfd.readouterr().out.splitlines() == [*loading, "pop"]

    launches = [
        KernelLaunch("a", 2**30, 64),
        KernelLaunch("bb", 3, 384, 99000),
        KernelLaunch("a", 1, 32, params_offset=0x80, may_start_early=False),
    ]
    chain = driver.Chain(functions, launches, 1, overlap)
    chain.launch(0xE00000000, 0xA00000000, 0xB00000000, [(0x100, 2**33)])
    assert capfd.readouterr().out.splitlines()[1:] == [
        "push 0xc00000000",
        f"set 0xb00000100 0 {2**33} on 0xe00000000",
        f"launch 0xd00000001 {2**30}x1x1 64x1x1 0 0xa00000000 on 0xe00000000 early=0",
        f"launch 0xd00000002 3x1x1 384x1x1 99000 0xa00000000 on 0xe00000000 early={overlap:d}",
        "launch 0xd00000001 1x1x1 32x1x1 0 0xa00000080 on 0xe00000000 early=0",
        "pop",
    ]


def test_a_chain_launches_on_the_stream_of_each_call(capfd):
    functions = driver.load(b"cu\0bin", 1, {"a": 0})
    chain = driver.Chain(functions, [KernelLaunch("a", 1, 32)], 1, overlap=False)
    streams = [0xE00000000, 0xF00000000, 0xE00000000]
    for stream in streams:
        chain.launch(stream, 0xA00000000)
    lines = [line.split() for line in capfd.readouterr().out.splitlines()]
    assert [int(words[-2], 16) for words in lines if words[0] == "launch"] == streams


def test_a_failure_is_named_and_leaves_the_context_as_it_was(capfd):
    with pytest.raises(KernelError, match=r"INVALID_IMAGE \(200\)"):
        driver.load(b"garbage", 0, {"a": 0})
    assert capfd.readouterr().out.splitlines()[-2:] == ["push 0xc00000000", "pop"]
