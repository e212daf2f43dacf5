"""A program written for SageAttention, which saves what it computed to the path it is given."""

import inspect
import sys

import sageattention
import sageattention.core
import torch
from diffusers import FluxTransformer2DModel

from sageattn256.ops import forward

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
    calls, run = [], forward.run
    forward.run = lambda *arguments: calls.append(None) or run(*arguments)
    results = {}
    for name in ("native", *SAGE_BACKENDS):
        calls.clear()
        model.set_attention_backend(name)
        results[name] = model(**inputs).sample, len(calls)
    return results


def as_comfyui_calls_it():
    q, k, v = torch.randn(3, 1, 100, 2, 64)
    options = {"tensor_layout": "NHD", "is_causal": False, "sm_scale": 0.1, "smooth_k": False}
    mask = torch.randn(1, 1, 100, 100)
    if "attn_mask" in inspect.signature(sageattention.sageattn).parameters:
        options["attn_mask"] = mask
    return q, k, v, mask, sageattention.sageattn(q, k, v, **options)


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
    torch.save(found, sys.argv[1])
