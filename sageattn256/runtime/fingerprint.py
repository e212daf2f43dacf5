"""What a stored fact about the kernels depends on: a self-check, a calibration or a timing."""

import hashlib
from functools import cache
from pathlib import Path

import torch

from . import nvrtc

_PACKAGE = Path(__file__).parents[1]
# Beside csrc/, the code that decides what a kernel is, or how it is launched.
KERNEL_CODE = (
    "backends/cuda",
    "backends/triton",
    "backends/features.py",
    "backends/head_groups.py",
    "core/architectures.py",
    "core/problem.py",
    "core/recipe.py",
    "core/sparsity.py",
    "runtime/driver.py",
    "runtime/nvrtc.py",
)


def digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


@cache
def sources() -> str:
    """A hash of everything that shapes a kernel."""
    return digest(nvrtc.sources(), code(*KERNEL_CODE))


@cache
def code(*names: str) -> str:
    """A hash of these modules and folders of the package. A missing one raises."""
    return digest([path.read_bytes() for name in names for path in modules(name)])


def modules(name: str) -> list[Path]:
    """The module of this name, or those in the folder of this name."""
    path = _PACKAGE / name
    found = [path] if path.is_file() else sorted(path.rglob("*.py"))
    if not found:
        raise FileNotFoundError(f"sageattn256's fingerprint covers {path}, which is missing")
    return found


def gpu(device: torch.device) -> str:
    """The GPU's model: the same text for all cards of it."""
    found = torch.cuda.get_device_properties(device)
    return f"{found.name} ({found.major}.{found.minor}, {found.multi_processor_count} SMs)"
