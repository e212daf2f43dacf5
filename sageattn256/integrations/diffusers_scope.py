"""Sends torch's attention to a handler, on one thread and for the length of one call.

Eager code finds a stand-in at `F.scaled_dot_product_attention`, which costs other operators
nothing. Code under torch.compile cannot take a lock or set a thread's state, so it is traced
within a function mode instead, which is gone from the finished graph.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

# Takes all eight of torch's arguments by position. Returning None leaves the call to torch.
Attend = Callable[..., Tensor | None]


class _Thread(threading.local):
    attend: Attend | None = None


_thread = _Thread()
_lock = threading.Lock()
_scopes = 0  # outermost scopes that are open, over all threads
_displaced: Callable[..., Tensor] = F.scaled_dot_product_attention


def run(attend: Attend, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `function` eagerly, with this thread's attention calls going to `attend`."""
    outer = _thread.attend
    if outer is None:
        _open()
    try:
        _thread.attend = attend
        return function(*args, **kwargs)
    finally:
        _thread.attend = outer
        if outer is None:
            _close()


def trace(attend: Attend, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """What `run` does, for code that torch.compile is tracing."""
    with _Tracing(attend):
        return function(*args, **kwargs)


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
    if not is_dynamo_compiling() and (attend := _thread.attend) is not None:
        _thread.attend = None  # the handler may call torch's attention itself
        try:
            out = attend(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        finally:
            _thread.attend = attend
        if out is not None:
            return out
    return _displaced(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _by_position(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Any, ...]:
    return query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa


class _Tracing(TorchFunctionMode):
    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self.attend = attend

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not torch._C._nn.scaled_dot_product_attention:
            return func(*args, **kwargs)
        out = self.attend(*_by_position(*args, **kwargs))
        return func(*args, **kwargs) if out is None else out
