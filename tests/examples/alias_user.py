"""A program written for SageAttention, which saves what it computed to the path it is given."""

import importlib
import inspect
import sys

import sageattention
import sageattention.core
import torch
from diffusers import FluxTransformer2DModel

import sageattn256

SAGE_BACKENDS = (
    "sage",
    "sage_varlen",
    "_sage_qk_int8_pv_fp8_cuda",
    "_sage_qk_int8_pv_fp8_cuda_sm90",
    "_sage_qk_int8_pv_fp16_cuda",
    "_sage_qk_int8_pv_fp16_triton",
)


def through_diffusers():
    """A small Flux's output, and its count of quantized calls, under each attention backend."""
    model = FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=64,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=16,
        axes_dims_rope=(16, 24, 24),
    )
    inputs = {
        "hidden_states": torch.randn(2, 100, 4),
        "encoder_hidden_states": torch.randn(2, 9, 16),
        "pooled_projections": torch.randn(2, 16),
        "timestep": torch.rand(2),
        "img_ids": torch.randn(100, 3),
        "txt_ids": torch.zeros(9, 3),
    }
    results = {"native": (model(**inputs).sample, 0)}
    for name in SAGE_BACKENDS:
        model.set_attention_backend(name)
        with sageattn256.enable(always=True) as enabled:
            out = model(**inputs).sample
        rows = enabled.stats.rows()
        assert {row.layer for row in rows} == {"sageattention"}
        results[name] = out, enabled.stats.quantized
    return results


def as_comfyui_calls_it():
    q, k, v = torch.randn(3, 1, 100, 2, 64)
    options = {"tensor_layout": "NHD", "is_causal": False, "sm_scale": 0.1, "smooth_k": False}
    mask = torch.randn(1, 1, 100, 100)
    if "attn_mask" in inspect.signature(sageattention.sageattn).parameters:
        options["attn_mask"] = mask
    with sageattn256.enable(always=True, strict=True):
        return q, k, v, mask, sageattention.sageattn(q, k, v, **options)


def passes_sglangs_test():
    name = "qk_int8_sv_f8_accum_f32_fuse_v_scale_attn_inst_buf_fake_impl"
    return hasattr(importlib.import_module("sageattention.sm90_compile"), name)


def refusal(**options):
    try:
        sageattention.sageattn(*torch.randn(3, 1, 2, 8, 64), **options)
    except (TypeError, ValueError) as error:
        return str(error)
    return ""


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        found = {"diffusers": through_diffusers(), "comfyui": as_comfyui_calls_it()}
    found["refusals"] = [refusal(dropout_p=0.1), refusal(smooth_k="no"), refusal(pv_dtype="fp4")]
    found["core"] = [getattr(sageattention.core, name).__name__ for name in sageattention.__all__]
    found["sglang"] = passes_sglangs_test()
    torch.save(found, sys.argv[1])
