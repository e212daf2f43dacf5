"""Checks of decode's arguments. None reads a tensor's contents, which would synchronise."""

import math
from numbers import Real

import torch

from .plan import DecodePlan

DTYPES = (torch.float16, torch.bfloat16)
HEAD_DIMS = (128, 256)
PAGE_SIZES = (16, 32, 64)
CACHE_AXES = {
    "NHD": ("pages", "page_size", "kv_heads", "head_dim"),
    "HND": ("pages", "kv_heads", "page_size", "head_dim"),
}


def _check_tensor(
    name: str, tensor: object, axes: tuple[str, ...], dtypes: tuple[torch.dtype, ...]
) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dim() != len(axes):
        raise ValueError(f"{name} must be ({', '.join(axes)}), got shape {tuple(tensor.shape)}")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires grad, but decode has no backward; use torch.no_grad()")


def nhd_caches(
    k_cache: torch.Tensor, v_cache: torch.Tensor, tensor_layout: str
) -> tuple[torch.Tensor, torch.Tensor]:
    """Check both caches, and view them as (pages, page_size, kv_heads, head_dim)."""
    if tensor_layout not in ("NHD", "HND"):
        raise ValueError(f"tensor_layout must be 'NHD' or 'HND', got {tensor_layout!r}")
    axes = CACHE_AXES[tensor_layout]
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        _check_tensor(name, cache, axes, DTYPES)
        # Copying a whole cache on the quiet would cost more than the attention.
        if cache.stride(-1) != 1:
            raise ValueError(f"{name} must be contiguous in head_dim, got strides {cache.stride()}")
    shape = tuple(k_cache.shape)
    if v_cache.shape != shape:
        raise ValueError(f"k_cache has shape {shape}, but v_cache has {tuple(v_cache.shape)}")
    if (page_size := shape[axes.index("page_size")]) not in PAGE_SIZES:
        raise ValueError(
            f"page_size must be one of {PAGE_SIZES}, got {page_size}: with "
            f"tensor_layout={tensor_layout!r} the caches' shape {shape} is ({', '.join(axes)})"
        )
    if tensor_layout == "HND":
        return k_cache.transpose(1, 2), v_cache.transpose(1, 2)
    return k_cache, v_cache


def check_lengths(kv_lengths: torch.Tensor) -> None:
    _check_tensor("kv_lengths", kv_lengths, ("batch",), (torch.int32,))


def check_kv_heads(kv_heads: int) -> None:
    if not isinstance(kv_heads, int) or kv_heads < 1:
        raise ValueError(f"kv_heads must be a positive integer, got {kv_heads!r}")


def check_tensors(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor,
    kv_lengths: torch.Tensor,
) -> None:
    """Check that the tensors agree with each other. The caches come from `nhd_caches`."""
    _check_tensor("q", q, ("batch", "q_len", "heads", "head_dim"), DTYPES)
    _check_tensor("page_table", page_table, ("batch", "pages a request"), (torch.int32,))
    check_lengths(kv_lengths)
    caches = {"k_cache": k_cache, "v_cache": v_cache}
    per_request = {"page_table": page_table, "kv_lengths": kv_lengths}
    for name, tensor in (caches | per_request).items():
        if tensor.device != q.device:
            raise ValueError(f"q is on {q.device}, but {name} is on {tensor.device}")
    for name, tensor in caches.items():
        if tensor.dtype != q.dtype:
            raise ValueError(f"q is {q.dtype}, but {name} is {tensor.dtype}")

    batch, _, heads, head_dim = q.shape
    for name, tensor in per_request.items():
        if len(tensor) != batch:
            raise ValueError(f"q has a batch of {batch}, but {name} has {len(tensor)}")
    if head_dim not in HEAD_DIMS:
        raise ValueError(f"head_dim must be one of {HEAD_DIMS}, got {head_dim}")
    if k_cache.shape[3] != head_dim:
        raise ValueError(f"q has head_dim {head_dim}, but the caches have {k_cache.shape[3]}")
    kv_heads = k_cache.shape[2]
    check_kv_heads(kv_heads)
    if heads % kv_heads:
        raise ValueError(f"q's {heads} heads are no multiple of the caches' {kv_heads} KV heads")


def check_plan(name: str, plan: object, kv_lengths: torch.Tensor, kv_heads: int) -> None:
    if not isinstance(plan, DecodePlan):
        raise TypeError(f"{name} must come from plan_decode, got {type(plan).__name__}")
    for what, planned, given in (
        ("batch", len(plan.request_map), len(kv_lengths)),
        ("kv_heads", plan.kv_heads, kv_heads),
        ("device", plan.request_map.device, kv_lengths.device),
    ):
        if planned != given:
            raise ValueError(f"{name} was made for {what} {planned}, but this call has {given}")


def check_schedule(schedule: str, plan: object, kv_lengths: torch.Tensor, kv_heads: int) -> None:
    if schedule not in ("dynamic", "static"):
        raise ValueError(f"schedule must be 'dynamic' or 'static', got {schedule!r}")
    if plan is None:
        return
    if schedule == "static":
        raise ValueError("schedule='static' takes no plan; leave it out or use schedule='dynamic'")
    check_plan("plan", plan, kv_lengths, kv_heads)


def softmax_scale(sm_scale: float | None, head_dim: int) -> float:
    if sm_scale is None:
        return head_dim**-0.5
    if not isinstance(sm_scale, Real) or not math.isfinite(sm_scale):
        raise ValueError(f"sm_scale must be a finite number, got {sm_scale!r}")
    return float(sm_scale)
