"""`enable`: quantized attention for the whole process, whatever module or thread calls it."""

import threading
from typing import Any

from ..ops.sparse import span_of
from ..router import function, scope
from ..router.policy import Policy
from ..router.request import NO_TOKENS
from ..router.stats import Stats
from ..router.steps import ORDINARY

_NEEDS = {
    "profile": "the names of a model's layers",
    "exact_blocks": "the names of a model's layers",
    "exact_first_steps": "a pipeline's steps",
    "exact_last_steps": "a pipeline's steps",
    "dense_first_steps": "a pipeline's steps",
}

_lock = threading.RLock()
_layers: list[scope.Layer] = []  # of every `enable` that is in force, newest last


def layer_for_any_model(
    name: str, /, dense_tokens: slice | None = None, **options: Any
) -> tuple[scope.Layer, Stats]:
    """A layer with those of the patch's options that need no model, and what counts its calls."""
    for option, needed in _NEEDS.items():
        if option in options:
            raise TypeError(
                f"{option}={options[option]!r} needs {needed}, so only patch_diffusers takes it"
            )
    if "steps" in options:  # Policy's own parameter
        raise TypeError(f"unknown option steps={options['steps']!r}")
    policy, stats = Policy(**options), Stats()
    if dense_tokens is not None and not policy.sparse and options.get("density") is None:
        raise ValueError(f"dense_tokens={dense_tokens} needs a density or a max_error")
    tokens = NO_TOKENS if dense_tokens is None else span_of(dense_tokens)
    requests = {ORDINARY: policy.request(name, ORDINARY, tokens)}
    return scope.Layer(name, stats, requests, scope.Progress()), stats


class Enabled:
    """What `enable` returns: `stats` and `undo()`. As a context, it undoes."""

    def __init__(self, layer: scope.Layer, stats: Stats) -> None:
        self._layer, self.stats = layer, stats
        with _lock:
            self._uninstall = function.install()
            _layers.append(layer)
            scope.everywhere = layer

    def undo(self) -> None:
        """Put everything back. Calling it again does nothing."""
        with _lock:
            if self._layer in _layers:
                _layers.remove(self._layer)
                scope.everywhere = _layers[-1] if _layers else None
                self._uninstall()
                self.stats.retire()

    def __enter__(self) -> "Enabled":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def enable(
    *,
    always: bool = False,
    strict: bool = False,
    train: bool = False,
    max_error: float | None = None,
    density: float | None = None,
    dense_tokens: slice | None = None,
    **sageattn_options: Any,
) -> Enabled:
    """Route torch's attention, `flash_attn` and the `sageattention` alias, on every thread.

    The options are `patch_diffusers`'. Those that need a model's layers or steps are errors, so
    `max_error` and `density` hold from the first step. A patched model keeps its patch's options.
    Call this before importing code that imports torch's function by name.
    """
    flags = {"always": always, "strict": strict, "train": train}
    options = {**flags, "max_error": max_error, "density": density, **sageattn_options}
    return Enabled(*layer_for_any_model(function.NAME, dense_tokens, **options))
