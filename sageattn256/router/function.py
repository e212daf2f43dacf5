"""`scaled_dot_product_attention`: the router behind torch's signature."""

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_variadic

from ..utils.torch_private import cudnn_enabled, flash_enabled, torch_attention
from . import slot, store
from .call import USUAL
from .measure import TORCH
from .router import Router
from .stats import Stats

_router = Router(stats=Stats(in_graphs=False))  # nobody reads its counts


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch's function of this name: quantized where that is supported and faster, else its own.

    Each reason for leaving a call to torch is logged once, to the logger "sageattn256".
    """
    if has_torch_function_variadic(query, key, value, attn_mask):
        keywords = {"attn_mask": attn_mask, "dropout_p": dropout_p, "is_causal": is_causal}
        return _overridden(query, key, value, **keywords, scale=scale, enable_gqa=enable_gqa)
    if (
        attn_mask is None
        and scale is None
        and not (dropout_p or is_causal or enable_gqa or is_dynamo_compiling())
    ):
        try:  # as `serve` begins. Calling it would cost the quickest calls 5%.
            outline = query.shape, key.nbytes, flash_enabled(), cudnn_enabled()
            left = outline in _router.memo
        except (RuntimeError, TypeError):
            pass  # it has no sizes, which `serve` will report
        else:
            if not left:
                tensors = query, key, value, None
                out = _router.serve_by_details(outline, "", USUAL, TORCH, tensors)
                if out is not None:
                    return out
            return torch_attention(query, key, value)  # torch takes a while to parse the others
    out = _router.serve(
        "", USUAL, TORCH, query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    )
    if out is not None:
        return out
    return torch_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def forget(on_disk: bool = False) -> None:
    """Drop this process's timings, and the stored ones too. A patch keeps the routes it has."""
    store.forget(on_disk)
    _router.stats = Stats(in_graphs=False)


def _overridden(*args: Any, **kwargs: Any) -> Tensor:
    out = slot.unobserved(_router.serve, ("", USUAL, TORCH, *args), kwargs)
    return slot.call_overridden(torch_attention, args, kwargs) if out is None else out
