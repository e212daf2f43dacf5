"""The diffusers model families as published, each with the inputs of one denoising step."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

Inputs = dict[str, Any]


@dataclass(frozen=True)
class Family:
    """`inputs(model, side, text)` is a step on `side` x `side` latent tokens and `text` tokens."""

    class_name: str
    inputs: Callable[[Any, int, int], Inputs]
    config: dict[str, Any] = field(default_factory=dict)  # where the class's defaults differ

    def create(self, **changes: Any) -> nn.Module:
        import diffusers

        return getattr(diffusers, self.class_name)(**self.config | changes).eval()


def _noise(model: Any, *shape: int) -> Tensor:
    return torch.randn(shape, device=model.device, dtype=model.dtype)


def _time(model: Any, batch: int, value: float) -> Tensor:
    return torch.full((batch,), value, device=model.device, dtype=model.dtype)


def _grid(side: int, device: torch.device) -> Tensor:
    """Frame, row and column of each token of an image."""
    index = torch.arange(side * side, device=device)
    return torch.stack([index * 0, index // side, index % side], -1)


def _auraflow(model: Any, side: int, text: int) -> Inputs:
    config = model.config
    size = side * config.patch_size
    return {
        "hidden_states": _noise(model, 2, config.in_channels, size, size),
        "encoder_hidden_states": _noise(model, 2, text, config.joint_attention_dim),
        "timestep": _time(model, 2, 0.5),
    }


def _ideogram(model: Any, side: int, text: int) -> Inputs:
    """The conditional step. The prompt fills an eighth of the text, which is padded on the left."""
    tokens = text + side * side
    index = torch.arange(tokens, device=model.device)[None]
    padding = index < text - text // 8
    positions = [index[0, :text, None].expand(-1, 3), 65536 + _grid(side, model.device)]
    return {
        "hidden_states": _noise(model, 1, tokens, model.config.in_channels),
        "encoder_hidden_states": _noise(model, 1, tokens, model.config.llm_features_dim),
        "timestep": _time(model, 1, 0.5),
        "position_ids": torch.cat(positions)[None],
        "segment_ids": torch.where(padding, -1, 1),
        "indicator": torch.where(padding, 0, torch.where(index < text, 3, 2)),
    }


def _flux(model: Any, side: int, text: int) -> Inputs:
    config = model.config
    return {
        "hidden_states": _noise(model, 1, side * side, config.in_channels),
        "encoder_hidden_states": _noise(model, 1, text, config.joint_attention_dim),
        "pooled_projections": _noise(model, 1, config.pooled_projection_dim),
        "timestep": _time(model, 1, 0.5),
        "img_ids": _grid(side, model.device),
        "txt_ids": torch.zeros(text, 3, device=model.device, dtype=torch.long),
    }


def _qwen_image(model: Any, side: int, text: int) -> Inputs:
    """The last quarter of the text is padding."""
    config = model.config
    return {
        "hidden_states": _noise(model, 1, side * side, config.in_channels),
        "encoder_hidden_states": _noise(model, 1, text, config.joint_attention_dim),
        "encoder_hidden_states_mask": torch.arange(text, device=model.device)[None] < text * 3 // 4,
        "timestep": _time(model, 1, 0.5),
        "img_shapes": [[(1, side, side)]],
    }


def _wan(model: Any, side: int, text: int) -> Inputs:
    """A clip `side` tokens high, in the proportions of 81 frames at 480 x 832."""
    config = model.config
    frames, width = side * 21 // 30, side * 52 // 30
    return {
        "hidden_states": _noise(model, 1, config.in_channels, frames, 2 * side, 2 * width),
        "encoder_hidden_states": _noise(model, 1, text, config.text_dim),
        "timestep": _time(model, 1, 500),
    }


def _unet(model: Any, side: int, text: int) -> Inputs:
    config = model.config
    inputs: Inputs = {
        "sample": _noise(model, 2, config.in_channels, side, side),
        "encoder_hidden_states": _noise(model, 2, text, config.cross_attention_dim),
        "timestep": _time(model, 2, 500),
    }
    if config.addition_embed_type is not None:
        pooled = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        inputs["added_cond_kwargs"] = {
            "text_embeds": _noise(model, 2, pooled),
            "time_ids": _noise(model, 2, 6),
        }
    return inputs


FAMILIES = {
    "AuraFlow": Family("AuraFlowTransformer2DModel", _auraflow, {"pos_embed_max_size": 9216}),
    "Ideogram 4": Family("Ideogram4Transformer2DModel", _ideogram),
    "Flux": Family("FluxTransformer2DModel", _flux),
    "Qwen-Image": Family("QwenImageTransformer2DModel", _qwen_image),
    "Wan 14B": Family("WanTransformer3DModel", _wan),
    "SDXL": Family(
        "UNet2DConditionModel",
        _unet,
        {
            "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
            "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
            "block_out_channels": (320, 640, 1280),
            "transformer_layers_per_block": (1, 2, 10),
            "attention_head_dim": (5, 10, 20),  # in this class, the numbers of heads
            "cross_attention_dim": 2048,
            "use_linear_projection": True,
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 256,
            "projection_class_embeddings_input_dim": 2816,
        },
    ),
    "SD 1.5": Family("UNet2DConditionModel", _unet, {"cross_attention_dim": 768}),
}
