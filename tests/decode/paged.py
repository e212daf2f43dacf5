"""Paged test problems, and their answers in float64 from the keys as they were before paging."""

import math
from dataclasses import dataclass

import torch

LIMIT = 0.016


@dataclass
class Paged:
    q: torch.Tensor
    k_cache: torch.Tensor
    v_cache: torch.Tensor
    page_table: torch.Tensor
    kv_lengths: torch.Tensor
    keys: list  # a request's (tokens, kv_heads, head_dim)
    values: list

    @property
    def tensors(self):
        return self.q, self.k_cache, self.v_cache, self.page_table, self.kv_lengths

    def expected(self, sm_scale=None, left_out=None):
        """`left_out` maps a request to a slice of tokens that it does not see."""
        _, q_len, heads, head_dim = self.q.shape
        scale = head_dim**-0.5 if sm_scale is None else sm_scale
        out = []
        for request, length in enumerate(self.kv_lengths.clamp(min=0).tolist()):
            k, v = (
                x[request][:length].double().repeat_interleave(heads // x[request].shape[1], 1)
                for x in (self.keys, self.values)
            )
            seen = torch.ones(q_len, len(k), dtype=torch.bool, device=k.device).tril(length - q_len)
            seen[:, (left_out or {}).get(request, slice(0))] = False
            logits = torch.einsum("qhd,thd->hqt", self.q[request].double(), k) * scale
            weights = logits.masked_fill(~seen, -math.inf).softmax(-1).nan_to_num(0.0)
            out.append(torch.einsum("hqt,thd->qhd", weights, v))
        return torch.stack(out)

    def check(self, out, **how):
        assert (out.shape, out.dtype, out.device) == (self.q.shape, self.q.dtype, self.q.device)
        expected = self.expected(**how).flatten(1)
        error = out.double().flatten(1) - expected
        assert error.abs().max().item() <= LIMIT
        # An average over many keys is small enough to meet LIMIT even with a tile missing.
        assert (error.norm(dim=1) <= 0.01 * expected.norm(dim=1)).all()


def paged(
    lengths,
    *,
    q_len=1,
    kv_heads=2,
    group=1,
    head_dim=128,
    page_size=16,
    layout="NHD",
    dtype=torch.float16,
    device="cpu",
    offset=0.0,
):
    """Pages are shuffled. Unused slots and pages hold NaN, and unused table entries point there."""

    def random(*shape, mean=0.0):
        # Clamped because from 4 up, rounding the answer to bfloat16 takes all of LIMIT by itself.
        return (torch.randn(*shape, device=device) + mean).clamp(-3.9, 3.9).to(dtype)

    counts = [math.ceil(length / page_size) for length in lengths]
    spare, *order = torch.randperm(sum(counts) + 1).tolist()
    table = torch.full((len(lengths), max(counts) + 1), spare, dtype=torch.int32)
    for row, count in zip(table, counts, strict=True):
        row[:count] = torch.tensor([order.pop() for _ in range(count)])
    table = table.to(device)

    def scatter(dense):
        shape = (sum(counts) + 1, page_size, kv_heads, head_dim)
        cache = torch.full(shape, math.nan, dtype=dtype, device=device)
        for row, request in zip(table, dense, strict=True):
            tokens = torch.arange(len(request), device=device)
            cache[row[tokens // page_size], tokens % page_size] = request
        return cache if layout == "NHD" else cache.transpose(1, 2).contiguous()

    keys, values = (
        [random(length, kv_heads, head_dim, mean=offset) for length in lengths] for _ in "kv"
    )
    q = random(len(lengths), q_len, kv_heads * group, head_dim)
    kv_lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
    return Paged(q, scatter(keys), scatter(values), table, kv_lengths, keys, values)
