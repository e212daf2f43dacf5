"""Small models of the diffusers families that the benchmark lacks, each with one step's inputs."""

from typing import NamedTuple

import diffusers
import torch
from tiny_models import CALLS, TINY, tiny
from torch import randn

SIDE, TEXT = 4, 6
IMAGE = SIDE * SIDE
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 1}
_ROPE = (8, 12, 12)


class Model(NamedTuple):
    class_name: str
    calls: int
    config: dict
    inputs: dict  # beside those that most take; None leaves one out


def _prompt(tokens=TEXT):
    """The mask of a prompt whose last two tokens are padding."""
    return torch.arange(tokens)[None] < tokens - 2


def _ids(tokens, axes=3):
    return torch.arange(tokens)[:, None].repeat(1, axes)


def _table():
    video = randn(1, 4, 1, 2 * SIDE, 2 * SIDE)
    return {
        "Z-Image": Model(
            "ZImageTransformer2DModel",
            3,
            {"in_channels": 4, "dim": 64, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2}
            | {"n_kv_heads": 2, "cap_feat_dim": 16, "axes_dims": _ROPE},
            {"hidden_states": None, "encoder_hidden_states": None, "timestep": None}
            | {"x": randn(2, 4, 1, 8, 16), "t": torch.rand(2)}
            | {"cap_feats": [randn(40, 16), randn(TEXT, 16)]},
        ),
        "HunyuanVideo": Model(
            "HunyuanVideoTransformer3DModel",
            3,
            _HEADS
            | {"in_channels": 4, "num_single_layers": 1, "num_refiner_layers": 1}
            | {"text_embed_dim": 16, "pooled_projection_dim": 8, "rope_axes_dim": _ROPE},
            {"hidden_states": video, "encoder_attention_mask": _prompt()}
            | {"pooled_projections": randn(1, 8), "guidance": torch.ones(1)},
        ),
        "HunyuanVideo 1.5": Model(
            "HunyuanVideo15Transformer3DModel",
            2,
            _HEADS
            | {"in_channels": 4, "patch_size": 2, "num_refiner_layers": 1, "text_embed_dim": 16}
            | {"text_embed_2_dim": 8, "image_embed_dim": 8, "rope_axes_dim": _ROPE},
            {"hidden_states": video, "encoder_attention_mask": _prompt()}
            | {"encoder_hidden_states_2": randn(1, 3, 8), "encoder_attention_mask_2": _prompt(3)}
            | {"image_embeds": randn(1, 2, 8)},
        ),
        "LTX-Video": Model(
            "LTXVideoTransformer3DModel",
            2,
            _HEADS | {"in_channels": 4, "cross_attention_dim": 64, "caption_channels": 16},
            {"encoder_attention_mask": _prompt(), "num_frames": 1, "height": SIDE, "width": SIDE},
        ),
        "Krea 2": Model(
            "Krea2Transformer2DModel",
            3,
            _HEADS
            | {"in_channels": 4, "num_key_value_heads": 1, "intermediate_size": 32}
            | {"text_hidden_dim": 32, "num_text_layers": 3, "text_intermediate_size": 32}
            | {"text_num_attention_heads": 1, "text_num_key_value_heads": 1}
            | {"num_layerwise_text_blocks": 1, "num_refiner_text_blocks": 1}
            | {"axes_dims_rope": _ROPE},
            {"encoder_hidden_states": randn(1, TEXT, 3, 32), "encoder_attention_mask": _prompt()}
            | {"position_ids": _ids(TEXT + IMAGE)},
        ),
        "Flux 2": Model(
            "Flux2Transformer2DModel",
            2,
            _HEADS
            | {"in_channels": 4, "num_single_layers": 1, "joint_attention_dim": 16}
            | {"axes_dims_rope": (8, 8, 8, 8), "guidance_embeds": False},
            {"img_ids": _ids(IMAGE, 4), "txt_ids": _ids(TEXT, 4)},
        ),
        "Chroma": Model(
            "ChromaTransformer2DModel",
            2,
            _HEADS
            | {"in_channels": 4, "num_single_layers": 1, "joint_attention_dim": 16}
            | {"axes_dims_rope": _ROPE, "approximator_hidden_dim": 16, "approximator_layers": 1},
            {"img_ids": _ids(IMAGE), "txt_ids": _ids(TEXT)},
        ),
        "SD 3": Model(
            "SD3Transformer2DModel",
            1,
            _HEADS
            | {"in_channels": 4, "joint_attention_dim": 16, "caption_projection_dim": 64}
            | {"pooled_projection_dim": 8, "pos_embed_max_size": 8},
            {"hidden_states": video[:, :, 0], "pooled_projections": randn(1, 8)},
        ),
        "CogVideoX": Model(
            "CogVideoXTransformer3DModel",
            1,
            _HEADS
            | {"in_channels": 4, "text_embed_dim": 16, "max_text_seq_length": TEXT}
            | {"sample_width": 2 * SIDE, "sample_height": 2 * SIDE, "sample_frames": 1},
            {"hidden_states": video.transpose(1, 2)},
        ),
        "Mochi": Model(
            "MochiTransformer3DModel",
            2,
            _HEADS | {"in_channels": 4, "pooled_projection_dim": 16, "text_embed_dim": 16},
            {"hidden_states": video, "encoder_attention_mask": torch.ones(1, TEXT) > 0},
        ),
    }


NAMES = [*TINY, *_table()]


def any_model(name):
    """A model of any family in NAMES, the inputs of a step, and its number of attention calls."""
    if name in TINY:
        return *tiny(name, SIDE, TEXT), CALLS[name]
    class_name, calls, config, own = _table()[name]
    inputs = {
        "hidden_states": randn(1, IMAGE, 4),
        "encoder_hidden_states": randn(1, TEXT, 16),
        "timestep": torch.ones(1),
    } | own
    model = getattr(diffusers, class_name)(**config).eval().requires_grad_(False)
    return model, {name: x for name, x in inputs.items() if x is not None}, calls
