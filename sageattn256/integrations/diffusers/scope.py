"""Sends torch's attention to a handler, on one thread and for the length of one call.

A stand-in takes the place of `F.scaled_dot_product_attention` while any thread is in such a call.
A TorchFunctionMode would tax every other operator, and torch.compile cannot trace
`Tensor.unflatten` within one.

A UNet is bound by the host, and between two of its layers the CPU's caches go cold, so each Python
frame here costs a microsecond or two. A call that a layer has left to torch before passes through
only `Forward.call` and `_stand_in`.
"""

import threading
import types
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ...stats import Repeat


class Attend:
    """Is called with all eight of torch's arguments by position. None leaves the call to torch."""

    def __init__(self) -> None:
        # A call to count and leave to torch without asking, when it has no optional argument.
        self.repeat: Repeat | None = None

    def __call__(self, *args: Any) -> Tensor | None:
        return None


class _State:
    def __init__(self) -> None:
        self.attend: Attend | None = None


class _Thread(threading.local):
    """Holds the state at one remove, as each use of a thread-local is slow."""

    def __init__(self) -> None:
        self.state = _State()


class _Trace(_State):
    """The state that a trace changes, as torch.compile can neither lock nor set a thread's state.

    Every change is undone within the same trace, so no other code ever sees one.
    """

    def __init__(self) -> None:
        super().__init__()
        self.displaced: Callable[..., Tensor] | None = None


DECLINE = Attend()

_thread = _Thread()
_trace = _Trace()
_lock = threading.Lock()
_scopes = 0  # outermost scopes that are open, over all threads
_displaced: Callable[..., Tensor] = F.scaled_dot_product_attention


class Forward:
    """A module's `forward`, with its attention calls going to `attend` while that is set."""

    def __init__(self, module: nn.Module, custom: Callable[..., Any] | None) -> None:
        self.module = module
        self.custom = custom  # a `forward` that someone had set on the instance
        self.unbound = type(module).forward  # if bound, torch 2.8 compiles anew for each module
        self.bound = types.MethodType(self.unbound, module) if custom is None else custom
        self.attend: Attend | None = None

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        attend = self.attend
        if attend is not None and not is_dynamo_compiling():
            state = _thread.state
            if (outer := state.attend) is not None:  # the denoiser has put the stand-in in place
                try:
                    state.attend = attend
                    return self.bound(*args, **kwargs)
                finally:
                    state.attend = outer
        forward = self.custom
        if forward is None:
            forward, args = self.unbound, (self.module, *args)
        return forward(*args, **kwargs) if attend is None else run(attend, forward, args, kwargs)


def run(attend: Attend, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `function`, with this thread's attention calls going to `attend`."""
    # A graph break inside a `try` makes torch.compile run this function eagerly. So the choice
    # between the two ways has to be made here, where it is then made again.
    if is_dynamo_compiling():
        saved = _trace.attend, _trace.displaced, F.scaled_dot_product_attention
        try:
            if saved[2] is not _stand_in:
                _trace.displaced, F.scaled_dot_product_attention = saved[2], _stand_in
            _trace.attend = attend
            return function(*args, **kwargs)
        finally:
            _trace.attend, _trace.displaced = saved[:2]
            if saved[2] is not _stand_in:
                F.scaled_dot_product_attention = saved[2]

    state = _thread.state
    outer = state.attend
    if outer is None:
        _open()
    try:
        state.attend = attend
        return function(*args, **kwargs)
    finally:
        state.attend = outer
        if outer is None:
            _close()


def current() -> Attend | None:
    """Where an attention call would go now."""
    return _thread.state.attend if _trace.attend is None else _trace.attend


def _open() -> None:
    global _scopes, _displaced
    with _lock:
        if _scopes == 0 and F.scaled_dot_product_attention is not _stand_in:
            _displaced, F.scaled_dot_product_attention = F.scaled_dot_product_attention, _stand_in
        _scopes += 1


def _close() -> None:
    global _scopes
    with _lock:
        _scopes -= 1
        if _scopes == 0 and F.scaled_dot_product_attention is _stand_in:
            F.scaled_dot_product_attention = _displaced


def _stand_in(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if is_dynamo_compiling():
        state: _State = _trace
        attend = current()
    else:
        state = _thread.state
        attend = state.attend
        plain = attn_mask is None and scale is None and not (dropout_p or is_causal or enable_gqa)
        if plain and attend is not None and (repeat := attend.repeat) is not None:
            try:
                same = repeat[0] == (query.shape, key.shape, query.device)
            except RuntimeError:  # a nested tensor has no shape
                same = False
            if same:
                next(repeat[1])
                return _displaced(query, key, value)
    if attend is not None:
        outer = state.attend
        try:
            state.attend = DECLINE  # the handler may call torch's attention itself
            out = attend(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        finally:
            state.attend = outer
        if out is not None:
            return out
    exact = _displaced if _trace.displaced is None else _trace.displaced
    return exact(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
