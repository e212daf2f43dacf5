"""The router for calls that were written for another library's attention, and not for torch's.

All tensors here are 4-D and HND. K and V may have fewer heads than Q.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..ops.checks import check_tensors
from ..utils.torch_private import is_any_autocast_enabled, torch_attention
from ..utils.tracing import replaced
from . import function, scope, sdpa
from .decision import Route
from .dispatch import attend, conclude, outcome_of
from .measure import TORCH, Baseline
from .request import Caller, Request
from .workload import torch_has_flash


def routed(
    own: Caller,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Attention in Q's dtype, quantized or torch's. `own` asks where no patch or `enable` does."""
    if is_any_autocast_enabled() and _autocast_only_harms(q):
        with torch.autocast(q.device.type, enabled=False):
            return routed(own, q, k, v, mask, dropout_p, causal, scale)
    *tensors, mask = _as_torch_takes(q, k, v, mask)
    if causal and mask is not None:  # torch takes only one of the two
        mask, causal = hiding(mask, _causal_mask(q, k)), False
    named = {"attn_mask": mask, "dropout_p": dropout_p, "is_causal": causal, "scale": scale}
    exact: function.Attention = torch_attention
    baseline = TORCH
    if q.shape[1] != k.shape[1]:
        if k.shape[1] == 0 or q.shape[1] % k.shape[1]:
            check_tensors(q, k, v, None)  # it raises, where torch might broadcast
        exact, baseline, named["enable_gqa"] = _fused_by_torch, _FUSED, True
    elif mask is not None and mask.dtype not in (torch.bool, q.dtype):
        exact, baseline = _fused_by_torch, _FUSED
    out = function.take(own, exact, exact, baseline, tensors, named)
    return out if out.dtype == q.dtype else out.to(q.dtype)


def with_lse(
    own: Caller,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
) -> Any:
    """The output and the log-sum-exp, or None. torch's function has no LSE, so nothing is timed."""
    caller = function.merged(scope.claim_call()[0], own)
    train = sdpa.needs_gradients(q, k, v, mask)
    request = Request(caller.request.options, always=True, train=train, return_lse=True)
    caller = replaced(caller, request=request)
    return attend(caller, TORCH, q, k, v, mask, 0.0, causal, scale, enable_gqa=True)


def softcapped(
    own: Caller,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float | None,
    cap: float,
) -> Tensor:
    """As `routed`, with logits of cap * tanh(logit / cap), which no fused kernel here has."""
    caller = function.merged(scope.claim_call()[0], own)
    conclude(caller, outcome_of(Route("softcap", refused=True), caller.request, TORCH))
    k, v = _repeated(k, q), _repeated(v, q)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    with torch.autocast(q.device.type, enabled=False):
        logits = cap * torch.tanh(q.float() @ k.float().mT * (scale / cap))
    if mask is not None:
        logits = hiding(logits, mask) if mask.dtype == torch.bool else logits + mask
    if causal:
        logits = hiding(logits, _causal_mask(q, k))
    sees_none = logits.isneginf().all(-1, keepdim=True)
    weights = logits.masked_fill(sees_none, 0).softmax(-1).masked_fill(sees_none, 0)
    return (torch.nn.functional.dropout(weights, dropout_p).to(v.dtype) @ v).to(q.dtype)


def hiding(mask: Tensor, keep: Tensor) -> Tensor:
    """A bool or additive mask that also hides the pairs where `keep` is False."""
    return mask & keep if mask.dtype == torch.bool else torch.where(keep, mask, -math.inf)


def _causal_mask(q: Tensor, k: Tensor) -> Tensor:
    return torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()


def _autocast_only_harms(q: Tensor) -> bool:
    """Whether it would turn one 16-bit type into the other, which overflows or loses bits."""
    return q.dtype != torch.float32 and sdpa.autocast_dtype(q.device) not in (None, q.dtype)


def _as_torch_takes(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> sdpa.Tensors:
    """With one dtype that holds all three, and a 4-D mask that is bool, float32 or of it."""
    if not q.dtype == k.dtype == v.dtype:
        dtype = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if mask is None:
        return q, k, v, None
    if mask.is_floating_point() and mask.dtype != q.dtype:
        mask = mask.float()
    return q, k, v, mask[(None,) * (4 - mask.ndim)]


def _repeated(x: Tensor, q: Tensor) -> Tensor:
    """K or V with a head for each of Q's."""
    return x.repeat_interleave(q.shape[1] // x.shape[1], 1)


def _fused_by_torch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch's attention, for what its fused kernels do not take as it is: a float32 mask beside
    16-bit tensors, and grouped heads where FlashAttention cannot run."""
    if attn_mask is not None and attn_mask.dtype == torch.float32 != q.dtype:
        # A finite bias stays finite, or a row that is wholly behind it would lose its output.
        finite = attn_mask.to(q.dtype).clamp(min=torch.finfo(q.dtype).min)
        attn_mask = hiding(finite, ~attn_mask.isneginf())
    plain = attn_mask is None and (not is_causal or q.shape[2] == k.shape[2])
    if enable_gqa and not (plain and q.dtype != torch.float32 and torch_has_flash(q.device)):
        k, v, enable_gqa = _repeated(k, q), _repeated(v, q), False
    arguments = q, k, v, attn_mask, dropout_p, is_causal
    return torch_attention(*arguments, scale=scale, enable_gqa=enable_gqa)


_FUSED = Baseline.like_torch(_fused_by_torch)
