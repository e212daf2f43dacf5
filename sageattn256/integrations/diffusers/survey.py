"""The first pass: which attention calls a generation makes, and in what order."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from ... import backends
from ...profile import LayerCall
from ...tuning.call import CallShape, Sdpa
from .hooks import intercept
from .models import denoisers

# A layer may make calls of several kinds, such as one for text and one for an image prompt.
LayerAndShape = tuple[str, CallShape]


@dataclass
class Survey:
    counts: Counter[LayerAndShape] = field(default_factory=Counter)
    # Each denoiser's longest forward pass: a cache makes some of them skip layers.
    forwards: dict[str, tuple[LayerCall, ...]] = field(default_factory=dict)


def survey(
    pipe: Any, run: Callable[[], object], backend: str | None, on_call: Callable[[], object]
) -> Survey:
    found = Survey()
    current: dict[str, list[LayerCall]] = {name: [] for name in denoisers(pipe)}

    def end_forward(name: str) -> None:
        if len(current[name]) > len(found.forwards.get(name, ())):
            found.forwards[name] = tuple(current[name])
        current[name].clear()

    def note(layer: str, *arguments: Any) -> None:
        call = Sdpa(*arguments)
        backends.select(call.query.device, backend)  # raises now, not after a whole generation
        found.counts[layer, call.kind] += 1
        heads = call.query.size(-3) if call.query.ndim > 2 else 1
        current[layer.partition(".")[0]].append(LayerCall(layer, heads, call.query.size(-1)))
        on_call()

    with intercept(pipe, note), ExitStack() as hooks:
        for name, denoiser in denoisers(pipe).items():
            hook = denoiser.register_forward_hook(lambda *_, name=name: end_forward(name))
            hooks.callback(hook.remove)
        run()
    return found
