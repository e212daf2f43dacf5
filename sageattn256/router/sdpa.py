"""What torch's `scaled_dot_product_attention` means by its tensors, in `sageattn`'s terms."""

import math

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..utils.torch_private import (
    EXPORTED_TENSORS,
    is_forward_grad_enabled,
    is_in_forward_mode,
    is_in_func_transform,
    kernel_settings,
    trace_time,
)
from ..utils.tracing import is_exporting

Tensors = tuple[Tensor, Tensor, Tensor, Tensor | None]

PLAIN = (Tensor, torch.nn.Parameter)
SUBCLASS = "nested tensor or tensor subclass"
GRADIENTS = "gradients required"


def is_subclass(x: object) -> bool:
    """The tensors that torch.export runs a model on stand for plain ones."""
    return type(x) not in PLAIN and not (type(x) in EXPORTED_TENSORS and is_exporting())


def why_unreadable(tensors: Tensors) -> str | None:
    """Why not even the sizes of these tensors can be relied on, if so."""
    for x in tensors:
        if x is not None and (is_subclass(x) or x.is_nested):
            return SUBCLASS
    return "mismatched shapes" if tensors[0].ndim < 2 or tensors[1].ndim < 2 else None


@trace_time
def only_math_is_enabled() -> bool:
    return not any(kernel_settings()[:3])


def needs_gradients(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    if is_in_forward_mode():
        return True
    return torch.is_grad_enabled() and (
        query.requires_grad
        or key.requires_grad
        or value.requires_grad
        or (mask is not None and mask.requires_grad)
    )


def may_get_gradients() -> bool:
    """Whether autograd is on, or may run this code again with it on.

    Reentrant checkpointing first runs inside an autograd function. That turns forward mode off too,
    which `torch.no_grad` does not. A graph cannot tell the two apart, and may serve either.
    """
    if is_dynamo_compiling() or torch.is_grad_enabled():
        return True
    return not is_forward_grad_enabled() and not torch.is_inference_mode_enabled()


def only_torch_can(tensors: Tensors, dropout_p: float, is_causal: bool, train: bool) -> str | None:
    """The feature of this call that quantized attention lacks, if there is one.

    With `train`, the gradients of Q, K and V are no such feature.
    """
    mask = tensors[3]
    of_mask = mask is not None and mask.requires_grad
    if dropout_p != 0.0:
        return "dropout"
    if is_in_forward_mode() or (
        torch.is_grad_enabled() and (of_mask if train else needs_gradients(*tensors))
    ):
        return GRADIENTS
    if mask is not None and is_causal:
        # Some of torch's kernels combine the two and others refuse, so let it decide.
        return "both a mask and is_causal"
    if is_in_func_transform():
        return "inside a torch.func transform"
    return None


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    kind = device.type
    if kind not in ("cuda", "cpu", "mps", "xpu") or not torch.is_autocast_enabled(kind):
        return None
    return torch.get_autocast_dtype(kind)


def autocast(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensors:
    """The tensors as torch's attention receives them where autocast is on for their device."""
    dtype = autocast_dtype(query.device)
    if dtype is None:
        return query, key, value, mask

    def cast(x: Tensor) -> Tensor:
        return x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x

    return cast(query), cast(key), cast(value), None if mask is None else cast(mask)


def mismatch(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool
) -> str | None:
    """Why these tensors do not go together. torch then broadcasts them, or raises its own error."""
    dtype, device = query.dtype, query.device
    if key.dtype != dtype or value.dtype != dtype:
        return "mixed dtypes"
    if key.device != device or value.device != device:
        return "mixed devices"
    q, k, v = query.shape, key.shape, value.shape
    if len(q) < (3 if enable_gqa else 2) or not _shapes_fit(q, k, v, enable_gqa):
        return "mismatched shapes"
    if query.numel() == 0 or value.numel() == 0:
        return "empty tensors"
    if mask is None:
        return None
    if mask.dtype not in (torch.bool, torch.float32, dtype) or mask.device != device:
        return "mismatched mask"
    m, scores = mask.shape, (*q[:-1], k[-2])
    if not 2 <= len(m) <= len(q):
        return "mismatched mask"
    for axis in range(-len(m), 0):
        if m[axis] != 1 and m[axis] != scores[axis]:
            return "mismatched mask"
    return None


def _shapes_fit(q: torch.Size, k: torch.Size, v: torch.Size, enable_gqa: bool) -> bool:
    # A shortcut for self-attention. In a trace it would tie together lengths that may vary.
    if not is_dynamo_compiling() and q == k == v:
        return True
    rank = len(q)
    if len(k) != rank or len(v) != rank or q[-1] != k[-1] or k[-2] != v[-2]:
        return False
    for axis in range(rank - 2):
        grouped = enable_gqa and axis == rank - 3 and k[axis] > 0 and q[axis] % k[axis] == 0
        if k[axis] != v[axis] or not (k[axis] == q[axis] or k[axis] == 1 or grouped):
            return False
    return True


def shape_4d(shape: tuple[int, ...]) -> tuple[int, int, int, int]:
    """Batch, heads, tokens and head_dim of a tensor with two dimensions or more."""
    heads = shape[-3] if len(shape) > 2 else 1
    return math.prod(shape[:-3]), heads, shape[-2], shape[-1]


def as_4d(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensors:
    """Matching tensors of any rank as (batch, heads, rows, columns), all with Q's batch."""
    if query.ndim == 4 and key.shape[0] == query.shape[0]:
        return query, key, value, mask
    batch = query.shape[:-3] if query.ndim > 3 else (1,)

    def fold(x: Tensor) -> Tensor:
        x = x[(None,) * (len(batch) + 3 - x.ndim)]
        return x.expand(*batch, -1, -1, -1).flatten(0, -4)

    return fold(query), fold(key), fold(value), None if mask is None else fold(mask)
