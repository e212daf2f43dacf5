"""Checks of a call's tensors, and the `Problem` that a backend gets for it."""

from dataclasses import replace
from itertools import pairwise
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ..core.problem import Operand, Problem
from ..core.recipe import HEAD_DIMS, LINEAR, resolve
from ..errors import UnsupportedError
from .arguments import PACKED, Arguments, Signature, signature_of
from .sparse import shown_selection

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
MAX_HEAD_DIM = HEAD_DIMS[-1]
# Element offsets are 64-bit, but tokens and thread blocks are counted in 32 bits.
MAX_TOKENS = 1 << 30
MAX_BLOCKS = 1 << 29  # of 32 tokens, over all batch entries and heads
MAX_SCALE = 1e38  # times log2(e), it is still a float32


def as_hnd(x: Tensor, layout: str) -> Tensor:
    if layout == "HND":
        return x
    return (x.unsqueeze(0) if layout == PACKED else x).transpose(1, 2)


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value!r}")


def check_ranks(q: Tensor, k: Tensor, v: Tensor, layout: str) -> None:
    rank = 3 if layout == PACKED else 4
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.dim() != rank:
            raise ValueError(f"{name} must have {rank} dimensions, got shape {tuple(x.shape)}")


def unsupported(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> str | None:
    """Why HND tensors that torch could attend over cannot be quantized, if they cannot."""
    batch, heads, queries, head_dim = q.shape
    if head_dim > MAX_HEAD_DIM:
        return f"head_dim above {MAX_HEAD_DIM}"
    if v.shape[3] != head_dim:
        return "V's head_dim differs from Q's"
    if q.dtype not in FLOAT_DTYPES or k.dtype not in FLOAT_DTYPES or v.dtype not in FLOAT_DTYPES:
        return "dtype other than float16, bfloat16 or float32"
    if mask is not None and mask.dtype != torch.bool and mask.dtype not in FLOAT_DTYPES:
        return "mask dtype other than bool, float16, bfloat16 or float32"
    if k.shape[0] != batch or v.shape[0] != batch or k.shape[1] != v.shape[1]:
        return "batch sizes differ, or the head counts of K and V"
    if _too_large(batch, heads, queries) or _too_large(batch, heads, k.shape[2]):
        return "too many tokens"
    return None


def _too_large(batch: int, heads: int, tokens: int) -> bool:
    return tokens > MAX_TOKENS or batch * heads * ((tokens + 31) // 32) > MAX_BLOCKS


def _check_devices(devices: dict[str, torch.device]) -> None:
    if len(set(devices.values())) > 1:
        each = ", ".join(f"{name} on {device}" for name, device in devices.items())
        raise ValueError(f"all tensors must be on one device; got {each}")


def check_tensors(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
    """Raise unless these HND tensors can be attended over."""
    named = {"q": q, "k": k, "v": v} | ({} if mask is None else {"attn_mask": mask})

    def shown() -> str:
        each = (f"{n} {tuple(x.shape)} {x.dtype}" for n, x in named.items())
        return f"got, in HND order, {', '.join(each)}"

    if k.shape[3] != q.shape[3]:
        raise ValueError(f"q and k must have the same head_dim; {shown()}")
    if k.shape[2] != v.shape[2]:
        raise ValueError(f"k and v must have the same number of tokens; {shown()}")
    if q.shape[1] != 0 and (k.shape[1] == 0 or q.shape[1] % k.shape[1] != 0):
        raise ValueError(f"q's heads must be a multiple of k's; {shown()}")
    if reason := unsupported(q, k, v, mask):
        raise UnsupportedError(f"not supported: {reason}; {shown()}", reason)


def check_mask_shape(
    mask: Tensor, scores: tuple[int, ...], name: str = "attn_mask", axes: str = "queries, keys"
) -> None:
    sizes = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.dim() > 4 or any(size != 1 and size != full for size, full in sizes):
        raise ValueError(
            f"{name} of shape {tuple(mask.shape)} does not broadcast to "
            f"(batch, heads, {axes}) = {scores}"
        )


def check_sequences(
    query_starts: Any, key_starts: Any, max_queries: Any, max_keys: Any
) -> tuple[int, int]:
    """Check a packed call's `cu_seqlens` without reading them, and return its two `max_seqlen`."""
    for name, starts in (("cu_seqlens_q", query_starts), ("cu_seqlens_k", key_starts)):
        if not isinstance(starts, Tensor) or starts.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name} must be an int32 or int64 tensor, got {starts!r}")
    if query_starts.dim() != 1 or query_starts.shape != key_starts.shape or not len(query_starts):
        raise ValueError(
            "cu_seqlens_q and cu_seqlens_k must both have the shape (sequences + 1,), got "
            f"{tuple(query_starts.shape)} and {tuple(key_starts.shape)}"
        )
    return _as_length("max_seqlen_q", max_queries), _as_length("max_seqlen_k", max_keys)


def _as_length(name: str, value: Any) -> Any:
    if isinstance(value, (int, torch.SymInt)):
        return value
    length = value.tolist() if isinstance(value, Tensor) else value
    if not isinstance(length, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    return int(length)


def check_starts(name: str, starts: list[int], tokens: int, longest: int) -> None:
    """Raise unless `starts` cuts at most `tokens` tokens into sequences of at most `longest`."""
    lengths = [end - start for start, end in pairwise(starts)]
    if starts[0] != 0 or min(lengths, default=0) < 0 or starts[-1] > tokens:
        raise ValueError(
            f"cu_seqlens_{name} must rise from 0 to at most {tokens}, the tokens of {name}; "
            f"got {starts}"
        )
    if max(lengths, default=0) > longest:
        raise ValueError(f"max_seqlen_{name} is {longest}, but a sequence has {max(lengths)}")


def starts_are_bad(starts: Tensor, tokens: int, longest: int) -> Tensor:
    """Whether `check_starts` would raise, without waiting for the device."""
    lengths = starts.diff()
    return (starts[0] != 0) | (starts[-1] > tokens) | ((lengths < 0) | (lengths > longest)).any()


def output_strides(q: Tensor, layout: str) -> tuple[int, ...]:
    """Dense strides with heads and tokens in q's order, so that merging heads stays a view."""
    if layout == PACKED:
        return q.shape[1] * q.shape[2], q.shape[2], 1
    _, outer, inner, head_dim = q.shape
    if q.stride(2) > q.stride(1) > 0:
        return outer * inner * head_dim, head_dim, outer * head_dim, 1
    return outer * inner * head_dim, inner * head_dim, head_dim, 1


def problem_of(call: Arguments | Signature) -> Problem | None:
    """Check a call, and state it for a backend. None means that there is nothing to attend over."""
    signature = signature_of(call) if isinstance(call, Arguments) else call
    call, devices = signature.on_meta(), signature.devices()
    q, k, v, mask, layout, sm_scale = call.q, call.k, call.v, call.mask, call.layout, call.sm_scale
    _check_devices(devices)
    check_ranks(q, k, v, layout)
    out_strides = signature.out_strides or output_strides(q, layout)
    out = torch.empty_strided(q.shape, out_strides, dtype=q.dtype, device="meta")
    q, k, v, out = (as_hnd(x, layout) for x in (q, k, v, out))
    check_tensors(q, k, v, mask)
    if sm_scale is not None and not abs(sm_scale) <= MAX_SCALE:
        raise ValueError(f"sm_scale must lie within +-{MAX_SCALE}, got {sm_scale!r}")
    batch, queries, keys = q.shape[0], q.shape[2], k.shape[2]
    if call.query_starts is not None:
        batch, queries, keys = call.query_starts.shape[0] - 1, call.max_queries, call.max_keys
    if _too_large(batch, q.shape[1], max(queries, keys)):
        raise UnsupportedError(
            f"not supported: too many tokens; got {batch} sequences of up to {queries} queries "
            f"and {keys} keys",
            "too many tokens",
        )
    if mask is not None:
        check_mask_shape(mask, (batch, q.shape[1], queries, keys))
        mask = mask.expand(batch, q.shape[1], queries, keys)
    sparsity = _sparsity(call, q, k, mask)
    if 0 in (q.numel(), k.numel(), batch, queries, keys):
        return None
    if call.causal and layout != PACKED and keys > queries:  # no query sees the later keys
        keys, k, v = queries, k[:, :, :queries], v[:, :, :queries]
        mask = None if mask is None else mask[..., :queries]
    return Problem(
        device=devices["q"],
        q=Operand.of(q),
        k=Operand.of(k),
        v=Operand.of(v),
        out=Operand.of(out),
        mask=None if mask is None else Operand.of(mask),
        batch=batch,
        queries=queries,
        keys=keys,
        packed=layout == PACKED,
        causal=call.causal,
        scale=q.shape[3] ** -0.5 if sm_scale is None else float(sm_scale),
        aligned_pointers=signature.aligned_pointers,
        **sparsity,
    )


def _sparsity(call: Arguments, q: Tensor, k: Tensor, mask: Tensor | None) -> dict[str, Any]:
    """The fields of Problem for a sparse call. All is HND; `mask` is expanded."""
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    if (block_mask := call.block_mask) is not None:
        rows, columns = call.block_q, call.block_k
        blocks = (batch, heads, -(-queries // rows), -(-keys // columns))
        if block_mask.dtype != torch.bool:
            raise ValueError(f"block_mask must be bool, got {block_mask.dtype}")
        check_mask_shape(block_mask, blocks, "block_mask", "query blocks, key blocks")
        return {"block_mask": Operand.of(block_mask.expand(blocks)), "block_size": (rows, columns)}
    if not (given := shown_selection(call.density, call.max_error)):
        return {}

    unsuitable = None
    if call.causal:
        unsuitable = "is_causal=True"
    elif mask is not None and not Operand.of(mask).masks_keys_alone(heads // max(k.shape[1], 1)):
        unsuitable = f"a {mask.dtype} attn_mask with strides {mask.stride()}"
    if unsuitable:
        raise UnsupportedError(
            f"{given} takes no mask but a bool one of shape (batch, 1, 1, keys); got {unsuitable}",
            "sparse attention with a mask",
        )
    dense_tokens = range(keys)[call.dense_start : call.dense_stop]
    return {
        "density": call.density,
        "max_error": call.max_error,
        "may_be_linear": call.max_error is not None and _leaves_softmax_open(call),
        "dense_tokens": dense_tokens or range(0),
    }


def _leaves_softmax_open(call: Arguments) -> bool:
    """Whether the caller names no softmax, and no format that rules the linear one out."""
    formats = call.qk_dtype, call.pv_dtype, call.pv_accum_dtype
    return call.softmax is None and resolve(*formats, "linear", has_fp8=False) == LINEAR


def gradient_problem_of(
    problem: Problem, call: Arguments, d_out_strides: tuple[int, ...], d_out_is_aligned: bool
) -> Problem:
    """The same problem with each tensor's gradient in its place."""

    def like(operand: Operand, x: Tensor, strides: tuple[int, ...]) -> Operand:
        gradient = torch.empty_strided(x.shape, strides, device="meta")
        return replace(operand, strides=Operand.of(as_hnd(gradient, call.layout)).strides)

    return replace(
        problem,
        q=like(problem.q, call.q, output_strides(call.q, call.layout)),
        k=like(problem.k, call.k, output_strides(call.k, call.layout)),
        v=like(problem.v, call.v, output_strides(call.v, call.layout)),
        out=like(problem.out, call.q, d_out_strides),
        aligned_pointers=d_out_is_aligned,
    )
