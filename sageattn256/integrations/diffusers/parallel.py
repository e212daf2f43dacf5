"""Quantized attention within diffusers' own context parallelism.

Ring attention needs each chunk's log-sum-exp, which torch's attention function does not return, so
diffusers does not call that function there. Its Ulysses and ring code both take the attention of
one chunk as an argument, `forward_op`, and this module passes them ours.
"""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...errors import UnsupportedError
from ...router import TORCH, Caller, attend, scope
from ...router.request import NO_TOKENS, Span, as_dense
from ...router.sdpa import needs_gradients
from ...utils.tracing import replaced

_DISPATCH = "diffusers.models.attention_dispatch"
_ENTRY = "_templated_context_parallel_attention"
_DEFAULT_OP = "_native_attention_forward_op"
# Other backends are the user's choice of another library's kernel.
_TORCH_OPS = (_DEFAULT_OP, "_cudnn_attention_forward_op", "_native_flash_attention_forward_op")

_lock = threading.Lock()
_claims: set[object] = set()
_installed: tuple[Any, Any] = (None, None)  # diffusers' entry, and ours in its place


def install() -> Callable[[], None]:
    """Stand in for diffusers' entry to context parallelism, and return what ends this claim."""
    global _installed
    dispatch, claim = sys.modules.get(_DISPATCH), object()
    with _lock:
        entry = getattr(dispatch, _ENTRY, None)
        if entry is not None and entry is not _installed[1]:
            _installed = entry, _stand_in(entry)
            setattr(dispatch, _ENTRY, _installed[1])
        _claims.add(claim)
    return functools.partial(_release, claim)


def _release(claim: object) -> None:
    dispatch = sys.modules.get(_DISPATCH)
    with _lock:
        _claims.discard(claim)
        original, ours = _installed
        if not _claims and ours is not None and getattr(dispatch, _ENTRY) is ours:
            setattr(dispatch, _ENTRY, original)


@functools.lru_cache(8)
def _stand_in(original: Callable[..., Any]) -> Callable[..., Any]:
    def attention(*args: Any, forward_op: Callable[..., Any], **kwargs: Any) -> Any:
        caller, handler = scope.claim_call() if forward_op.__name__ in _TORCH_OPS else (None, None)
        if caller is None or handler is not None:
            return original(*args, forward_op=forward_op, **kwargs)
        caller = replaced(caller, request=replaced(caller.request, train=False))
        query, key, value, mask = args[:4]
        if needs_gradients(query, key, value, mask):
            # `forward_op` runs with autograd off and cannot tell, so the router declines it here.
            attend(caller, TORCH, *(x.transpose(1, 2) for x in (query, key, value)), *args[3:8])
        else:
            forward_op = _quantized_op(caller, forward_op, query.shape[1])
        return scope.UNROUTED.run(original, args, {"forward_op": forward_op, **kwargs})

    return attention


def _quantized_op(caller: Caller, exact_op: Callable[..., Any], share: int) -> Callable[..., Any]:
    """`share` is the number of this rank's own tokens."""

    def forward_op(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        *options, return_lse = args
        q, k, v = (_arrived(x).transpose(1, 2) for x in (query, key, value))
        # The default backend has no log-sum-exp, so on a ring there is nothing to be slower than.
        only_us = return_lse and exact_op.__name__ == _DEFAULT_OP
        always = only_us or caller.request.always
        request = replaced(caller.request, always=always, return_lse=return_lse)
        order = None
        # torch 2.8 cannot trace `!=` on these tuples.
        scattered = not (request.dense_tokens == NO_TOKENS or request.split_whole)
        if scattered and q.shape[2] != k.shape[2]:  # one order cannot serve both
            request = as_dense(request)
        elif scattered and not return_lse:
            order, text = _text_first(q.shape[2], share, request.dense_tokens, q.device)
            request = replaced(request, dense_tokens=(0, text))
            q, k, v = (x[:, :, order] for x in (q, k, v))
            options[0] = None if options[0] is None else _reordered(options[0], order)
        # Each rank times its own chunk, with no collective, so the ranks cannot fall out of step.
        result = attend(replaced(caller, request=request), TORCH, q, k, v, *options)
        if result is not None:
            if return_lse:
                return result[0].transpose(1, 2), result[1].transpose(1, 2)
            return (result if order is None else result[:, :, order.argsort()]).transpose(1, 2)
        if only_us:
            raise UnsupportedError(
                f"{caller.layer} must stay exact, which diffusers' default attention backend cannot"
                ' do on a ring; call set_attention_backend("_native_cudnn") on the model',
                "exact attention on a ring",
            )
        return exact_op(ctx, query, key, value, *args, **kwargs)

    return forward_op


def _text_first(tokens: int, share: int, text: Span, device: torch.device) -> tuple[Tensor, int]:
    """An order of the tokens that starts with the text, and the text's length.

    Ulysses lays the ranks' shares end to end, each with its part of the text.
    """
    shares = torch.arange(tokens, device=device).tensor_split(round(tokens / share))
    texts = [own[slice(*text)] for own in shares]
    ends = [slice(*text).indices(len(own)) for own in shares]
    rest = [
        x for own, (a, b, _) in zip(shares, ends, strict=True) for x in (own[:a], own[max(a, b) :])
    ]
    return torch.cat(texts + rest), sum(len(own) for own in texts)


def _reordered(mask: Tensor, order: Tensor) -> Tensor:
    for axis in (-1, -2):
        if mask.shape[axis] > 1:
            mask = mask.index_select(axis, order)
    return mask


def _arrived(x: Tensor) -> Tensor:
    """The plain tensor behind the result of a collective that may still be under way."""
    return x if type(x) is Tensor else sys.modules[_DISPATCH]._wait_tensor(x)
