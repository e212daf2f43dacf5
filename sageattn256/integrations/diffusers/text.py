"""Where a joint model's text lies among the tokens of its attention, so that it can stay dense."""

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...router.request import Span
from .models import argument_reader


def _length(states: Tensor) -> int:
    return states.shape[1]


def _longest_caption(captions: list[Any]) -> int:
    """Z-Image pads each to a multiple of 32. Nested lists are its omni mode, of another layout."""
    return max(0 if isinstance(x, list) else 32 * math.ceil(len(x) / 32) for x in captions)


class _Layout(NamedTuple):
    first: bool  # else last
    extra: int = 0  # learned tokens that the model adds
    argument: str = "encoder_hidden_states"
    tokens: Callable[[Any], int] = _length  # of that argument


_LAYOUTS = {
    "AuraFlowTransformer2DModel": _Layout(True, extra=8),
    "ChromaTransformer2DModel": _Layout(True),
    "CogVideoXTransformer3DModel": _Layout(True),
    "Flux2Transformer2DModel": _Layout(True),
    "FluxTransformer2DModel": _Layout(True),
    "HunyuanVideoTransformer3DModel": _Layout(False),
    "Krea2Transformer2DModel": _Layout(True),
    "MochiTransformer3DModel": _Layout(False),
    "QwenImageTransformer2DModel": _Layout(True),
    "SD3Transformer2DModel": _Layout(False),
    "ZImageTransformer2DModel": _Layout(False, argument="cap_feats", tokens=_longest_caption),
}


def text_finder(denoiser: nn.Module) -> Callable[[Any, Any], Span] | None:
    """A function from a forward pass's arguments to its text, if this model's layout is known.

    Under context parallelism, that is the text within one rank's share of the tokens.
    """
    names = [kind.__name__ for kind in type(denoiser).__mro__]
    layout = next((_LAYOUTS[name] for name in names if name in _LAYOUTS), None)
    if layout is None:
        return None
    read = argument_reader(denoiser, layout.argument)
    model = weakref.proxy(denoiser)

    def find(args: Any, kwargs: Any) -> Span:
        text = read(args, kwargs)
        tokens = layout.extra + (0 if text is None else layout.tokens(text))
        config = getattr(model, "_parallel_config", None)
        if shared := getattr(config, "context_parallel_config", None):
            tokens = math.ceil(tokens / (shared.ulysses_degree * shared.ring_degree))
        return (0, tokens) if layout.first or not tokens else (-tokens, None)

    return find
