"""Quantized attention within diffusers' own context parallelism.

Ring attention needs each chunk's log-sum-exp, which torch's attention function does not return, so
diffusers does not call that function there. Its Ulysses and ring code both take the attention of
one chunk as an argument, `forward_op`, and this module passes them ours.
"""

import sys
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...errors import UnsupportedError
from ...sdpa import needs_gradients
from . import scope
from .layer import Layer

_DISPATCH = "diffusers.models.attention_dispatch"
_ENTRY = "_templated_context_parallel_attention"
_DEFAULT_OP = "_native_attention_forward_op"
# Other backends are the user's choice of another library's kernel.
_TORCH_OPS = (_DEFAULT_OP, "_cudnn_attention_forward_op", "_native_flash_attention_forward_op")

_lock = threading.Lock()
_owners: set[int] = set()
_original: Any = None


def install(owner: object) -> None:
    """Stand in for diffusers' entry to context parallelism until every owner has uninstalled."""
    global _original
    dispatch = sys.modules.get(_DISPATCH)
    with _lock:
        if hasattr(dispatch, _ENTRY) and getattr(dispatch, _ENTRY) is not _parallel_attention:
            _original = getattr(dispatch, _ENTRY)
            setattr(dispatch, _ENTRY, _parallel_attention)
        _owners.add(id(owner))


def uninstall(owner: object) -> None:
    dispatch = sys.modules.get(_DISPATCH)
    with _lock:
        _owners.discard(id(owner))
        if not _owners and getattr(dispatch, _ENTRY, None) is _parallel_attention:
            setattr(dispatch, _ENTRY, _original)


def _parallel_attention(*args: Any, forward_op: Callable[..., Any], **kwargs: Any) -> Any:
    layer = scope.current()
    if not isinstance(layer, Layer) or forward_op.__name__ not in _TORCH_OPS:
        return _original(*args, forward_op=forward_op, **kwargs)
    query, key, value, mask = args[:4]
    if needs_gradients(query, key, value, mask):
        # `forward_op` runs with autograd off and cannot tell, so the router declines the call here.
        layer(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), *args[3:8])
    else:
        forward_op = _quantized_op(layer, forward_op)
    return scope.run(scope.DECLINE, _original, args, {"forward_op": forward_op, **kwargs})


def _quantized_op(layer: Layer, exact_op: Callable[..., Any]) -> Callable[..., Any]:
    def forward_op(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        mask, dropout_p, is_causal, scale, enable_gqa, return_lse = args
        q, k, v = (_arrived(x).transpose(1, 2) for x in (query, key, value))
        # The default backend has no log-sum-exp, so on a ring there is nothing to be slower than.
        only_us = return_lse and exact_op.__name__ == _DEFAULT_OP
        result = layer(q, k, v, mask, dropout_p, is_causal, scale, enable_gqa, only_us, return_lse)
        if result is not None:
            if return_lse:
                return result[0].transpose(1, 2), result[1].transpose(1, 2)
            return result.transpose(1, 2)
        if only_us:
            raise UnsupportedError(
                f"{layer.name} must stay exact, which diffusers' default attention backend cannot"
                ' do on a ring; call set_attention_backend("_native_cudnn") on the model',
                "exact attention on a ring",
            )
        return exact_op(ctx, query, key, value, *args, **kwargs)

    return forward_op


def _arrived(x: Tensor) -> Tensor:
    """The plain tensor behind the result of a collective that may still be under way."""
    return x if type(x) is Tensor else sys.modules[_DISPATCH]._wait_tensor(x)
