"""The functions that always compute quantized attention."""

from numbers import Real
from typing import Any, Literal, overload

import torch
from torch import Tensor

from ..utils.torch_private import is_in_forward_mode
from ..utils.tracing import is_recorded
from . import backward, forward, in_place
from .arguments import PACKED, Arguments
from .checks import check_sequences
from .keywords import check_causal_lengths, check_causal_sequences, resolve
from .sparse import BLOCK_SIZE, check_sparse


@overload
def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = ...,
    is_causal: bool = ...,
    sm_scale: float | None = ...,
    return_lse: Literal[False] = ...,
    *,
    attn_mask: Tensor | None = ...,
    block_mask: Tensor | None = ...,
    block_size: tuple[int, int] | int = ...,
    density: float | None = ...,
    max_error: float | None = ...,
    dense_tokens: slice | None = ...,
    pv_accum_dtype: str | None = ...,
    pv_dtype: str | None = ...,
    qk_dtype: str | None = ...,
    softmax: str | None = ...,
    backend: str | None = ...,
    out: Tensor | None = ...,
    **keywords: Any,
) -> Tensor: ...
@overload
def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = ...,
    is_causal: bool = ...,
    sm_scale: float | None = ...,
    *,
    return_lse: Literal[True],
    attn_mask: Tensor | None = ...,
    block_mask: Tensor | None = ...,
    block_size: tuple[int, int] | int = ...,
    density: float | None = ...,
    max_error: float | None = ...,
    dense_tokens: slice | None = ...,
    pv_accum_dtype: str | None = ...,
    pv_dtype: str | None = ...,
    qk_dtype: str | None = ...,
    softmax: str | None = ...,
    backend: str | None = ...,
    out: Tensor | None = ...,
    **keywords: Any,
) -> tuple[Tensor, Tensor]: ...
@overload
def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = ...,
    is_causal: bool = ...,
    sm_scale: float | None = ...,
    return_lse: bool = ...,
    *,
    attn_mask: Tensor | None = ...,
    block_mask: Tensor | None = ...,
    block_size: tuple[int, int] | int = ...,
    density: float | None = ...,
    max_error: float | None = ...,
    dense_tokens: slice | None = ...,
    pv_accum_dtype: str | None = ...,
    pv_dtype: str | None = ...,
    qk_dtype: str | None = ...,
    softmax: str | None = ...,
    backend: str | None = ...,
    out: Tensor | None = ...,
    **keywords: Any,
) -> Tensor | tuple[Tensor, Tensor]: ...
def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    block_mask: Tensor | None = None,
    block_size: tuple[int, int] | int = BLOCK_SIZE,
    density: float | None = None,
    max_error: float | None = None,
    dense_tokens: slice | None = None,
    pv_accum_dtype: str | None = None,
    pv_dtype: str | None = None,
    qk_dtype: str | None = None,
    softmax: str | None = None,
    backend: str | None = None,
    out: Tensor | None = None,
    **keywords: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Quantized attention, for any head_dim up to 256. It is differentiable in q, k and v.

    Args:
        q, k, v: float16, bfloat16 or float32. K and V may have fewer heads than Q.
        tensor_layout: "HND" is (batch, heads, tokens, head_dim), "NHD" swaps heads and tokens.
        is_causal: query i sees keys 0 to i.
        sm_scale: the factor on the logits; 1 / sqrt(head_dim) by default.
        return_lse: also return the logits' log-sum-exp, float32 (batch, heads, queries).
        attn_mask: bool (True attends) or additive, broadcast to (batch, heads, queries, keys).
        block_mask: bool, broadcast to (batch, heads, query blocks, key blocks). False ones are
            skipped. It combines with `attn_mask` and `is_causal`.
        block_size: the queries and keys of one such block, in multiples of 64.
        density: the share of the query-key pairs that is computed in full. The others
            are approximated from pooled keys.
        max_error: in place of `density`, a relative L2 error such as 0.03. Each head gets the
            lowest density that a sample of its queries shows to keep to it, rounding included.
        dense_tokens: with either, keys that are computed in full, and their own queries. Fewer
            queries than keys are the last tokens; with more, no query is dense.
        pv_accum_dtype: "fp32" (default), "fp16+fp32" or "fp16".
        pv_dtype: "int8" (default), "fp8" or "fp16".
        qk_dtype: "int8" (default) or "fp8".
        softmax: "exact" (default), or "linear", which is faster and errs more. It needs the
            default formats and a backend other than "triton", and gives no gradients. With
            `max_error`, the default is the linear one where the budget has room for it.
        backend: "hopper", "mma", "triton" or "reference"; the device's best by default.
        out: where the result goes, with q's shape and dtype. It may be q itself, and must share
            no other element with an input. The call then gives no gradients.
        keywords: torch's and FlashAttention's. `scale` and `softmax_scale` are honoured, and
            `causal` where there are as many queries as keys. The others, such as `dropout_p`,
            raise unless their value asks for nothing.

    Returns:
        The output, in q's dtype and layout; with `return_lse`, the output and the LSE.
    """
    if keywords:
        is_causal, sm_scale = resolve(keywords, is_causal, sm_scale)
    if tensor_layout != "HND" and tensor_layout != "NHD":
        raise ValueError(f"tensor_layout must be 'HND' or 'NHD', got {tensor_layout!r}")
    if keywords.get("causal") and all(isinstance(x, Tensor) and x.dim() == 4 for x in (q, k)):
        check_causal_lengths(*(x.shape[tensor_layout.index("N") + 1] for x in (q, k)))
    if sm_scale is not None and type(sm_scale) is not float:
        sm_scale = as_scale(sm_scale)
    sparse = {}
    if not (
        block_mask is density is max_error is dense_tokens is None and block_size == BLOCK_SIZE
    ):
        sparse = check_sparse(block_mask, block_size, density, max_error, dense_tokens)
    call = Arguments(
        q,
        k,
        v,
        attn_mask,
        layout=tensor_layout,
        causal=bool(is_causal),
        sm_scale=sm_scale,
        return_lse=bool(return_lse),
        backend=backend,
        qk_dtype=qk_dtype,
        pv_dtype=pv_dtype,
        pv_accum_dtype=pv_accum_dtype,
        softmax=softmax,
        **sparse,
    )
    result, lse = _dispatch(call, out)
    return (result, lse) if return_lse else result


def sageattn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    *,
    attn_mask: Tensor | None = None,
    pv_accum_dtype: str | None = None,
    pv_dtype: str | None = None,
    qk_dtype: str | None = None,
    softmax: str | None = None,
    backend: str | None = None,
    out: Tensor | None = None,
    **keywords: Any,
) -> Tensor:
    """`sageattn` over sequences packed into (tokens, heads, head_dim) tensors.

    Sequence i has the queries from `cu_seqlens_q[i]` up to `cu_seqlens_q[i + 1]`, and keys
    likewise; it may be empty. `attn_mask` broadcasts to (sequences, heads, max_seqlen_q,
    max_seqlen_k), by position within the sequence. `smooth_k` has no effect: K's mean is always
    taken out, which changes nothing but the rounding error.
    """
    is_causal, sm_scale = resolve({"smooth_k": smooth_k, **keywords}, is_causal, sm_scale)
    longest = check_sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    if keywords.get("causal"):
        check_causal_sequences(cu_seqlens_q, cu_seqlens_k)
    call = Arguments(
        q,
        k,
        v,
        attn_mask,
        query_starts=cu_seqlens_q,
        key_starts=cu_seqlens_k,
        max_queries=longest[0],
        max_keys=longest[1],
        layout=PACKED,
        causal=bool(is_causal),
        sm_scale=None if sm_scale is None else as_scale(sm_scale),
        backend=backend,
        qk_dtype=qk_dtype,
        pv_dtype=pv_dtype,
        pv_accum_dtype=pv_accum_dtype,
        softmax=softmax,
    )
    return _dispatch(call, out)[0]


def as_scale(value: Any) -> float:
    # Prepared calls are looked up by the scale, and a tensor would match whatever it now holds.
    if isinstance(value, Tensor) and value.numel() == 1:
        backward.needs_gradient("sm_scale", value)
    elif not isinstance(value, (Real, torch.SymFloat)):
        raise TypeError(f"sm_scale must be a number, got {value!r}")
    return float(value)


def _dispatch(call: Arguments, out: Tensor | None) -> tuple[Tensor, Any]:
    """Call the operator under autograd or a tracer. Else call its body, which costs less."""
    q, mask = call.q, call.mask
    plain, differentiable, forward_mode = True, False, is_in_forward_mode()
    tensors = [("q", q), ("k", call.k), ("v", call.v)]
    if mask is not None:
        tensors.append(("attn_mask", mask))
    if out is not None:
        tensors.append(("out", out))
    for name, x in tensors:
        if type(x) is not Tensor:
            if not isinstance(x, Tensor):
                raise TypeError(f"{name} must be a tensor, got {x!r}")
            plain = False
        if x.requires_grad or forward_mode:
            if out is not None:
                backward.refuse_gradient_with_out(name, x)
            differentiable |= backward.needs_gradient(name, x)
    if differentiable:
        return backward.attention_with_lse(call)
    if torch.compiler.is_compiling() or not plain or q.is_meta or is_recorded():
        return forward.attention(*call) if out is None else (out, in_place.run_operators(call, out))
    return forward.run(call) if out is None else (out, in_place.run(call, out))
