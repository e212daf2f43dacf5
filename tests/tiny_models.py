"""diffusers' real model classes, small and with random weights."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from sageattn256.bench.families import FAMILIES

_TWO_HEADS = {"num_attention_heads": 2, "attention_head_dim": 32}
_CONFIGS = {
    "AuraFlow": {
        "sample_size": 8,
        "num_mmdit_layers": 1,
        "num_single_dit_layers": 2,
        "num_attention_heads": 1,
        "attention_head_dim": 256,
        "caption_projection_dim": 256,
        "joint_attention_dim": 16,
        "pos_embed_max_size": 256,
    },
    "Ideogram 4": {
        "num_layers": 2,
        "num_attention_heads": 1,
        "intermediate_size": 32,
        "adaln_dim": 16,
        "llm_features_dim": 16,
        "in_channels": 16,
    },
    "Flux": _TWO_HEADS
    | {
        "num_layers": 1,
        "num_single_layers": 2,
        "in_channels": 4,
        "joint_attention_dim": 16,
        "pooled_projection_dim": 16,
        "axes_dims_rope": (8, 12, 12),
    },
    "Qwen-Image": _TWO_HEADS
    | {"num_layers": 2, "joint_attention_dim": 16, "axes_dims_rope": (8, 12, 12)},
    "Wan 14B": _TWO_HEADS | {"num_layers": 2, "text_dim": 16, "ffn_dim": 32},
    "SDXL": {
        "block_out_channels": (32, 32, 64),
        "layers_per_block": 1,
        "transformer_layers_per_block": (1, 1, 1),
        "attention_head_dim": (1, 1, 1),
        "cross_attention_dim": 16,
        "addition_time_embed_dim": 8,
        "projection_class_embeddings_input_dim": 64,
    },
    "SD 1.5": {
        "block_out_channels": (40, 80),
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        "layers_per_block": 1,
        "norm_num_groups": 8,
        "attention_head_dim": 1,
        "cross_attention_dim": 16,
    },
}
TINY = {
    name: replace(FAMILIES[name], config=FAMILIES[name].config | c) for name, c in _CONFIGS.items()
}
CALLS = {
    "AuraFlow": 3,
    "Ideogram 4": 2,
    "Flux": 3,
    "Qwen-Image": 2,
    "Wan 14B": 4,
    "SDXL": 14,
    "SD 1.5": 8,
}


def tiny(name, side=8, text=16, device="cpu", **changes):
    """A model of this family, and the inputs of a step."""
    pytest.importorskip("diffusers")  # which the tests under Wine lack
    model = TINY[name].create(**changes).to(device).requires_grad_(False)
    return model, TINY[name].inputs(model, side, text)


def step(model, inputs):
    with torch.no_grad():
        out = model(**inputs, return_dict=False)[0]
    return torch.cat([x.flatten() for x in out]) if isinstance(out, list) else out


class Block(torch.nn.Module):
    """The least model that calls torch's attention, for tests that need no diffusers."""

    def __init__(self, before=None):
        super().__init__()
        self.before = before

    def forward(self, x):
        if self.before is not None:
            self.before()
        return F.scaled_dot_product_attention(x, x.flip(2), x + 1)
