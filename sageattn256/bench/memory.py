"""The memory that a call takes."""

from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile

from .contenders import BoundAttention, InPlace


def peak_bytes(attend: BoundAttention, device: torch.device) -> int | None:
    """The most memory that a call holds at once above its inputs, with its output.

    None without a GPU, whose allocator keeps the count.
    """
    if device.type != "cuda":
        return None
    if isinstance(attend, InPlace):
        attend.reset()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    attend()
    return torch.cuda.max_memory_allocated(device) - before


def extra_bytes(attend: BoundAttention, device: torch.device) -> int:
    """The most memory that a call holds at once, beyond its output."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        out = attend()
        # The output is still held, so this leaves out the allocator's rounding of it too.
        return torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        out = attend()
    events = profiler.profiler.kineto_results.events()  # type: ignore[union-attr]
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return max(accumulate(size for _, size in changes)) - out.nbytes
