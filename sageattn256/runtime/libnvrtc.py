"""Finds and loads NVRTC's shared library.

Every CUDA build of torch brings the NVRTC that suits it, so that is the one to use. Depending on a
package for it, or for its bindings, could make pip replace torch, which pins both.
"""

import ctypes
import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import torch

from ..errors import SetupError
from ..utils import hints

_CHOICE = "SAGEATTN256_NVRTC"
if sys.platform == "win32":
    _LIBRARY, _BUILTINS = "nvrtc64_{}0_0.dll", "nvrtc-builtins64_*.dll"
else:
    _LIBRARY, _BUILTINS = "libnvrtc.so.{}", "libnvrtc-builtins.so.*"


@cache
def load() -> ctypes.CDLL:
    causes = []
    for path in _candidates():
        try:
            library = ctypes.CDLL(str(path))
            # NVRTC opens this one by its bare name, which finds it only if it is loaded already.
            for builtins in path.parent.glob(_BUILTINS) if path.is_absolute() else ():
                ctypes.CDLL(str(builtins))
            return library
        except OSError as error:
            causes.append(str(error))
    package = "nvidia-cuda-nvrtc-cu12" if _majors() == ["12"] else "nvidia-cuda-nvrtc"
    install = f"run: {hints.pip('install', package)}"
    raise SetupError(f"NVRTC does not load ({causes[0]}); {hint(install)}")


def hint(usual: str) -> str:
    """The usual advice, unless the user has chosen a library: installing then mends nothing."""
    chosen = os.environ.get(_CHOICE)
    return f"unset {_CHOICE}, or name another file than {chosen!r}" if chosen else usual


def _majors() -> list[str]:
    """NVRTC's major versions to try: torch's, which the driver runs, or any for a CPU build."""
    return [torch.version.cuda.partition(".")[0]] if torch.version.cuda else ["13", "12"]


def _candidates() -> Iterator[Path]:
    if chosen := os.environ.get(_CHOICE):
        if not os.path.isfile(chosen):
            raise SetupError(f"{_CHOICE} must name NVRTC's library file, got {chosen!r}")
        yield Path(chosen).absolute()
        return
    names = [_LIBRARY.format(major) for major in _majors()]
    for folder in _folders():
        yield from (folder.absolute() / name for name in names if (folder / name).is_file())
    yield from map(Path, names)  # wherever the system finds them: conda, and NVIDIA's containers


def _folders() -> Iterator[Path]:
    yield Path(torch.__file__).with_name("lib")  # on Windows
    for entry in sys.path:  # NVIDIA's wheels, which torch depends on under Linux
        for inside in ("cu[0-9]*/lib", "cu[0-9]*/bin/*", "cuda_nvrtc/lib", "cuda_nvrtc/bin"):
            yield from Path(entry, "nvidia").glob(inside)
