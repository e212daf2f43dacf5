"""Loads cubins and launches their kernels through the CUDA driver's C interface.

ctypes passes a Python integer as a 32-bit int, so every handle, address and size is wrapped.
"""

import ctypes
import sys
from collections.abc import Sequence
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from dataclasses import dataclass
from functools import cache

from ..errors import SetupError
from . import nvrtc

_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_DOWNLOADS = "https://www.nvidia.com/drivers"
_OLDEST_DRIVER = {12: 528 if sys.platform == "win32" else 525, 13: 580}  # by CUDA major version
# From cuda.h.
_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_STREAM_CAPTURE_MODE_RELAXED = 2


class _LaunchAttribute(ctypes.Structure):
    """CUlaunchAttribute. Its value is a union of 64 bytes."""

    _fields_ = (("id", c_int), ("pad", c_int), ("value", c_int * 16))


class _LaunchConfig(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", c_uint),
    )


@cache
def _api() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(_LIBRARY)
    except OSError as problem:
        raise SetupError(
            f"the NVIDIA driver does not load ({problem}); install it from {_DOWNLOADS}"
        ) from problem


def _check(status: int) -> None:
    if status:
        name = ctypes.c_char_p()
        _api().cuGetErrorName(status, byref(name))
        raise RuntimeError(f"the CUDA driver failed with {(name.value or b'').decode()} ({status})")


def version() -> tuple[int, int]:
    """The newest CUDA version that the driver supports."""
    number = c_int()
    _check(_api().cuDriverGetVersion(byref(number)))
    return number.value // 1000, number.value % 1000 // 10


def check_setup() -> None:
    """Raise SetupError unless NVRTC loads and the driver can run what it builds."""
    compiler, driver = nvrtc.version(), version()
    if driver[0] >= compiler[0]:
        return
    release = _OLDEST_DRIVER.get(compiler[0])
    raise SetupError(
        f"the NVIDIA driver supports CUDA {driver[0]}.{driver[1]}, too old for NVRTC "
        f"{compiler[0]}.{compiler[1]}; get {f'release {release} or ' if release else ''}a later "
        f"one from {_DOWNLOADS}"
    )


def ignore_graph_captures() -> None:
    """Let this thread allocate and wait while another thread captures a CUDA graph."""
    _check(_api().cuThreadExchangeStreamCaptureMode(byref(c_int(_STREAM_CAPTURE_MODE_RELAXED))))


@cache
def _context(device: int) -> c_void_p:
    """The primary context, which is the one that torch uses."""
    api, handle, context = _api(), c_int(), c_void_p()
    _check(api.cuInit(0))
    _check(api.cuDeviceGet(byref(handle), device))
    _check(api.cuDevicePrimaryCtxRetain(byref(context), handle))
    return context


def load(cubin: bytes, device: int, kernels: dict[str, int]) -> dict[str, c_void_p]:
    """A cubin's kernels by name, each allowed the given bytes of dynamic shared memory."""
    api, module = _api(), c_void_p()
    functions = {name: c_void_p() for name in kernels}
    _check(api.cuCtxPushCurrent_v2(_context(device)))
    try:
        _check(api.cuModuleLoadData(byref(module), cubin))
        for name, function in functions.items():
            _check(api.cuModuleGetFunction(byref(function), module, name.encode()))
            attribute = _FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _check(api.cuFuncSetAttribute(function, attribute, kernels[name]))
        return functions
    finally:
        api.cuCtxPopCurrent_v2(byref(c_void_p()))


@dataclass(frozen=True)
class Step:
    function: c_void_p
    blocks: int
    threads: int
    shared_bytes: int


class Chain:
    """Kernels that run in order on a stream, with the same arguments.

    With `overlap`, each may start before the previous one ends, and waits for it by itself.
    """

    def __init__(self, steps: Sequence[Step], device: int, overlap: bool) -> None:
        self._api, self._context = _api(), _context(device)
        self._steps, self._overlap = steps, overlap
        self._popped = byref(c_void_p())  # written by the driver, and never read
        self._launches: dict[int, list[tuple[object, c_void_p]]] = {}  # by stream

    def launch(self, stream: int, arguments: int, zero_at: int = 0, zero_words: int = 0) -> None:
        """Clear some words of device memory, then launch. `arguments` is a host void**."""
        api, pointers = self._api, c_void_p(arguments)
        launches = self._launches.get(stream)
        if launches is None:
            launches = self._launches[stream] = self._configure(stream)
        _check(api.cuCtxPushCurrent_v2(self._context))  # whichever device is current, or none
        try:
            if zero_words:
                words = c_void_p(zero_at), 0, c_size_t(zero_words)
                _check(api.cuMemsetD32Async(*words, c_void_p(stream)))
            for config, function in launches:
                _check(api.cuLaunchKernelEx(config, function, pointers, None))
        finally:
            api.cuCtxPopCurrent_v2(self._popped)

    def _configure(self, stream: int) -> list[tuple[object, c_void_p]]:
        early = _LaunchAttribute(_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, value=(1,))
        launches: list[tuple[object, c_void_p]] = []
        for step in self._steps:
            grid, block = (step.blocks, 1, 1), (step.threads, 1, 1)
            config = _LaunchConfig(grid, block, step.shared_bytes, stream)
            if self._overlap and launches:
                config.attributes, config.attribute_count = ctypes.pointer(early), 1
            launches.append((byref(config), step.function))
        return launches
