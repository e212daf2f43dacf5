"""Compiles csrc/ with NVRTC, which needs neither a GPU nor a toolkit."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ..errors import SetupError
from . import cache as disk

OLDEST = (12, 8)  # the first with sm_120, and with fp16 accumulators for FP8 mma.sync


class CompileError(RuntimeError):
    """NVRTC refused a kernel. The message holds its log."""


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    log: str

    @property
    def spilled_bytes(self) -> int:
        return sum(map(int, re.findall(r"(\d+) bytes spill stores", self.log)))


def install_hint(major: int | None = None) -> str:
    """How to get NVRTC and its bindings for a major version of CUDA, by default torch's."""
    major = major or (12 if (torch.version.cuda or "").startswith("12") else 13)
    return f'in sageattn256\'s folder, run: pip install --upgrade ".[cu{major}]"'


@cache
def _library() -> tuple[Any, tuple[int, int]]:
    try:
        from cuda.bindings import nvrtc

        major, minor = _checked(nvrtc.nvrtcVersion())
    except (ImportError, RuntimeError, OSError) as problem:
        cause = str(problem).partition("\n")[0]
        raise SetupError(f"NVRTC does not load ({cause}); {install_hint()}") from problem
    if (major, minor) < OLDEST:
        raise SetupError(
            f"NVRTC {major}.{minor} is older than {OLDEST[0]}.{OLDEST[1]}; "
            f"use a torch built for that CUDA or a later one, then, {install_hint()}"
        )
    return nvrtc, (major, minor)


def version() -> tuple[int, int]:
    return _library()[1]


@cache
def sources() -> dict[str, bytes]:
    """Every file of csrc/, by the name that includes it."""
    package = Path(__file__).parents[1]
    root = package / "csrc" if (package / "csrc").is_dir() else package.parent / "csrc"
    files = sorted([*root.rglob("*.cu"), *root.rglob("*.cuh")])
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in files}


def build(name: str, target: str, defines: Sequence[str]) -> Binary:
    """The cubin of one source file: from the disk cache, or compiled and put there."""
    options = [f"-arch={target}", "-std=c++17", "-default-device", "--ptxas-options=-v"]
    options += [f"-D{define}" for define in defines]
    key = hashlib.sha256(repr((name, options, version(), sources())).encode()).hexdigest()
    if stored := disk.read(key):
        log, _, cubin = stored.partition(b"\0")
        return Binary(cubin, log.decode())
    binary = _compile(name, options)
    disk.write(key, binary.log.encode() + b"\0" + binary.cubin)
    return binary


def _compile(name: str, options: list[str]) -> Binary:
    nvrtc, files = _library()[0], sources()
    names = [file.encode() for file in files]
    (program,) = _checked(
        nvrtc.nvrtcCreateProgram(files[name], b"main.cu", len(files), [*files.values()], names)
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        text = log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise CompileError(f"{name} does not compile with {' '.join(options)}\n{text}")
        return Binary(_fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), text)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, size: Any, get: Any) -> bytes:
    buffer = bytearray(*_checked(size(program)))
    _checked(get(program, buffer))
    return bytes(buffer)


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise RuntimeError(f"NVRTC failed with {result[0]!r}")
    return result[1:]
