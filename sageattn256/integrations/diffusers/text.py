"""Where a joint model's text lies among the tokens of its attention, so that it can stay dense."""

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from .clock import argument_reader

Span = tuple[int | None, int | None]  # a slice's ends
NO_TEXT: Span = (0, 0)


class _Layout(NamedTuple):
    first: bool  # else last
    extra: int = 0  # learned tokens that the model adds
    arguments: tuple[str, ...] = ("encoder_hidden_states",)  # each (batch, tokens, channels)


_LAYOUTS = {
    "AuraFlowTransformer2DModel": _Layout(True, extra=8),
    "ChromaTransformer2DModel": _Layout(True),
    "CogVideoXTransformer3DModel": _Layout(True),
    "Flux2Transformer2DModel": _Layout(True),
    "FluxTransformer2DModel": _Layout(True),
    "HunyuanVideo15Transformer3DModel": _Layout(
        False, arguments=("encoder_hidden_states", "encoder_hidden_states_2", "image_embeds")
    ),
    "HunyuanVideoTransformer3DModel": _Layout(False),
    "Krea2Transformer2DModel": _Layout(True),
    "MochiTransformer3DModel": _Layout(False),
    "QwenImageTransformer2DModel": _Layout(True),
    "SD3Transformer2DModel": _Layout(False),
}


def text_finder(denoiser: nn.Module) -> Callable[[Any, Any], Span] | None:
    """A function from a forward pass's arguments to its text, if this model's layout is known.

    Under context parallelism, that is the text within one rank's share of the tokens.
    """
    names = [kind.__name__ for kind in type(denoiser).__mro__]
    layout = next((_LAYOUTS[name] for name in names if name in _LAYOUTS), None)
    if layout is None:
        return None
    readers = [argument_reader(denoiser, name) for name in layout.arguments]
    split_on_entry = "encoder_hidden_states" in (getattr(denoiser, "_cp_plan", None) or {}).get(
        "", ()
    )
    model = weakref.proxy(denoiser)

    def find(args: Any, kwargs: Any) -> Span:
        found = (read(args, kwargs) for read in readers)
        tokens = layout.extra + sum(x.shape[1] for x in found if x is not None)
        config = getattr(model, "_parallel_config", None)
        if (shared := getattr(config, "context_parallel_config", None)) and not split_on_entry:
            tokens = math.ceil(tokens / (shared.ulysses_degree * shared.ring_degree))
        return (0, tokens) if layout.first or not tokens else (-tokens, None)

    return find
