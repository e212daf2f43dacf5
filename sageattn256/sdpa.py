"""What torch's `scaled_dot_product_attention` means by its tensors, in `sageattn`'s terms."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PLAIN = (Tensor, torch.nn.Parameter)


def needs_gradients(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    if forward_ad._current_level >= 0:
        return True
    return torch.is_grad_enabled() and (
        query.requires_grad
        or key.requires_grad
        or value.requires_grad
        or (mask is not None and mask.requires_grad)
    )


def only_torch_can(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
) -> str | None:
    """The feature of this call that quantized attention lacks, if there is one."""
    if dropout_p != 0:
        return "dropout"
    if needs_gradients(query, key, value, mask):
        return "gradients required"
    if mask is not None and is_causal:
        # Some of torch's kernels combine the two and others refuse, so let it decide.
        return "both a mask and is_causal"
    for x in (query, key, value) if mask is None else (query, key, value, mask):
        if type(x) not in _PLAIN or x.is_nested:
            return "nested tensor or tensor subclass"
    if torch._C._are_functorch_transforms_active():
        return "inside a torch.func transform"
    return None


def autocast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x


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
    rank = len(q)
    if len(k) != rank or len(v) != rank or rank < (3 if enable_gqa else 2) or q[-1] != k[-1]:
        return "mismatched shapes"
    for axis in range(rank - 1):
        if k[axis] != v[axis]:
            return "mismatched shapes"
        if axis == rank - 2 or k[axis] == q[axis] or k[axis] == 1:
            continue
        if not (enable_gqa and axis == rank - 3 and k[axis] > 0 and q[axis] % k[axis] == 0):
            return "mismatched shapes"
    if query.numel() == 0 or value.numel() == 0:
        return "empty tensors"
    if mask is None:
        return None
    if mask.dtype not in (torch.bool, torch.float32, dtype) or mask.device != device:
        return "mismatched mask"
    m, scores = mask.shape, (*q[:-1], k[-2])
    if not 2 <= len(m) <= rank:
        return "mismatched mask"
    for axis in range(-len(m), 0):
        if m[axis] != 1 and m[axis] != scores[axis]:
            return "mismatched mask"
    return None


def as_4d(x: Tensor, query: Tensor) -> Tensor:
    """`x` as (batch, heads, rows, columns), with the batch that all of `query`'s make together."""
    if query.ndim <= 4:
        x = x[(None,) * (4 - x.ndim)] if x.ndim < 4 else x
        return x.expand(query.shape[0], -1, -1, -1) if query.ndim == 4 else x
    x = x[(None,) * (query.ndim - x.ndim)]
    return x.expand(*query.shape[:-3], -1, -1, -1).flatten(0, -4)
