"""The configurations that `calibrate` found fastest on a GPU, in the kernel cache.

They hold for one model of GPU and one state of our sources. A damaged entry counts as none.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict
from functools import cache

import torch

from ...core.problem import Problem
from ...core.recipe import LINEAR, Precision
from ...runtime import cache as disk
from ...runtime import fingerprint
from ..features import features_of
from .configuration import Configuration

TIMED = (Precision(), LINEAR)

Kernel = tuple[int, str]  # a padded head_dim and a softmax
Calibration = dict[Kernel, Configuration]


def applies_to(backend: str, problem: Problem, precision: Precision) -> bool:
    """Whether a call is like the timed ones. Masks and other precisions need other registers."""
    dense = problem.mask is None and problem.block_mask is None and not problem.selects
    return features_of(backend).calibrated and precision in TIMED and dense


@cache
def stored(device: torch.device) -> Calibration:
    """A GPU's calibration. It is read once, so that a running program's results never change."""
    content = disk.read(_key(device)) if _is_gpu(device) else None
    entries = json.loads(content or "[]")
    return {(width, softmax): Configuration(**fields) for width, softmax, fields in entries}


def store(device: torch.device, calibration: Calibration) -> None:
    """Replace what is stored. Raises OSError if the cache does not take it."""
    entries = [(*kernel, asdict(calibration[kernel])) for kernel in sorted(calibration)]
    disk.write(_key(device), json.dumps(entries).encode())
    stored.cache_clear()
    if stored(device) != calibration:
        raise OSError(f"cannot store a calibration in {disk.directory()}; {disk.hint()}")


def spell(kernels: Iterable[Kernel]) -> str:
    return "head_dim " + ", ".join(f"{width} ({softmax})" for width, softmax in kernels)


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def _key(device: torch.device) -> str:
    return f"calibration-{fingerprint.digest(fingerprint.gpu(device), fingerprint.sources())}"
