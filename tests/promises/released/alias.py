"""sageattn256 under the name `sageattention`, for programs that import that."""

from typing import Any

from torch import Tensor

import sageattn256
from sageattn256 import (
    sageattn_qk_int8_pv_fp8_cuda,
    sageattn_qk_int8_pv_fp8_cuda_sm90,
    sageattn_qk_int8_pv_fp16_cuda,
    sageattn_qk_int8_pv_fp16_triton,
    sageattn_varlen,
)
from sageattn256.arguments import check_choice

__all__ = [
    "sageattn",
    "sageattn_qk_int8_pv_fp8_cuda",
    "sageattn_qk_int8_pv_fp8_cuda_sm90",
    "sageattn_qk_int8_pv_fp16_cuda",
    "sageattn_qk_int8_pv_fp16_triton",
    "sageattn_varlen",
]


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,  # ComfyUI passes a mask only if it finds this name here
    smooth_k: bool = True,
    **options: str | None,
) -> Any:
    """`sageattn256.sageattn`, plus the `smooth_k` that ComfyUI passes, which has no effect."""
    check_choice("smooth_k", smooth_k, (True, False))
    call = (q, k, v, tensor_layout, is_causal, sm_scale, return_lse)
    return sageattn256.sageattn(*call, attn_mask=attn_mask, **options)
