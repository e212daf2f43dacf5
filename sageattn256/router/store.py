"""Timings on disk, so that a seed gives the same picture in every process.

Each has a file of its own in the kernel cache. A damaged or unwritable one only costs a new timing.
"""

import contextlib
import json
import math
from pathlib import Path

import torch

from ..runtime import cache as disk
from ..runtime import fingerprint
from .call import Call, Request, Target
from .decision import Timing

BUCKETS_AN_OCTAVE = 4  # so a prompt's length seldom makes a new kind of call
_MOST_KEPT = 1024
PREFIX = "timing-"

# This process's timings, for a store that cannot be written. All are for one operation.
_kept: dict[str, Timing] = {}


def key(call: Call, request: Request, target: Target, rival: str) -> str:
    """The name under which all calls of this kind share a timing, on machines like this one."""
    from ..backends.cuda import calibration  # backends are imported on first use

    sizes = (call.batch * call.heads, call.heads // call.kv_heads, call.queries, call.keys)
    buckets = [round(BUCKETS_AN_OCTAVE * math.log2(size)) for size in sizes]
    kind = (
        buckets,
        call.head_dim,
        call.dtype,
        call.mask,
        call.causal,
        request.density,
        request.train,
    )
    ours = target.backend, target.precision, fingerprint.sources(), calibration.stored(call.device)
    return PREFIX + fingerprint.digest(kind, ours, rival, _machine(call.device))


def read(key: str, call: Call) -> Timing | None:
    """The timing of this kind of call, scaled to this one's size."""
    timing = _kept.get(key)
    if timing is None and (stored := disk.read(key)) is not None:
        timing = _keep(key, Timing(*json.loads(stored)))
    return None if timing is None else timing.scaled(call.operations())


def write(key: str, call: Call, timing: Timing) -> None:
    timing = _keep(key, timing.scaled(1 / call.operations()))
    disk.write(key, json.dumps(timing).encode())


def files() -> list[Path]:
    return list(disk.directory().glob(f"{PREFIX}*"))


def forget(on_disk: bool) -> None:
    _kept.clear()
    for path in files() if on_disk else ():
        with contextlib.suppress(OSError):
            path.unlink()


def _keep(key: str, timing: Timing) -> Timing:
    if len(_kept) >= _MOST_KEPT:
        _kept.clear()
    _kept[key] = timing
    return timing


def _machine(device: torch.device) -> tuple[object, ...]:
    cuda = torch.backends.cuda
    kernels = (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled())
    name = fingerprint.gpu(device) if device.type == "cuda" else device.type
    return name, torch.__version__, kernels
