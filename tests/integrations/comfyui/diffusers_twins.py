"""In diffusers, the models that tiny_comfyui_nodes.py builds in ComfyUI."""

import torch
from tiny_models import TINY, tiny

from sageattn256.bench.families import Family

_ROPE = (8, 12, 12)
_TWO_HEADS = {"num_attention_heads": 2, "attention_head_dim": 32}
_TIME = torch.tensor([0.5])


def _z_image(model, side, text):
    image, prompt = torch.randn(16, 1, 2 * side, 2 * side), torch.randn(text, 16)
    return {"x": [image], "t": _TIME, "cap_feats": [prompt]}


def _prompt(text, *width):
    return {
        "encoder_hidden_states": torch.randn(1, text, *width),
        "encoder_attention_mask": torch.arange(text)[None] < text * 3 // 4,
        "timestep": _TIME,
    }


def _hunyuan_video(model, side, text):
    video = torch.randn(1, 16, 2, 2 * side, 2 * side)
    return _prompt(text, 16) | {"hidden_states": video, "pooled_projections": torch.randn(1, 16)}


def _ltx(model, side, text):
    video = {"hidden_states": torch.randn(1, 2 * side * side, 128), "num_frames": 2}
    return _prompt(text, 16) | video | {"height": side, "width": side}


def _krea(model, side, text):
    positions = torch.randint(side, (text + side * side, 3))
    image = {"hidden_states": torch.randn(1, side * side, 64), "position_ids": positions}
    return _prompt(text, 2, 64) | image


def _ernie(model, side, text):
    prompt = {"text_bth": torch.randn(1, text, 16), "text_lens": torch.tensor([text * 3 // 4])}
    return prompt | {"hidden_states": torch.randn(1, 128, side, side), "timestep": _TIME}


MORE = {
    "Z-Image": Family(
        "ZImageTransformer2DModel",
        _z_image,
        {"dim": 256, "n_heads": 8, "n_kv_heads": 8, "n_layers": 2}
        | {"cap_feat_dim": 16, "axes_dims": _ROPE},
    ),
    "HunyuanVideo": Family(
        "HunyuanVideoTransformer3DModel",
        _hunyuan_video,
        _TWO_HEADS
        | {"num_layers": 1, "num_single_layers": 2, "guidance_embeds": False}
        | {"text_embed_dim": 16, "pooled_projection_dim": 16, "rope_axes_dim": _ROPE},
    ),
    "LTX-Video": Family(
        "LTXVideoTransformer3DModel",
        _ltx,
        _TWO_HEADS | {"num_layers": 2, "cross_attention_dim": 64, "caption_channels": 16},
    ),
    "Krea 2": Family(
        "Krea2Transformer2DModel",
        _krea,
        {"num_layers": 2, "attention_head_dim": 32, "axes_dims_rope": _ROPE}
        | {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 32}
        | {"text_hidden_dim": 64, "num_text_layers": 2, "text_intermediate_size": 32}
        | {"text_num_attention_heads": 2, "text_num_key_value_heads": 2},
    ),
    "ERNIE-Image": Family(
        "ErnieImageTransformer2DModel",
        _ernie,
        {"hidden_size": 64, "num_attention_heads": 2, "num_layers": 2, "ffn_hidden_size": 32}
        | {"text_in_dim": 16, "rope_axes_dim": _ROPE},
    ),
}
# ComfyUI's time embedding needs wider channels than the other tests' SD 1.5 has.
_CHANGES = {"SD 1.5": {"block_out_channels": (160, 320), "attention_head_dim": 4}}


def twin(name):
    """A model of this family, and the inputs of a step."""
    if name in TINY:
        return tiny(name, **_CHANGES.get(name, {}))
    model = MORE[name].create().requires_grad_(False)
    for weight in model.parameters():
        if not weight.any():  # ERNIE-Image starts with gates of zero, which hide its attention
            weight.normal_(std=0.05)
    return model, MORE[name].inputs(model, 8, 16)
