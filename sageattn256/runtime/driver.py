"""Loads cubins and launches their kernels through the CUDA driver's C interface.

ctypes passes a Python integer as a 32-bit int, so every handle, address and size is wrapped.
"""

import ctypes
import sys
from collections.abc import Iterable, Mapping, Sequence
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from typing import NamedTuple

import torch

from ..errors import KernelError, SetupError
from . import nvrtc

_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_DOWNLOADS = "https://www.nvidia.com/drivers"
_OLDEST_DRIVER = {12: 528 if sys.platform == "win32" else 525, 13: 580}  # by CUDA major version
# From cuda.h.
_ERROR_OUT_OF_MEMORY = 2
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
    except OSError as error:
        raise SetupError(
            f"the NVIDIA driver does not load ({error}); install it from {_DOWNLOADS}"
        ) from error


def _check(status: int) -> None:
    if status:
        name = ctypes.c_char_p()
        _api().cuGetErrorName(status, byref(name))
        kind = torch.OutOfMemoryError if status == _ERROR_OUT_OF_MEMORY else KernelError
        raise kind(f"the CUDA driver failed with {(name.value or b'').decode()} ({status})")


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


def load(cubin: bytes, device: int, kernels: Mapping[str, int]) -> dict[str, c_void_p]:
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


class KernelLaunch(NamedTuple):
    """One kernel with its one-dimensional grid. Its only argument is a params struct."""

    kernel: str
    blocks: int
    threads: int
    shared_bytes: int = 0
    params_offset: int = 0  # in bytes, for a kernel that takes one member of the struct
    may_start_early: bool = True  # see `Chain`


class Chain:
    """Kernels that run in order on a stream, with the same params.

    With `overlap`, they use programmatic dependent launch: each may start before the previous one
    ends, and waits for it by itself.
    """

    def __init__(
        self,
        functions: Mapping[str, c_void_p],
        launches: Sequence[KernelLaunch],
        device: int,
        overlap: bool,
    ) -> None:
        self._api, self._context = _api(), _context(device)
        self._launches = [(functions[launch.kernel], launch) for launch in launches]
        self._overlap = overlap
        self._popped = byref(c_void_p())  # written by the driver, and never read
        self._configured: dict[int, list[tuple[object, c_void_p, int]]] = {}  # by stream

    def launch(
        self, stream: int, params: int, workspace: int = 0, zeroed: Iterable[tuple[int, int]] = ()
    ) -> None:
        """Zero parts of a workspace, given as offsets and counts of 32-bit words, then launch.

        `params` is the host address of the struct, which the driver copies.
        """
        api, configured = self._api, self._configured.get(stream)
        if configured is None:
            configured = self._configured[stream] = self._configure(stream)
        _check(api.cuCtxPushCurrent_v2(self._context))  # whichever device is current, or none
        try:
            for offset, words in zeroed:
                at = c_void_p(workspace + offset)
                _check(api.cuMemsetD32Async(at, 0, c_size_t(words), c_void_p(stream)))
            whole = byref(c_void_p(params))  # the driver takes a list of pointers to arguments
            for config, function, offset in configured:
                arguments = byref(c_void_p(params + offset)) if offset else whole
                _check(api.cuLaunchKernelEx(config, function, arguments, None))
        finally:
            api.cuCtxPopCurrent_v2(self._popped)

    def _configure(self, stream: int) -> list[tuple[object, c_void_p, int]]:
        early = _LaunchAttribute(_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, value=(1,))
        configured: list[tuple[object, c_void_p, int]] = []
        for function, launch in self._launches:
            grid, block = (launch.blocks, 1, 1), (launch.threads, 1, 1)
            config = _LaunchConfig(grid, block, launch.shared_bytes, stream)
            if self._overlap and launch.may_start_early and configured:
                config.attributes, config.attribute_count = ctypes.pointer(early), 1
            configured.append((byref(config), function, launch.params_offset))
        return configured
