"""Timings on disk, so that a seed gives the same picture in every process.

Each has a file of its own in the kernel cache. Only a timing that is on disk is ever used.
"""

import contextlib
import json
import math
from pathlib import Path

import torch

from ..runtime import cache as disk
from ..runtime import fingerprint
from ..utils.torch_private import kernel_settings
from .decision import Timing
from .request import Request
from .workload import Target, Workload

BUCKETS_AN_OCTAVE = 4  # so a prompt's length seldom makes a new kind of call
PREFIX = "timing-"
_LOCK_SECONDS = 5


def key(work: Workload, request: Request, target: Target, baseline: str) -> str:
    """The name under which all calls of this kind share a timing, on machines like this one."""
    from ..backends.cuda import calibration  # backends are imported on first use

    sizes = (work.batch * work.heads, work.heads // work.kv_heads, work.queries, work.keys)
    buckets = [round(BUCKETS_AN_OCTAVE * math.log2(size)) for size in sizes]
    mask = work.mask_dtype, work.mask_by_head, work.mask_by_query, work.causal
    kind = buckets, work.head_dim, work.dtype, mask, request.density, request.train
    ours = target.backend, target.precision, fingerprint.sources(), calibration.stored(work.device)
    machine = fingerprint.gpu(work.device) if work.device.type == "cuda" else work.device.type
    theirs = baseline, torch.__version__, kernel_settings()
    return PREFIX + fingerprint.digest(kind, ours, theirs, machine)


def read(key: str, work: Workload) -> Timing | None:
    """The timing of this kind of call, scaled to this one's size."""
    stored = disk.read(key)
    return None if stored is None else Timing(*json.loads(stored)).scaled(work.operations())


def write_if_first(key: str, work: Workload, timing: Timing) -> None:
    """Of several processes that time one kind of call, the first to get here decides for all."""
    from filelock import FileLock

    with contextlib.suppress(OSError), FileLock(disk.directory() / ".timings", _LOCK_SECONDS):
        if disk.read(key) is None:
            disk.write(key, json.dumps(timing.scaled(1 / work.operations())).encode())


def files() -> list[Path]:
    return list(disk.directory().glob(f"{PREFIX}*"))


def delete() -> None:
    for path in files():
        with contextlib.suppress(OSError):
            path.unlink()
