"""SageAttention's six functions, routed. The `sageattention` alias is made of these.

They mean what the package's functions of the same names mean. A call that only those can run, or
that is malformed, goes to them.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from ..core.recipe import check_options
from ..ops import attention as quantized
from ..ops import sageattention as kernel_names
from ..ops.arguments import PACKED
from ..ops.checks import check_ranks, check_sequences, output_strides
from ..ops.keywords import check_causal_lengths, resolve
from ..router import Caller, Request, libraries, packed
from ..router.measure import is_capturing
from ..router.request import Options

__all__ = [
    "sageattn",
    "sageattn_qk_int8_pv_fp8_cuda",
    "sageattn_qk_int8_pv_fp8_cuda_sm90",
    "sageattn_qk_int8_pv_fp16_cuda",
    "sageattn_qk_int8_pv_fp16_triton",
    "sageattn_varlen",
]

_CALLER = Caller(layer="sageattention")
# A program that passes one of these is written for this package, and has chosen for itself.
_OWN_KEYWORDS = "block_mask", "block_size", "density", "max_error", "dense_tokens", "out"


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
    **keywords: Any,
) -> Any:
    """`sageattn256.sageattn` where that is faster, and torch's attention elsewhere."""
    result = None
    if tensor_layout in ("HND", "NHD") and _is_routed(q, k, v, attn_mask, keywords):
        check_ranks(q, k, v, tensor_layout)
        call = _Call(is_causal, sm_scale, keywords)
        result = call.attend(q, k, v, tensor_layout, attn_mask, return_lse)
    if result is not None:
        return result
    arguments = q, k, v, tensor_layout, is_causal, sm_scale, return_lse
    return quantized.sageattn(*arguments, attn_mask=attn_mask, **keywords)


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
    **keywords: Any,
) -> Tensor:
    """`sageattn` over sequences that are packed into (tokens, heads, head_dim) tensors."""
    starts, keywords = (cu_seqlens_q, cu_seqlens_k), {"smooth_k": smooth_k, **keywords}
    longest = check_sequences(*starts, max_seqlen_q, max_seqlen_k)
    if attn_mask is None and _is_routed(q, k, v, None, keywords):
        check_ranks(q, k, v, PACKED)
        call = _Call(is_causal, sm_scale, keywords)

        def dense(q: Tensor, k: Tensor, v: Tensor, sequences: slice) -> Tensor:
            return call.attend(q, k, v, "NHD").contiguous()

        if (out := packed.attend_if_even(dense, q, k, v, starts, longest)) is not None:
            return out
        if not is_compiling() and not is_capturing(q.device):  # a graph cannot read the lengths
            return packed.attend_by_length(dense, q, k, v, starts, longest)
    arguments = q, k, v, *starts, *longest, is_causal, sm_scale
    return quantized.sageattn_varlen(*arguments, attn_mask=attn_mask, **keywords)


def _is_routed(q: Any, k: Any, v: Any, mask: Any, keywords: dict[str, Any]) -> bool:
    if keywords and any([name in keywords for name in _OWN_KEYWORDS]):
        return False
    tensors = isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)
    return tensors and (mask is None or isinstance(mask, Tensor))


class _Call:
    """A call's checked arguments, apart from its tensors."""

    def __init__(self, is_causal: bool, sm_scale: Any, keywords: dict[str, Any]) -> None:
        self.caller, self.needs_square = _CALLER, keywords.get("causal")
        if keywords:
            options = {name: keywords[name] for name in Options._fields if name in keywords}
            others = {name: value for name, value in keywords.items() if name not in options}
            is_causal, sm_scale = resolve(others, is_causal, sm_scale)
            if options:
                check_options(**options)
                self.caller = Caller(Request(Options(**options)), _CALLER.layer)
        self.causal = bool(is_causal)
        self.scale = None if sm_scale is None else quantized.as_scale(sm_scale)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layout: str,
        mask: Tensor | None = None,
        return_lse: bool = False,
    ) -> Any:
        """None if an LSE is asked for, and the router has none to give."""
        like = q
        if layout == "NHD":
            q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if self.needs_square:
            check_causal_lengths(q.shape[2], k.shape[2])
        if not return_lse:
            out = libraries.routed(self.caller, q, k, v, mask, 0.0, self.causal, self.scale)
            return _laid_out(out, like, layout)
        result = libraries.with_lse(self.caller, q, k, v, mask, self.causal, self.scale)
        return result and (_laid_out(result[0].to(q.dtype), like, layout), result[1])


def _laid_out(out: Tensor, q: Tensor, layout: str) -> Tensor:
    """An HND output with the layout and the memory that `sageattn256.sageattn` gives for this Q."""
    out = out.transpose(1, 2) if layout == "NHD" else out
    _, outer, inner, _ = output_strides(q, layout)
    return out.contiguous() if outer >= inner else out.transpose(1, 2).contiguous().transpose(1, 2)


def _routed(function: Callable[..., Any], pv_dtype: str) -> Callable[..., Any]:
    """A kernel's name is `sageattn` with other formats, and its parameters in another order."""
    parameters = inspect.signature(function).parameters
    positional = [name for name, p in parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    formats: dict[str, Any] = {"pv_dtype": pv_dtype}
    if "pv_accum_dtype" in parameters:
        formats["pv_accum_dtype"] = parameters["pv_accum_dtype"].default
    attend = functools.partial(sageattn, **formats)

    @functools.wraps(function, assigned=("__name__", "__qualname__", "__doc__"))
    def kernel(*args: Any, **kwargs: Any) -> Any:
        if len(args) > len(positional):
            raise TypeError(f"at most {len(positional)} arguments go by position, got {len(args)}")
        return attend(**{positional[at]: value for at, value in enumerate(args)}, **kwargs)

    return kernel


sageattn_qk_int8_pv_fp16_triton = _routed(kernel_names.sageattn_qk_int8_pv_fp16_triton, "fp16")
sageattn_qk_int8_pv_fp16_cuda = _routed(kernel_names.sageattn_qk_int8_pv_fp16_cuda, "fp16")
sageattn_qk_int8_pv_fp8_cuda = _routed(kernel_names.sageattn_qk_int8_pv_fp8_cuda, "fp8")
sageattn_qk_int8_pv_fp8_cuda_sm90 = _routed(kernel_names.sageattn_qk_int8_pv_fp8_cuda_sm90, "fp8")
