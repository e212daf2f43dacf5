"""Runs a model's attention layers inside `scope` layers, without touching any `forward`.

Libraries that wrap a model replace, copy and rebind its `forward`. So the wrapper goes around all
that, on the class's `__call__`, and acts only on instances that carry a mark. A shallow copy of a
module shares its mark, and runs its own weights. torch's forward hooks would not do: they miss
KeyboardInterrupt, and torch.compile reuses a graph that was made without them.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, TypeVar

from torch import Tensor, nn

from ...router import Baseline, Caller, Request, function, scope
from ...router.scope import Layer
from ...router.steps import ORDINARY
from ...utils.torch_private import MODULE_CALL, starts_no_graph
from .models import denoisers, layers

# Takes the layer's name, then all eight of torch's arguments by position.
Handler = Callable[..., Tensor | None]

_MARK = "_sageattn256_layers"
_lock = threading.RLock()
_users: Counter[tuple[type, str]] = Counter()  # of each wrapped method

_Self = TypeVar("_Self", bound="Interception")


class Interception:
    """Runs each denoiser and attention layer in `layer_for(name, module)` until `undo()`.

    Where several interceptions cover a module, the newest gets its calls. None keeps it alive.
    """

    def __init__(self, pipe: Any, layer_for: Callable[[str, nn.Module], Layer]) -> None:
        self._layers: list[tuple[weakref.ref[nn.Module], Layer, bool]] = []
        for name, denoiser in denoisers(pipe).items():
            for path, module, expects_call in layers(name, denoiser):
                layer = layer_for(path, module)
                layer.expects_call = expects_call
                self._layers.append((weakref.ref(module), layer, module is denoiser))
        self._changes = ExitStack()
        self._apply()

    def undo(self) -> None:
        """Put everything back. Calling it again does nothing."""
        with _lock:
            self._changes.close()
            self._layers.clear()

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """The models as without this interception, for timing one model both ways."""
        with _lock:
            self._changes.close()
        try:
            yield
        finally:
            self._apply()

    def _apply(self) -> None:
        with _lock:
            self._changes.callback(function.install())
            for reference, layer, is_denoiser in self._layers:
                if (module := reference()) is not None:
                    self._changes.callback(_mark(module, layer))
                    # `torch.compile(model)` has bound the first method, and `model.compile()`
                    # the second. Whichever came before the patch, the other is still looked up.
                    for method in ("__call__", MODULE_CALL)[: 1 + is_denoiser]:
                        self._changes.callback(_wrap(type(module), method))

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def intercept(pipe: Any, handler: Handler) -> Interception:
    """Send the denoisers' attention calls to `handler`; where it returns None, torch's runs."""

    def handle(
        caller: Caller,
        baseline: Baseline,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor | None:
        args = caller.layer, query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
        return scope.UNROUTED.run(handler, args, {})

    def layer_for(name: str, module: nn.Module) -> Layer:
        layer = Layer(name, None, {ORDINARY: Request(keep_exact="intercepted")}, scope.Progress())
        layer.handler = handle
        return layer

    return Interception(pipe, layer_for)


class _Mark:
    """The layers of all the interceptions that cover one module."""

    def __init__(self) -> None:
        self.layers: list[Layer] = []
        self.newest: Layer | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A deep copy or a pickle gets None: nobody could undo its patch."""
        return type(None), ()


def _mark(module: nn.Module, layer: Layer) -> Callable[[], None]:
    """Returns what takes the layer off the module again."""
    mark = vars(module)[_MARK] = vars(module).get(_MARK) or _Mark()
    mark.layers.append(layer)
    mark.newest, reference = layer, weakref.ref(module)

    def unmark() -> None:
        mark.layers.remove(layer)
        mark.newest = mark.layers[-1] if mark.layers else None
        if mark.newest is None and (module := reference()) is not None:
            vars(module).pop(_MARK, None)

    return unmark


def _wrap(cls: type, method: str) -> Callable[[], None]:
    """Wrap a method of this class, unless that is done. Returns what gives up this use of it."""
    if not _users[cls, method] and not hasattr(vars(cls).get(method), "displaced"):
        setattr(cls, method, _wrapper(cls, method, vars(cls).get(method)))
    _count_use(cls, method, 1)

    def unwrap() -> None:
        _count_use(cls, method, -1)
        # A wrapper that someone has wrapped since stays, and passes calls through.
        if not _users[cls, method] and hasattr(wrapper := vars(cls).get(method), "displaced"):
            delattr(cls, method)
            if wrapper.displaced is not None:  # type: ignore[union-attr]
                setattr(cls, method, wrapper.displaced)  # type: ignore[union-attr]

    return unwrap


def _count_use(cls: type, method: str, change: int) -> None:
    _users[cls, method] += change
    if _users[cls, method] < 2:
        scope.wrapped_classes = " ".join(sorted(kind.__qualname__ for kind, _ in +_users))


@cache  # the same function for the next patch, which can then reuse compiled graphs
def _wrapper(cls: Any, method: str, own: Callable[..., Any] | None) -> Callable[..., Any]:
    @starts_no_graph
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        inner = getattr(super(cls, module), method) if own is None else own.__get__(module)
        mark = getattr(module, _MARK, None)
        if mark is None or mark.newest is None:
            return inner(*args, **kwargs)
        return mark.newest.run(inner, args, kwargs)

    vars(call)["displaced"] = own
    return call
