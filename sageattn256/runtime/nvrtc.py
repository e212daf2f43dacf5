"""Compiles csrc/ with NVRTC, which needs neither a GPU nor a toolkit."""

import ctypes
import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ..errors import KernelError, SetupError
from ..utils import hints
from . import cache as disk
from . import libnvrtc

OLDEST = (12, 6)
# The first NVRTC releases with an instruction or a target that OLDEST lacks.
FP16_SUMS_OF_FP8 = (12, 8)  # on mma.sync; wgmma has always had them
_FIRST_WITH_TARGET = {"sm_120": (12, 8)}


class CompileError(KernelError):
    """NVRTC refused a kernel. The message holds its log."""


class OldCompilerError(SetupError):
    """This NVRTC builds other kernels, but predates this one's GPU or one of its instructions."""


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    log: str

    @property
    def spilled_bytes(self) -> int:
        return sum(map(int, re.findall(r"(\d+) bytes spill stores", self.log)))


@cache
def version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
    found = major.value, minor.value
    if found < OLDEST:
        raise SetupError(_too_old(found, OLDEST, "sageattn256"))
    return found


def identity() -> str:
    """NVRTC's version and the user's options. With sources and macros, they decide the SASS."""
    return " ".join(["NVRTC {}.{}".format(*version()), *_users_options()])


def _users_options() -> list[str]:
    return os.environ.get("SAGEATTN256_NVRTC_OPTIONS", "").split()


def require(needed: tuple[int, int], subject: str) -> None:
    """Raise OldCompilerError, which names the subject, if NVRTC is older than that."""
    if version() < needed:
        raise OldCompilerError(_too_old(version(), needed, subject))


def _too_old(found: tuple[int, int], needed: tuple[int, int], subject: str) -> str:
    have, need = ("{}.{}".format(*release) for release in (found, needed))
    hint = libnvrtc.hint(hints.install_torch(f"a torch built for CUDA {need} or later"))
    return f"{subject} needs NVRTC {need}, and this is {have}; {hint}"


@cache
def sources() -> dict[str, bytes]:
    """Every file of csrc/, by the name that includes it."""
    package = Path(__file__).parents[1]
    root = package / "csrc" if (package / "csrc").is_dir() else package.parent / "csrc"
    files = sorted([*root.rglob("*.cu"), *root.rglob("*.cuh")])
    if not files:
        raise FileNotFoundError(f"sageattn256's CUDA sources are missing from {root}")
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in files}


def build(name: str, target: str, defines: Sequence[str]) -> Binary:
    """The cubin of one source file: from the disk cache, or compiled and put there."""
    require(_FIRST_WITH_TARGET.get(target, OLDEST), target)
    options = [f"-arch={target}", "-std=c++17", "-default-device", "--ptxas-options=-v"]
    options += [*(f"-D{define}" for define in defines), *_users_options()]
    key = hashlib.sha256(repr((name, options, version(), sources())).encode()).hexdigest()
    if stored := disk.read(key):
        log, _, cubin = stored.partition(b"\0")
        return Binary(cubin, log.decode())
    disk.refuse_if_frozen(f"build of {name} for this kind of call")
    binary = _compile(name, options)
    disk.write(key, binary.log.encode() + b"\0" + binary.cubin)
    return binary


def _compile(name: str, options: list[str]) -> Binary:
    files, program = sources(), ctypes.c_void_p()
    headers = len(files), _strings(files.values()), _strings(map(str.encode, files))
    _call("nvrtcCreateProgram", ctypes.byref(program), files[name], b"main.cu", *headers)
    try:
        flags = _strings(map(str.encode, options))
        failed = libnvrtc.load().nvrtcCompileProgram(program, len(options), flags)
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if failed:
            raise CompileError(f"{name} does not compile with {' '.join(options)}\n{log}")
        return Binary(_fetch(program, "CUBIN"), log)
    finally:
        _call("nvrtcDestroyProgram", ctypes.byref(program))


def _strings(texts: Iterable[bytes]) -> "ctypes.Array[ctypes.c_char_p]":
    items = list(texts)
    return (ctypes.c_char_p * len(items))(*items)


def _fetch(program: ctypes.c_void_p, part: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"nvrtcGet{part}Size", program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _call(f"nvrtcGet{part}", program, buffer)
    return buffer.raw


def _call(function: str, *arguments: object) -> None:
    if status := getattr(libnvrtc.load(), function)(*arguments):
        raise KernelError(f"{function} failed with status {status}")
