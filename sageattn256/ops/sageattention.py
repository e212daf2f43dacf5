"""SageAttention 2.2's kernel names, with its parameter order and defaults.

Here a name selects the formats alone. Each function runs on the device's best backend, whatever
its suffix. `qk_quant_gran`, `quantization_backend`, `smooth_k` and `smooth_v` are checked and have
no effect: they choose between ways of rounding, and the recipe has one. Further keywords go to
`sageattn`.
"""

from typing import Any

from torch import Tensor

from .attention import sageattn


def sageattn_qk_int8_pv_fp16_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    quantization_backend: str = "triton",
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    return_lse: bool = False,
    *,
    backend: str | None = None,
    **keywords: Any,
) -> Any:
    """`sageattn` with FP16 P and V. `quantization_backend` and `smooth_k` have no effect."""
    keywords.update(quantization_backend=quantization_backend, smooth_k=smooth_k)
    call = (q, k, v, tensor_layout, is_causal, sm_scale, return_lse)
    return sageattn(*call, attn_mask=attn_mask, pv_dtype="fp16", backend=backend, **keywords)


def sageattn_qk_int8_pv_fp16_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    backend: str | None = None,
    **keywords: Any,
) -> Any:
    """`sageattn` with FP16 P and V. `qk_quant_gran`, `smooth_k` and `smooth_v` have no effect."""
    keywords.update(qk_quant_gran=qk_quant_gran, smooth_k=smooth_k, smooth_v=smooth_v)
    keywords.update(attn_mask=attn_mask, pv_accum_dtype=pv_accum_dtype, backend=backend)
    call = (q, k, v, tensor_layout, is_causal, sm_scale, return_lse)
    return sageattn(*call, pv_dtype="fp16", **keywords)


def sageattn_qk_int8_pv_fp8_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp16",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    backend: str | None = None,
    **keywords: Any,
) -> Any:
    """`sageattn` with FP8 P and V. `qk_quant_gran`, `smooth_k` and `smooth_v` have no effect."""
    keywords.update(qk_quant_gran=qk_quant_gran, smooth_k=smooth_k, smooth_v=smooth_v)
    keywords.update(attn_mask=attn_mask, pv_accum_dtype=pv_accum_dtype, backend=backend)
    call = (q, k, v, tensor_layout, is_causal, sm_scale, return_lse)
    return sageattn(*call, pv_dtype="fp8", **keywords)


def sageattn_qk_int8_pv_fp8_cuda_sm90(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp32",
    smooth_k: bool = True,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    backend: str | None = None,
    **keywords: Any,
) -> Any:
    """`sageattn` with FP8 P and V. `qk_quant_gran` and `smooth_k` have no effect."""
    call = (q, k, v, tensor_layout, is_causal, qk_quant_gran, sm_scale, pv_accum_dtype, smooth_k)
    return sageattn_qk_int8_pv_fp8_cuda(
        *call, return_lse=return_lse, attn_mask=attn_mask, backend=backend, **keywords
    )
