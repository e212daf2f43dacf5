"""Where a ComfyUI model has its prompt in self-attention, so that those tokens can stay dense."""

import math
from collections.abc import Mapping
from typing import Any

from torch import nn

from ...utils.torch_private import uncompiled

_TEXT_FIRST = {
    "BooguTransformer2DModel",
    "Chroma",
    "CogVideoXTransformer3DModel",
    "Flux",
    "HunyuanVideo",
    "Ideogram4Transformer2DModel",
    "MageFlowTransformer2DModel",
    "MMDiT",  # AuraFlow and SD3
    "NextDiT",  # Z-Image and Lumina 2
    "OmniGen2Transformer2DModel",
    "PixDiT_T2I",
    "QwenImageTransformer2DModel",
    "SingleStreamDiT",  # Krea 2
}
_TEXT_LAST = {"ErnieImageModel", "Flux3", "JoyImageTransformer3DModel", "LensTransformer2DModel"}
_VIDEO_LAST = {"MiniMaxH3Model"}  # after the text, the references and the audio
_CROSS_ATTENTION = {
    "Kandinsky5",
    "LTXBaseModel",
    "LTXVModel",
    "MiniTrainDIT",  # Anima and Cosmos Predict 2
    "UNetModel",
    "WanModel",
}
# What a model puts beside the prompt: HunyuanVideo's glyphs and image features.
_BESIDE_PROMPT = "txt_byt5", "clip_fea"


def text_tokens(denoiser: nn.Module, inputs: Mapping[str, Any]) -> slice | None:
    """`inputs` are the arguments of ComfyUI's `apply_model`."""
    denoiser = uncompiled(denoiser)
    classes = _classes(denoiser)
    if classes & _VIDEO_LAST and "latent_shapes" in inputs:
        sides = zip(inputs["latent_shapes"][0][2:], vars(denoiser)["patch_size"], strict=True)
        return slice(0, -math.prod(math.ceil(side / patch) for side, patch in sides))
    prompt = inputs.get("txt_states", inputs.get("c_crossattn"))  # FLUX 3 prepares its own
    if prompt is None or classes.isdisjoint(_TEXT_FIRST | _TEXT_LAST):
        return None
    beside = (inputs[name] for name in _BESIDE_PROMPT if inputs.get(name) is not None)
    count = sum(x.size(1) for x in (prompt, *beside))
    if hasattr(denoiser, "register_tokens"):  # AuraFlow's
        count += denoiser.get_parameter("register_tokens").size(1)
    count += -count % (getattr(denoiser, "pad_tokens_multiple", None) or 1)
    # HunyuanVideo has its text last in ComfyUI 0.3.
    blocks = getattr(denoiser, "double_blocks", ())
    if classes & _TEXT_LAST or any(getattr(block, "flipped_img_txt", False) for block in blocks):
        return slice(-count, None)
    return slice(0, count)


def text_note(denoiser: nn.Module, text: slice | None) -> str:
    """What sparse calls made of the prompt."""
    if text is None:
        if _classes(uncompiled(denoiser)) & _CROSS_ATTENTION:
            return "The text stayed dense: it has its own cross-attention"
        return "No text tokens were found to keep dense"
    if text.stop is None:
        return f"The text stayed dense: the last {-text.start} tokens"
    if text.stop < 0:
        return f"Text, references and audio stayed dense: all but the last {-text.stop} tokens"
    return f"The text stayed dense: the first {text.stop} tokens"


def _classes(denoiser: nn.Module) -> set[str]:
    return {cls.__name__ for cls in type(denoiser).__mro__}
