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
    inputs: dict  # beside those that most take; ... leaves one out


def _prompt(tokens=TEXT):
    """The mask of a prompt whose last two tokens are padding."""
    return torch.arange(tokens)[None] < tokens - 2


def _ids(tokens, axes=3):
    return torch.arange(tokens)[:, None].repeat(1, axes)


def minimax_h3_inputs(text=TEXT, references=4, audio=6, video=IMAGE):
    """Text, a sound and a picture as references, then the audio and the video."""
    tags = torch.tensor([1] * text + [2] * 2 + [0] * references + [2] * audio + [0] * video)
    names = "video_indices", "text_indices", "audio_indices"
    return {name: (tags == tag).nonzero()[:, 0] for tag, name in enumerate(names)} | {
        "hidden_states": randn(1, references + video, 4),
        "audio_hidden_states": randn(1, 2 + audio, 4),
        "encoder_hidden_states": randn(1, text, 16),
        "timestep_indices": torch.zeros_like(tags),
        "token_tags": tags,
        "position_ids": _ids(len(tags)),
    }


def qwen_image_21_inputs(side=SIDE):
    """A reference of eight tokens fills two of the prompt's slots. The last slot is padding."""
    slots = [False, True, True, False, False, False] + side * side // 4 * [True]
    return {
        "hidden_states": randn(1, 8 + side * side, 4),
        "encoder_hidden_states_mask": torch.arange(TEXT)[None] < TEXT - 1,
        "img_shapes": [[(1, 2, 4), (1, side, side)]],
        "img_mask": torch.tensor([slots]),
    }


def _ideogram_46_inputs(references=4):
    indicator = torch.tensor([TEXT * [3] + references * [5] + IMAGE * [2]])
    return {
        "hidden_states": randn(1, indicator.shape[1], 4),
        "reference_hidden_states": randn(1, TEXT + references, 16),
        "position_ids": _ids(indicator.shape[1])[None],
        "segment_ids": None,
        "indicator": indicator,
    }


def _table():
    video = randn(1, 4, 1, 2 * SIDE, 2 * SIDE)
    return {
        "MiniMax-H3": Model(
            "MiniMaxH3Transformer3DModel",
            2,
            _HEADS
            | {"hidden_size": 32, "num_refiner_layers": 1, "ffn_dim": 32, "text_dim": 16}
            | {"in_channels": 1, "audio_in_channels": 4, "rope_freq_dim": 4}
            | {"time_embed_hidden_dim": 16, "time_embed_dim": 16},
            minimax_h3_inputs(),
        ),
        "LTX-2": Model(
            "LTX2VideoTransformer3DModel",
            6,
            _HEADS
            | {"in_channels": 4, "out_channels": 4, "cross_attention_dim": 64}
            | {"audio_in_channels": 4, "audio_out_channels": 4, "audio_cross_attention_dim": 32}
            | {"audio_num_attention_heads": 2, "audio_attention_head_dim": 16}
            | {"caption_channels": 16},
            {"audio_hidden_states": randn(1, 5, 4), "audio_num_frames": 5}
            | {"audio_encoder_hidden_states": randn(1, TEXT, 16)}
            | {"encoder_attention_mask": _prompt(), "audio_encoder_attention_mask": _prompt()}
            | {"num_frames": 1, "height": SIDE, "width": SIDE},
        ),
        "Qwen-Image 2.1": Model(
            "QwenImage21Transformer2DModel",
            4,
            _HEADS
            | {"in_channels": 4, "out_channels": 4, "context_in_dim": 16, "axes_dims_rope": _ROPE},
            qwen_image_21_inputs(),
        ),
        "Ideogram 4.6": Model(
            "Ideogram46Transformer2DModel",
            1,
            {"num_layers": 1, "num_attention_heads": 1, "intermediate_size": 32, "adaln_dim": 16}
            | {"in_channels": 4, "ref_in_channels": 16, "llm_features_dim": 16},
            _ideogram_46_inputs(),
        ),
        "Z-Image": Model(
            "ZImageTransformer2DModel",
            3,
            {"in_channels": 4, "dim": 64, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2}
            | {"n_kv_heads": 2, "cap_feat_dim": 16, "axes_dims": _ROPE},
            {"hidden_states": ..., "encoder_hidden_states": ..., "timestep": ...}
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
NEWEST = ("MiniMax-H3", "LTX-2", "Qwen-Image 2.1", "Ideogram 4.6")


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
    return model, {name: x for name, x in inputs.items() if x is not ...}, calls
