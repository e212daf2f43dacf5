"""Where a joint model's text lies among the keys of its attention, so that it can stay dense.

Audio and references count as text where the model packs them beside it.
"""

import math
import re
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ...router.request import Span
from .models import argument_names, argument_reader

_TEXT = "encoder_hidden_states"
_TEXT_ARGUMENT = re.compile("encoder_hidden|text|txt|cap_|prompt|input_ids")
_CROSS_ATTENTION = re.compile(r"attn2|cross_?att")
_video_starts = WeakIdKeyDictionary()  # by MiniMax-H3's `audio_indices`


def _longest(*states: Tensor | None) -> int:
    """Ideogram 4.6 pads its references on the left, by the text that comes before them."""
    return max(x.shape[1] for x in states if x is not None)


def _with_registers(text: Tensor) -> int:
    """AuraFlow puts learned tokens before the text."""
    return 8 + text.shape[1]


def _longest_caption(captions: list[Any]) -> int:
    """Z-Image pads each to a multiple of 32. Nested lists are its omni mode, of another layout."""
    return max(0 if isinstance(x, list) else 32 * math.ceil(len(x) / 32) for x in captions)


def _prefix(slots: Tensor, shapes: list[list[tuple[int, ...]]]) -> int:
    """Qwen-Image 2.1 mixes text and references before the last image. A slot holds one text token,
    or four of an image."""
    sizes = [math.prod(shape) for shape in shapes[0]]
    return slots.shape[1] - sum(sizes) // 4 + sum(sizes[:-1])


def _before_the_video(audio: Tensor, text: Tensor) -> int:
    """MiniMax-H3 packs text, references, audio and video, in that order.

    Reading the indices waits for the GPU, so it is done once for a generation, and not in the
    capture of a CUDA graph that follows a first run.
    """
    if audio not in _video_starts:
        _video_starts[audio] = int(torch.cat([text, audio]).max()) + 1
    return _video_starts[audio]


class _Layout(NamedTuple):
    first: bool  # else last
    tokens: Callable[..., int] = _longest
    arguments: tuple[str, ...] = (_TEXT,)  # those of `forward` that `tokens` takes
    split_whole: bool = False  # as in `Request`


_LAYOUTS = {
    "AuraFlowTransformer2DModel": _Layout(True, _with_registers),
    "ChromaTransformer2DModel": _Layout(True),
    "CogVideoXTransformer3DModel": _Layout(True),
    "Flux2Transformer2DModel": _Layout(True),
    "FluxTransformer2DModel": _Layout(True),
    "HunyuanVideoTransformer3DModel": _Layout(False),
    "Ideogram46Transformer2DModel": _Layout(True, _longest, (_TEXT, "reference_hidden_states")),
    "Krea2Transformer2DModel": _Layout(True),
    "MiniMaxH3Transformer3DModel": _Layout(
        True, _before_the_video, ("audio_indices", "text_indices"), split_whole=True
    ),
    "MochiTransformer3DModel": _Layout(False),
    "QwenImage21Transformer2DModel": _Layout(True, _prefix, ("img_mask", "img_shapes")),
    "QwenImageTransformer2DModel": _Layout(True),
    "SD3Transformer2DModel": _Layout(False),
    "ZImageTransformer2DModel": _Layout(False, _longest_caption, ("cap_feats",)),
}


def _layout_of(denoiser: nn.Module) -> _Layout | None:
    names = (kind.__name__ for kind in type(denoiser).__mro__)
    return next((_LAYOUTS[name] for name in names if name in _LAYOUTS), None)


def is_split_whole(denoiser: nn.Module) -> bool:
    return (layout := _layout_of(denoiser)) is not None and layout.split_whole


def hides_text(denoiser: nn.Module) -> bool:
    """Whether a model of unknown layout takes a prompt, and has no cross-attention for it."""
    return (
        _layout_of(denoiser) is None
        and any(map(_TEXT_ARGUMENT.search, argument_names(denoiser)))
        and not any(_CROSS_ATTENTION.search(name) for name, _ in denoiser.named_modules())
    )


def text_finder(denoiser: nn.Module) -> Callable[[Any, Any], Span] | None:
    """A function from a forward pass's arguments to its text, if this model's layout is known.

    Where ranks share text and image one by one, that is the text within one rank's tokens.
    """
    if (layout := _layout_of(denoiser)) is None:
        return None
    readers = [argument_reader(denoiser, name) for name in layout.arguments]
    model = weakref.proxy(denoiser)

    def find(args: Any, kwargs: Any) -> Span:
        values = [read(args, kwargs) for read in readers]
        tokens = 0 if values[0] is None else layout.tokens(*values)
        config = None if layout.split_whole else getattr(model, "_parallel_config", None)
        if shared := getattr(config, "context_parallel_config", None):
            tokens = math.ceil(tokens / (shared.ulysses_degree * shared.ring_degree))
        return (0, tokens) if layout.first or not tokens else (-tokens, None)

    return find
