"""Sends torch's attention to a handler, on one thread and for the length of one call.

A stand-in takes the place of `F.scaled_dot_product_attention` while any thread is in such a call.
A TorchFunctionMode would tax every other operator, and torch.compile cannot trace
`Tensor.unflatten` within one.

A UNet is bound by the host, and between two of its layers the CPU's caches go cold, so each Python
frame here costs a microsecond or two. A call that is left to torch passes through only
`Forward.call` and the stand-in, once the router's memo has it.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from ...router import TORCH, USUAL, Request, Rival, scaled_dot_product_attention, slot
from ...router.stats import layer_family
from ...utils.torch_private import cudnn_enabled, flash_enabled, torch_attention


class Attend:
    """Where one layer's calls go: `serve`, which is called as `Router.serve` is."""

    def __init__(self, name: str, serve: Callable[..., Any], request: Request) -> None:
        self.name = name
        # A graph that held the layer's own name could not serve the blocks that repeat it.
        self.family = layer_family(name)
        self.serve = serve
        self.request = request
        self.memo: Mapping[Hashable, Any] = {}  # that of the router behind `serve`, if there is one
        # Of a denoiser: is given the arguments of each forward pass, before it runs.
        self.begin: Callable[[Any, Any], None] | None = None
        # Of a layer that should make a call: set on entering it, and cleared by the call.
        self.expects_call = False
        self.awaited: object = None

    @property
    def label(self) -> str:
        return self.family if is_dynamo_compiling() else self.name

    def missed(self) -> None:
        """The layer has run without calling torch's attention."""


class _State:
    # Without slots, torch 2.13 loses a traced assignment that follows a higher-order operator, such
    # as FlexAttention or an autograd function.
    __slots__ = ("attend",)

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

    __slots__ = ("awaiting",)

    def __init__(self) -> None:
        super().__init__()
        self.awaiting = False  # in place of `Attend.awaited`


DECLINE = Attend("", lambda *_, **__: None, Request())

_NOTHING_SET = {"attn_mask": None, "dropout_p": 0.0, "is_causal": False}  # as UNets call it

_thread = _Thread()
_trace = _Trace()
_scopes = 0  # outermost scopes that are open, over all threads
_displaced: slot.Attention = torch_attention


class Forward:
    """A module's `forward`, with its attention calls going to `attend` while that is set."""

    def __init__(self, module: nn.Module, custom: Callable[..., Any] | None) -> None:
        # The module holds this object. A cycle would keep its weights until a garbage collection.
        self.module: Callable[[], Any] = weakref.ref(module)
        self.custom = custom  # a `forward` that someone had set on the instance
        self.unbound = type(module).forward  # if bound, torch 2.8 compiles anew for each module
        self.attend: Attend | None = None

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        attend = self.attend
        if attend is not None and attend.begin is not None:
            attend.begin(args, kwargs)
        forward = self.custom
        if forward is None:
            if (module := self.module()) is None:
                raise ReferenceError("a patched module's forward was kept, but the module was not")
            forward, args = self.unbound, (module, *args)
        if attend is None:
            return forward(*args, **kwargs)
        if is_dynamo_compiling() or (outer := (state := _thread.state).attend) is None:
            return run(attend, forward, args, kwargs)
        try:  # as in `run`, but the denoiser has put the stand-in in place
            state.attend, attend.awaited = attend, state
            result = forward(*args, **kwargs)
        finally:
            state.attend = outer
        if attend.awaited is state and attend.expects_call:
            attend.missed()
        return result


def run(attend: Attend, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `function`, with this thread's attention calls going to `attend`."""
    # A graph break inside a `try` makes torch.compile run this function eagerly. So the choice
    # between the two ways has to be made here, where it is then made again.
    if is_dynamo_compiling():
        outer, displaced = _trace.attend, F.scaled_dot_product_attention
        try:
            if outer is None:
                F.scaled_dot_product_attention = _new_stand_in(displaced, TORCH)
            _trace.attend, _trace.awaiting = attend, attend.expects_call
            result = function(*args, **kwargs)
            missed = _trace.awaiting
        finally:
            _trace.attend, _trace.awaiting = outer, False
            if outer is None:
                F.scaled_dot_product_attention = displaced
    else:
        state = _thread.state
        outer = state.attend
        if outer is None:
            _open()
        try:
            state.attend, attend.awaited = attend, state
            result = function(*args, **kwargs)
        finally:
            state.attend = outer
            if outer is None:
                _close()
        missed = attend.expects_call and attend.awaited is state
    if missed:
        attend.missed()
    return result


def note_call() -> None:
    """The current layer is making the call that it was expected to make."""
    if _trace.attend is not None:
        _trace.awaiting = False
    elif (attend := _thread.state.attend) is not None:
        attend.awaited = None


def current() -> Attend | None:
    """Where an attention call would go now."""
    return _thread.state.attend if _trace.attend is None else _trace.attend


def _open() -> None:
    global _scopes, _displaced
    with slot.lock:
        if _scopes == 0:
            slot.mend_causal_masks()
            _displaced = slot.get()
            slot.put(_stand_in(_displaced))
        _scopes += 1


def _close() -> None:
    global _scopes
    with slot.lock:
        _scopes -= 1
        if _scopes == 0 and slot.get() is _stand_in(_displaced):
            slot.put(_displaced)


@functools.lru_cache(8)
def _stand_in(displaced: slot.Attention) -> slot.Attention:
    exact = _exact(displaced)
    return _new_stand_in(displaced, TORCH if exact is torch_attention else Rival.like_torch(exact))


def _exact(displaced: slot.Attention) -> slot.Attention:
    """Our own function in torch's place would quantize what the patch keeps exact."""
    return torch_attention if displaced is scaled_dot_product_attention else displaced


def _new_stand_in(displaced: slot.Attention, rival: Rival) -> slot.Attention:
    """Each stand-in keeps to the function that it displaced.

    So a wrapper that other code puts around it during a step is never called by it.
    """
    exact = _exact(displaced)

    def in_general(*args: Any, **kwargs: Any) -> Tensor:
        note_call()
        state = _trace if is_dynamo_compiling() else _thread.state
        attend, outer = current(), state.attend
        overridden = has_torch_function((*args, *kwargs.values()))
        function = displaced if attend is None else exact
        try:
            if attend is not None and attend is not DECLINE:
                state.attend = DECLINE  # the handler, or a wrapper, may call torch's attention
                call = attend.label, attend.request, rival, *args
                if overridden:
                    out = slot.unobserved(attend.serve, call, kwargs)
                else:
                    out = attend.serve(*call, **kwargs)
                if out is not None:
                    return out
            if overridden:
                return slot.call_overridden(function, args, kwargs)
            return function(*args, **kwargs)
        finally:
            state.attend = outer

    def stand_in(*args: Any, **kwargs: Any) -> Tensor:
        """Sends a UNet's call that is known to be left straight to torch, without its keywords."""
        if (
            not is_dynamo_compiling()
            and (attend := _thread.state.attend) is not None
            and attend.request is USUAL
            and kwargs.get("attn_mask") is None
            and kwargs == _NOTHING_SET
            and not has_torch_function(args)
        ):
            try:  # as `Router.serve` begins
                query, key, value = args
                entry = attend.memo.get((query.shape, key.nbytes, flash_enabled(), cudnn_enabled()))
            except (RuntimeError, TypeError, ValueError):
                entry = None
            if entry is not None:
                attend.awaited = None
                next(entry.tallies[attend.name])
                return torch_attention(query, key, value)
        return in_general(*args, **kwargs)

    return stand_in if exact is torch_attention else in_general
