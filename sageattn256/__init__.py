"""Quantized attention for diffusion models, up to head_dim 256."""

from .utils import torch_version  # noqa: F401  (first: the rest needs a supported torch to load)

# isort: split
from .decode import decode_attention, plan_decode
from .errors import KernelError, OverwriteError, SelfCheckError, SetupError, UnsupportedError
from .integrations.diffusers import patch_diffusers, tune
from .integrations.process import enable
from .integrations.transformers import register_transformers
from .ops.attention import sageattn, sageattn_varlen
from .ops.sageattention import (
    sageattn_qk_int8_pv_fp8_cuda,
    sageattn_qk_int8_pv_fp8_cuda_sm90,
    sageattn_qk_int8_pv_fp16_cuda,
    sageattn_qk_int8_pv_fp16_triton,
)
from .router import scaled_dot_product_attention

__version__ = "0.2.0"

__all__ = [
    "KernelError",
    "OverwriteError",
    "SelfCheckError",
    "SetupError",
    "UnsupportedError",
    "decode_attention",
    "enable",
    "patch_diffusers",
    "plan_decode",
    "register_transformers",
    "sageattn",
    "sageattn_qk_int8_pv_fp8_cuda",
    "sageattn_qk_int8_pv_fp8_cuda_sm90",
    "sageattn_qk_int8_pv_fp16_cuda",
    "sageattn_qk_int8_pv_fp16_triton",
    "sageattn_varlen",
    "scaled_dot_product_attention",
    "tune",
]
