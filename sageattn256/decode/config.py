"""How the work is cut and the kernels are launched."""

import functools
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Config:
    """Tuning knobs. None of them changes a result by more than rounding."""

    tile: int  # tokens per loop iteration, and the unit of work that is shared out: 16, 32 or 64
    buffers: int  # tiles a program keeps in shared memory at head_dim 256; twice as many at 128
    warps: int
    programs_per_sm: int
    merged_splits: int  # KV splits that the merge reads at once
    request_cost: int  # tiles that the planner charges for each request, on top of its own


CONFIG = Config(
    tile=32,
    buffers=2,
    warps=4,
    programs_per_sm=2,
    merged_splits=32,
    request_cost=2,
)


@dataclass(frozen=True)
class Hardware:
    """What the launch needs to know about a device."""

    sm_count: int
    shared_bytes: int  # the most shared memory that one program may ask for
    has_dependent_launch: bool  # a kernel may start up while the one before it ends


@functools.cache
def hardware(device: torch.device) -> Hardware:
    if device.type != "cuda":
        # A CPU's stand-in. Any figures would do, and these cut a plan into a handful of shares.
        return Hardware(sm_count=4, shared_bytes=99 * 1024, has_dependent_launch=False)
    gpu = torch.cuda.get_device_properties(device)
    if gpu.major < 8:
        raise ValueError(
            f"decode needs compute capability 8.0 or later; {gpu.name} has {gpu.major}.{gpu.minor}"
        )
    shared_bytes = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Hardware(gpu.multi_processor_count, shared_bytes, has_dependent_launch=gpu.major >= 9)


def resident_programs(device: torch.device) -> int:
    """How many programs fill the device once."""
    return hardware(device).sm_count * CONFIG.programs_per_sm
