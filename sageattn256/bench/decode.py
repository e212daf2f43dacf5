"""Paged decode on ragged caches, as a share of the device's copy bandwidth."""

import contextlib
import functools
import importlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from ..decode import decode_attention, plan_decode
from ..utils.table import render
from .contenders import flash3_module
from .timing import Timeable, interleaved

HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE = 16, 4, 256, 64
DTYPE = torch.bfloat16
TOKEN_BYTES = 2 * KV_HEADS * HEAD_DIM * DTYPE.itemsize
K = 1024
CASES = {
    "64 x 512": [512] * 64,
    "64 x 4K": [4 * K] * 64,
    "32 x 128 + 32 x 4K": [128] * 32 + [4 * K] * 32,
    "16K + 15 x 64": [16 * K] + [64] * 15,
    "64K + 7 x 4K": [64 * K] + [4 * K] * 7,
    "64K + 15 x 4K": [64 * K] + [4 * K] * 15,
    "64K + 31 x 4K": [64 * K] + [4 * K] * 31,
    "128K + 31 x 4K": [128 * K] + [4 * K] * 31,
    "2 x 32K + 30 x 4K": [32 * K] * 2 + [4 * K] * 30,
}
# A graph holds this many calls, as a model's step would, so that launching it costs little.
CALLS = 12
# The calls take turns on copies of a case ("layers") that add up to this, so that none finds its
# keys still in the L2 cache.
ROTATED_BYTES = 512 * 2**20
COPY_BYTES = 2**30
COLUMNS = {"dynamic": "Dynamic", "static": "Static", "fa3": "FA3, contiguous"}


@dataclass(frozen=True)
class PagedBatch:
    q: torch.Tensor
    k_cache: torch.Tensor
    v_cache: torch.Tensor
    page_tables: list[torch.Tensor]  # one per layer, each with pages of its own
    kv_lengths: torch.Tensor

    def arguments(self, layer: int) -> tuple[torch.Tensor, ...]:
        return self.q, self.k_cache, self.v_cache, self.page_tables[layer], self.kv_lengths


def paged_batch(lengths: Sequence[int], layers: int, device: torch.device) -> PagedBatch:
    """Random queries and caches, with every layer's pages shuffled through one pool."""
    counts = [math.ceil(length / PAGE_SIZE) for length in lengths]
    order = torch.randperm(layers * sum(counts), dtype=torch.int32).view(layers, -1)
    tables = [torch.nn.utils.rnn.pad_sequence(list(pages.split(counts)), True) for pages in order]
    random = functools.partial(torch.randn, dtype=DTYPE, device=device)
    return PagedBatch(
        random(len(lengths), 1, HEADS, HEAD_DIM),
        random(order.numel(), PAGE_SIZE, KV_HEADS, HEAD_DIM),
        random(order.numel(), PAGE_SIZE, KV_HEADS, HEAD_DIM),
        [table.to(device) for table in tables],
        torch.tensor(lengths, dtype=torch.int32, device=device),
    )


def captured(layers: Sequence[Timeable]) -> Timeable:
    """The replay of a CUDA graph of `CALLS` calls. Keep `layers` alive: they own its inputs."""
    layers[0]()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for layer in itertools.islice(itertools.cycle(layers), CALLS):
            layer()
    return graph.replay


def flash_attention_3() -> ModuleType | None:
    if name := flash3_module():
        with contextlib.suppress(ImportError):
            return importlib.import_module(name)
    return None


def fa3_layers(fa3: ModuleType, work: PagedBatch) -> list[Timeable]:
    """FlashAttention-3 on the same keys in padded, unpaged caches, its schedule prebuilt too."""
    batch, longest = len(work.q), work.page_tables[0].shape[1] * PAGE_SIZE
    schedule = fa3.get_scheduler_metadata(
        batch, 1, longest, HEADS, KV_HEADS, HEAD_DIM, work.kv_lengths, DTYPE
    )
    return [
        functools.partial(
            fa3.flash_attn_with_kvcache,
            work.q,
            *(cache[table].flatten(1, 2) for cache in (work.k_cache, work.v_cache)),
            cache_seqlens=work.kv_lengths,
            scheduler_metadata=schedule,
        )
        for table in work.page_tables
    ]


def contenders(work: PagedBatch) -> dict[str, list[Timeable]]:
    """For each column of the table, one call per layer."""
    plan = plan_decode(work.kv_lengths, KV_HEADS)
    layers = [work.arguments(layer) for layer in range(len(work.page_tables))]
    calls: dict[str, list[Timeable]] = {
        "dynamic": [functools.partial(decode_attention, *a, plan=plan) for a in layers],
        "static": [functools.partial(decode_attention, *a, schedule="static") for a in layers],
    }
    if fa3 := flash_attention_3():
        # The padded caches take up to 17 GB. A GPU without that to spare gets an empty cell.
        with contextlib.suppress(torch.OutOfMemoryError):
            calls["fa3"] = fa3_layers(fa3, work)
    return calls


def measure_case(name: str, device: torch.device) -> dict[str, Any]:
    cache_bytes = sum(CASES[name]) * TOKEN_BYTES
    work = paged_batch(CASES[name], math.ceil(ROTATED_BYTES / cache_bytes), device)
    calls = contenders(work)
    graphs = {column: captured(layers) for column, layers in calls.items()}
    source = torch.randn(COPY_BYTES // 4, dtype=torch.float32, device=device)
    copy = functools.partial(torch.empty_like(source).copy_, source)

    times = interleaved({"copy": copy, **graphs}, device)
    copy_gb_s = 2 * COPY_BYTES / times.pop("copy") / 1e6
    call_us = {column: 1e3 * ms / CALLS for column, ms in times.items()}
    return {
        "case": name,
        "cache_bytes": cache_bytes,
        "copy_gb_s": copy_gb_s,
        "us": call_us,
        "share_of_copy": {c: cache_bytes / us / 1e3 / copy_gb_s for c, us in call_us.items()},
    }


def measure(device: torch.device) -> list[dict[str, Any]]:
    """One row per case. The copy is timed beside each case, so that both see the same clocks."""
    with torch.cuda.device(device):
        return [measure_case(name, device) for name in CASES]


def report(rows: list[dict[str, Any]]) -> str:
    columns = [column for column in COLUMNS if any(column in row["us"] for row in rows)]

    def cell(row: dict[str, Any], column: str) -> str | None:
        if column not in row["us"]:
            return None
        return f"{row['us'][column]:.1f} us, {row['share_of_copy'][column]:.1%}"

    table = render(
        ["KV lengths", "Cache MB", "Copy GB/s", *(COLUMNS[column] for column in columns)],
        [
            [row["case"], f"{row['cache_bytes'] / 1e6:.0f}", f"{row['copy_gb_s']:.0f}"]
            + [cell(row, column) for column in columns]
            for row in rows
        ],
    )
    return (
        f"Paged decode: bf16, {HEADS} query heads, {KV_HEADS} KV heads, head_dim {HEAD_DIM}, "
        f"q_len 1, shuffled pages of {PAGE_SIZE}, in a CUDA graph with the plan prebuilt.\n"
        "Time a call, and cache bytes read a second as a share of a copy's (read plus written).\n\n"
        + table
    )
