"""Where a ComfyUI model has its prompt in self-attention, so that those tokens can stay dense."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ...utils.torch_private import uncompiled

_TEXT_FIRST = {
    "Flux",
    "HunyuanVideo",
    "Ideogram4Transformer2DModel",
    "MMDiT",  # AuraFlow and SD3
    "NextDiT",  # Z-Image and Lumina 2
    "QwenImageTransformer2DModel",
    "SingleStreamDiT",  # Krea 2
}
_TEXT_LAST = {"ErnieImageModel"}
_CROSS_ATTENTION = {"LTXBaseModel", "LTXVModel", "UNetModel", "WanModel"}
# What a model puts beside the prompt: HunyuanVideo's glyphs and image features.
_PROMPTS = "c_crossattn", "txt_byt5", "clip_fea"


def text_tokens(denoiser: nn.Module, inputs: Mapping[str, Any]) -> slice | None:
    """`inputs` are the arguments of ComfyUI's `apply_model`."""
    denoiser = uncompiled(denoiser)
    classes = _classes(denoiser)
    if inputs.get("c_crossattn") is None or classes.isdisjoint(_TEXT_FIRST | _TEXT_LAST):
        return None
    count = sum(inputs[name].size(1) for name in _PROMPTS if inputs.get(name) is not None)
    if hasattr(denoiser, "register_tokens"):  # AuraFlow's
        count += denoiser.get_parameter("register_tokens").size(1)
    count += -count % (getattr(denoiser, "pad_tokens_multiple", None) or 1)
    # HunyuanVideo has its text last in ComfyUI 0.3.
    blocks = getattr(denoiser, "double_blocks", ())
    if classes & _TEXT_LAST or any(getattr(block, "flipped_img_txt", False) for block in blocks):
        return slice(-count, None)
    return slice(0, count)


def text_note(denoiser: nn.Module, text: slice | None) -> str:
    if text is not None:
        end, count = ("last", -text.start) if text.stop is None else ("first", text.stop)
        return f"Under a density, the text stays dense: the {end} {count} tokens"
    if _classes(uncompiled(denoiser)) & _CROSS_ATTENTION:
        return "Under a density, the text stays dense: it has its own cross-attention"
    return "Under a density, no text tokens were found to keep dense"


def _classes(denoiser: nn.Module) -> set[str]:
    return {cls.__name__ for cls in type(denoiser).__mro__}
