"""Loads cubins and launches their kernels through the CUDA driver."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from ..errors import SetupError
from . import nvrtc

_OLDEST_DRIVER = {12: 525, 13: 580}  # that runs cubins of each CUDA major version


@cache
def _api() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as problem:
        raise SetupError(f"cuda-bindings is missing; {nvrtc.install_hint()}") from problem
    return driver


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"the CUDA driver failed with {result[0]!r}")
    return result[-1]


def version() -> tuple[int, int]:
    """The newest CUDA version that the driver supports."""
    api = _api()
    try:
        number = _checked(api.cuDriverGetVersion())
    except (RuntimeError, OSError) as problem:
        raise SetupError(
            "the NVIDIA driver does not load; install it from https://www.nvidia.com/drivers"
        ) from problem
    return number // 1000, number % 1000 // 10


def check_setup() -> None:
    """Raise SetupError unless NVRTC loads and the driver can run what it builds."""
    compiler, driver = nvrtc.version(), version()
    if driver[0] >= compiler[0]:
        return
    release = _OLDEST_DRIVER.get(compiler[0])
    cure = f"update it to release {release} or later" if release else "update it"
    if driver[0] in _OLDEST_DRIVER:
        cure += f", or, {nvrtc.install_hint(driver[0])}"
    raise SetupError(
        f"the NVIDIA driver supports CUDA {driver[0]}.{driver[1]}, too old for NVRTC "
        f"{compiler[0]}.{compiler[1]}; {cure}"
    )


@cache
def _context(device: int) -> Any:
    """The primary context, which is the one that torch uses."""
    api = _api()
    _checked(api.cuInit(0))
    return _checked(api.cuDevicePrimaryCtxRetain(_checked(api.cuDeviceGet(device))))


def load(cubin: bytes, device: int, kernels: dict[str, int]) -> dict[str, Any]:
    """A cubin's kernels by name, each allowed the given bytes of dynamic shared memory."""
    api = _api()
    _checked(api.cuCtxPushCurrent(_context(device)))
    try:
        module = _checked(api.cuModuleLoadData(cubin))
        attribute = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        functions = {}
        for name, shared_bytes in kernels.items():
            functions[name] = _checked(api.cuModuleGetFunction(module, name.encode()))
            _checked(api.cuFuncSetAttribute(functions[name], attribute, shared_bytes))
        return functions
    finally:
        api.cuCtxPopCurrent()


@dataclass(frozen=True)
class Step:
    function: Any
    blocks: int
    threads: int
    shared_bytes: int


class Chain:
    """Kernels that run in order on one stream, with the same arguments.

    With `overlap`, each may start before the previous one ends, and waits for it by itself.
    """

    def __init__(self, steps: Sequence[Step], device: int, stream: int, overlap: bool) -> None:
        api = self._api = _api()
        self._context, self._stream = _context(device), api.CUstream(stream)
        early = api.CUlaunchAttribute()
        early.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        self._launches: list[tuple[Any, Any]] = []
        for step in steps:
            config = api.CUlaunchConfig()
            config.gridDimX, config.gridDimY, config.gridDimZ = step.blocks, 1, 1
            config.blockDimX, config.blockDimY, config.blockDimZ = step.threads, 1, 1
            config.sharedMemBytes, config.hStream = step.shared_bytes, self._stream
            if overlap and self._launches:
                config.attrs, config.numAttrs = [early], 1
            self._launches.append((config, step.function))

    def launch(self, arguments: int, zero_at: int, zero_words: int) -> None:
        """Clear some words of device memory, then launch. `arguments` is a host void**."""
        api = self._api
        _checked(api.cuCtxPushCurrent(self._context))  # whichever device is current, or none
        try:
            if zero_words:
                _checked(api.cuMemsetD32Async(zero_at, 0, zero_words, self._stream))
            for config, function in self._launches:
                _checked(api.cuLaunchKernelEx(config, function, arguments, 0))
        finally:
            api.cuCtxPopCurrent()
