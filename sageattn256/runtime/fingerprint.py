"""What a stored verdict about the kernels depends on: a self-check, a calibration or a timing."""

import hashlib
from functools import cache
from pathlib import Path

import torch

from . import nvrtc


def digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


@cache
def sources() -> str:
    """A hash of everything that makes our kernels and plans their launches."""
    package = Path(__file__).parents[1]
    patterns = ("core/*.py", "backends/**/*.py", "runtime/*.py")
    paths = sorted(path for pattern in patterns for path in package.glob(pattern))
    return digest(nvrtc.sources(), [path.read_bytes() for path in paths])


def gpu(device: torch.device) -> str:
    """The same for all cards of one model."""
    found = torch.cuda.get_device_properties(device)
    return f"{found.name} ({found.major}.{found.minor}, {found.multi_processor_count} SMs)"
