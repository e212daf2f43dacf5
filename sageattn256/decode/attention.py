"""The public functions of paged decode."""

from types import ModuleType

import torch

from ..errors import SetupError
from ..utils import hints
from . import arguments, reference
from .plan import DecodePlan, empty_plan


def _implementation(device: torch.device) -> ModuleType:
    if device.type != "cuda":
        return reference
    try:
        from . import launch
    except ModuleNotFoundError as error:
        raise SetupError(
            f"decode on a GPU needs Triton ({error}). Run: {hints.install_triton()}"
        ) from error
    return launch


def plan_decode(
    kv_lengths: torch.Tensor, kv_heads: int, *, out: DecodePlan | None = None
) -> DecodePlan:
    """Cut one step's work into equal shares, for every layer with `kv_heads` KV heads to use.

    On a GPU this is one small kernel and no synchronisation, so it can be captured in a CUDA
    graph. `out` is an earlier plan to rewrite in place, such as one that a graph has captured.
    """
    arguments.check_lengths(kv_lengths)
    arguments.check_kv_heads(kv_heads)
    if out is None:
        out = empty_plan(len(kv_lengths), kv_heads, kv_lengths.device)
    else:
        arguments.check_plan("out", out, kv_lengths, kv_heads)
    if len(kv_lengths) > 0:
        with torch.cuda.device_of(kv_lengths):
            _implementation(kv_lengths.device).fill_plan(out, kv_lengths.contiguous())
    return out


def decode_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor,
    kv_lengths: torch.Tensor,
    *,
    tensor_layout: str = "NHD",
    sm_scale: float | None = None,
    schedule: str = "dynamic",
    plan: DecodePlan | None = None,
) -> torch.Tensor:
    """Attend from each request's newest tokens to its paged cache, in 16 bits and unquantized.

    Args:
        q: (batch, q_len, heads, head_dim), float16 or bfloat16, with head_dim 128 or 256.
        k_cache: (pages, page_size, kv_heads, head_dim) for "NHD", or (pages, kv_heads,
            page_size, head_dim) for "HND", with pages of 16, 32 or 64 tokens.
        v_cache: like `k_cache`.
        page_table: int32 (batch, pages a request). Tokens on a page that is not in the cache, or
            past the end of the row, are left out.
        kv_lengths: int32 (batch,), counting the new tokens, which are already in the cache.
            Query `i` sees the keys up to and including `kv_length - q_len + i`.
        tensor_layout: the layout of the caches; `q` has only one.
        sm_scale: the factor on the logits, by default `head_dim ** -0.5`.
        schedule: "dynamic" gives every block an equal share of all tokens. "static" cuts every
            request into the same number of splits.
        plan: `plan_decode`'s result for these lengths; the dynamic schedule builds one if needed.

    Returns:
        A contiguous tensor of `q`'s shape and dtype. A query that sees no key gives zeros, and a
        request that has outgrown `plan` gives NaN.
    """
    k_cache, v_cache = arguments.nhd_caches(k_cache, v_cache, tensor_layout)
    arguments.check_tensors(q, k_cache, v_cache, page_table, kv_lengths)
    kv_heads = k_cache.shape[2]
    arguments.check_schedule(schedule, plan, kv_lengths, kv_heads)
    scale = arguments.softmax_scale(sm_scale, q.shape[-1])
    if q.numel() == 0:
        return q.new_empty(q.shape)

    q, page_table, kv_lengths = (
        tensor if tensor.stride(-1) == 1 else tensor.contiguous()
        for tensor in (q, page_table, kv_lengths)
    )
    if schedule == "dynamic" and plan is None:
        plan = plan_decode(kv_lengths, kv_heads)
    with torch.cuda.device_of(q):
        attend = _implementation(q.device).attend
        return attend(q, k_cache, v_cache, page_table, kv_lengths, scale, plan)
