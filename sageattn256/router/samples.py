"""The tensors on which a call is timed: seeded Gaussian ones, of its sizes and strides.

Our kernels' speed depends on the values: huge logits take a 16-bit path, and a sparse call chooses
its tiles. A timing answers for every layer of its size, so it must not depend on one layer's data.
"""

import math

import torch
from torch import Tensor

from . import sdpa
from .workload import Workload

# A larger call is timed on some of its heads. They keep every multiprocessor busy for many waves,
# since a mostly idle last wave would favour whichever kernel splits its keys.
MOST_OPERATIONS = 2 * 10**12
MOST_BYTES = 2**26  # of each tensor
QUERIES_A_PROCESSOR = 2048


def placeholders(work: Workload) -> sdpa.Tensors:
    """For a call that is being traced: Q, K and V without data in NHD memory, and a full mask."""

    def empty(heads: int, tokens: int) -> Tensor:
        size = work.batch, tokens, heads, work.head_dim
        return torch.empty(size, dtype=work.dtype, device="meta").transpose(1, 2)

    key, mask = empty(work.kv_heads, work.keys), None
    if work.mask_dtype is not None:
        rows = work.queries if work.mask_by_query else 1
        mask = torch.ones(1, 1, rows, work.keys, dtype=work.mask_dtype, device=work.device)
    return empty(work.heads, work.queries), key, key, mask


def gaussian_like(work: Workload, tensors: sdpa.Tensors) -> sdpa.Tensors:
    """New Q, K and V like these 4-D ones, or like some of their heads. The mask stays the same."""
    q, k, v, mask = tensors
    batch, kv_heads = _batch_and_kv_heads(work)
    heads = kv_heads * work.heads // work.kv_heads
    generator = torch.Generator(work.device).manual_seed(0)  # the program's own is not disturbed

    def normal(x: Tensor) -> Tensor:
        strides = x.stride()
        span = 1 + sum((size - 1) * step for size, step in zip(x.shape, strides, strict=True))
        if span * x.element_size() > MOST_BYTES:  # the same order of axes, without the gaps
            strides, span = torch.empty_like(x, device="meta").stride(), x.numel()
        values = torch.randn(span, generator=generator, dtype=x.dtype, device=work.device)
        return values.as_strided(x.shape, strides)

    if mask is not None:
        mask = mask[(None,) * (4 - mask.ndim)][:batch, :heads]
    parts = q[:batch, :heads], k[:batch, :kv_heads], v[:batch, :kv_heads]
    return normal(parts[0]), normal(parts[1]), normal(parts[2]), mask


def _batch_and_kv_heads(work: Workload) -> tuple[int, int]:
    processors = 1
    if work.device.type == "cuda":
        processors = torch.cuda.get_device_properties(work.device).multi_processor_count
    queries = work.batch * work.heads * work.queries
    rows = max(queries, work.batch * work.kv_heads * work.keys)
    affordable = min(
        MOST_OPERATIONS / work.operations(),
        MOST_BYTES / (rows * work.head_dim * work.dtype.itemsize),
    )
    share = max(affordable, QUERIES_A_PROCESSOR * processors / queries)
    planes = math.ceil(share * work.batch * work.kv_heads)
    return min(math.ceil(planes / work.kv_heads), work.batch), min(planes, work.kv_heads)
