"""The operator `torch.ops.sageattn256.attention`, and the cache of prepared calls behind it."""

import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..core.problem import Launch, Tensors
from . import checks
from .sparse import Sparse

_MAX_PREPARED = 1024
# A launch depends on shapes, strides, types and options alone, so it cannot go stale.
_prepared: dict[Hashable, tuple[Launch | None, tuple[int, ...]]] = {}


def run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    max_queries: int,
    max_keys: int,
    layout: str,
    causal: bool,
    sm_scale: float | None,
    return_lse: bool,
    backend: str | None,
    qk_dtype: str | None,
    pv_dtype: str | None,
    pv_accum_dtype: str | None,
    *sparse_fields: Any,
) -> tuple[Tensor, Tensor | None]:
    """Attend over real tensors. A call like an earlier one skips every check."""
    sparse = Sparse(*sparse_fields) if sparse_fields else None
    block_mask = None if sparse is None else sparse.block_mask
    sequences = None
    if query_starts is not None and key_starts is not None:
        checks.check_ranks(q, k, v, layout)
        sequences = (len(query_starts) - 1, max_queries, max_keys)
        query_starts = _checked_starts("q", query_starts, q, max_queries)
        key_starts = _checked_starts("k", key_starts, k, max_keys)
        if return_lse:  # which packed sequences have for the backward pass alone
            chosen = backends.select(q.device, backend, qk_dtype, pv_dtype, pv_accum_dtype)
            backends.check_backward(*chosen)
    aligned = (q.data_ptr() | k.data_ptr() | v.data_ptr()) % 16 == 0
    shape, dtype, device = q.shape, q.dtype, q.device
    how = (layout, causal, sm_scale, sequences, aligned)
    options = (backend, qk_dtype, pv_dtype, pv_accum_dtype)
    signature = (
        (shape, q.stride(), dtype, device),
        (k.shape, k.stride(), k.dtype, k.device),
        (v.shape, v.stride(), v.dtype, v.device),
        None if mask is None else _form(mask),
        None if block_mask is None else _form(block_mask),
        sparse_fields[1:],
        how,
        options,
    )
    prepared = _prepared.get(signature)
    if prepared is None:
        problem = checks.describe(q, k, v, mask, *how, sparse)
        name, precision = backends.select(device, *options)
        launch = None if problem is None else backends.prepare(name, problem, precision)
        if len(_prepared) >= _MAX_PREPARED:
            _prepared.clear()
        prepared = _prepared[signature] = launch, checks.output_strides(q, layout)

    launch, strides = prepared
    out = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    lse = _empty_lse(q, layout) if return_lse else None
    if launch is None or sequences is not None:  # rows that see no key, or lie in no sequence
        out.zero_()
        if lse is not None:
            lse.fill_(-math.inf)
    if launch is not None:
        launch(Tensors(q, k, v, out, lse, mask, query_starts, key_starts, block_mask))
    if query_starts is not None and key_starts is not None and _is_capturing(q):
        # A replay cannot raise, so it gives NaN in place of the error.
        bad = checks.starts_are_bad(query_starts, len(q), max_queries)
        out.masked_fill_(bad | checks.starts_are_bad(key_starts, len(k), max_keys), math.nan)
    return out, lse


def _form(x: Tensor) -> Hashable:
    return x.shape, x.stride(), x.dtype, x.device


def _is_capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def _empty_lse(q: Tensor, layout: str) -> Tensor:
    return q.new_empty(checks.as_hnd(q, layout).shape[:3], dtype=torch.float32)


def _checked_starts(name: str, starts: Tensor, x: Tensor, longest: int) -> Tensor:
    # A graph capture cannot wait for the values. The kernels clamp them to stay in bounds.
    if not _is_capturing(x):
        checks.check_starts(name, starts.tolist(), len(x), longest)
    return starts.to(x.device, torch.int32).contiguous()


def _implementation(q: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    out, lse = run(q, *rest)  # type: ignore[arg-type]
    return out, q.new_empty(0, dtype=torch.float32) if lse is None else lse


def _fake(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    max_queries: int,
    max_keys: int,
    layout: str,
    causal: bool,
    sm_scale: float | None,
    return_lse: bool,
    *options: object,
) -> tuple[Tensor, Tensor]:
    checks.check_ranks(q, k, v, layout)
    out = q.new_empty_strided(q.shape, checks.output_strides(q, layout))
    return out, _empty_lse(q, layout) if return_lse else q.new_empty(0, dtype=torch.float32)


_NAME = "sageattn256::attention"
# backward.py registers its derivative, which takes these too.
ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? query_starts, Tensor? key_starts, "
    "SymInt max_queries, SymInt max_keys, str layout, bool causal, float? sm_scale, "
    "bool return_lse, str? backend, str? qk_dtype, str? pv_dtype, str? pv_accum_dtype, "
    "Tensor? block_mask=None, int block_q=0, int block_k=0, float? density=None, "
    "SymInt? dense_start=0, SymInt? dense_stop=0"
)
TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
torch.library.define(_NAME, f"({ARGUMENTS}) -> (Tensor, Tensor)", tags=TAGS)
torch.library.impl(_NAME, "default", _implementation)
torch.library.register_fake(_NAME, _fake)
attention = torch.ops.sageattn256.attention.default
