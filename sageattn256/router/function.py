"""The router behind the signature of torch's attention, and in the place of torch's function."""

import threading
from collections import Counter
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.overrides import get_overridable_functions, has_torch_function

from ..core.recipe import SOFTMAXES, check_options
from ..utils.torch_private import (
    function_modes,
    script_as_torch_attention,
    starts_no_graph_below,
    torch_attention,
)
from ..utils.tracing import replaced
from . import scope, sdpa
from .decision import Route
from .dispatch import attend, conclude, outcome_of
from .measure import TORCH, Baseline
from .request import Caller, Options, Request

Attention = Callable[..., Tensor]

FUNCTION_MODE = "under a TorchFunctionMode"
NAME = "scaled_dot_product_attention"  # in the report, of the calls that belong to no layer

_lock = threading.RLock()  # around every change to `F.scaled_dot_product_attention`
_users: Counter[Attention] = Counter()  # of each stand-in that is installed
_overrides = 0  # calls, over all threads, for which torch's function has its name back
_set_aside: Attention = torch_attention  # what gets the name when the last of those calls ends


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    softmax: str | None = None,
) -> Tensor:
    """torch's function of this name: quantized where that is supported and faster, else its own.

    In a patched layer, or under `enable`, their options apply. `softmax` overrides theirs.
    Each reason for leaving a call to torch is logged once, to the logger "sageattn256".
    """
    named = {"attn_mask": attn_mask, "dropout_p": dropout_p, "is_causal": is_causal}
    named |= {"scale": scale, "enable_gqa": enable_gqa}
    caller = _ANYONE
    if softmax is not None:
        check_options(softmax=softmax)
        caller = _WITH_SOFTMAX[softmax]
    return take(caller, torch_attention, torch_attention, TORCH, (query, key, value), named)


_ANYONE = Caller()
_WITH_SOFTMAX = {name: Caller(Request(Options(softmax=name))) for name in SOFTMAXES}


def install() -> Callable[[], None]:
    """Point torch's name for attention at a stand-in, which routes the calls of `scope`'s layers.

    Every other call goes to the function that had the name. Returns what gives up this use of it.
    """
    with _lock:
        get_overridable_functions()  # torch builds this table once, by name, for torch.compile
        _name_causal_override(mended=True)
        stand_in = _named() if _named() in _users else _stand_in_for(_named())
        _users[stand_in] += 1
        _name(stand_in)

    def uninstall() -> None:
        with _lock:
            _users[stand_in] -= 1
            # A stand-in that someone has wrapped since stays inside that wrapper.
            if not _users[stand_in] and _named() is stand_in:
                _name(vars(stand_in)["displaced"])
            _name_causal_override(mended=_named() is not torch_attention)

    return uninstall


@lru_cache(8)  # the same function for the next patch, which can then reuse compiled graphs
def _stand_in_for(displaced: Attention) -> Attention:
    exact, baseline = torch_attention, TORCH
    # Our own function in torch's place would quantize what a layer keeps exact.
    if displaced not in (torch_attention, scaled_dot_product_attention):

        @wraps(displaced)
        def exact(*args: Any, **kwargs: Any) -> Tensor:  # it may wrap an earlier stand-in
            return scope.UNROUTED.run(displaced, args, kwargs)

        baseline = Baseline.like_torch(exact)

    def stand_in(*args: Any, **kwargs: Any) -> Tensor:
        return take(None, displaced, exact, baseline, args, kwargs)

    stand_in.__doc__, vars(stand_in)["displaced"] = torch_attention.__doc__, displaced
    stand_in.__module__ = F.__name__  # pickle saves a function by its name
    stand_in.__name__ = stand_in.__qualname__ = NAME
    script_as_torch_attention(stand_in)
    return stand_in


@starts_no_graph_below
def take(
    otherwise: Caller | None,
    displaced: Attention,
    exact: Attention,
    baseline: Baseline,
    args: Any,
    kwargs: Any,
) -> Tensor:
    """Route a call as the running layer's, else as `otherwise`'s, else give it to `displaced`."""
    caller, handler = scope.claim_call()
    if otherwise is not None:
        caller = merged(caller, otherwise)
    fallback = displaced if caller is None else exact
    values = (*args, *kwargs.values())
    if (is_dynamo_compiling() or has_torch_function(values)) and (route := _overriding(values)):
        if handler is not None and route.refused:  # the tuner notes why this layer stays exact
            handler(caller, baseline, *args, **kwargs)
        elif caller is not None:
            conclude(caller, outcome_of(route, caller.request, baseline))
        return _with_torchs_name(fallback, args, kwargs)
    out = None if caller is None else (handler or attend)(caller, baseline, *args, **kwargs)
    return fallback(*args, **kwargs) if out is None else out


def merged(claimed: Caller | None, own: Caller) -> Caller:
    """The caller that has claimed a call, with the options that the call itself names."""
    if claimed is None:
        return own
    if claimed.layer == NAME and own.layer:
        claimed = replaced(claimed, layer=own.layer)
    named, options = own.request.options, claimed.request.options
    if not any(named):
        return claimed
    # The formats go together, since a mix of two choices may not exist.
    formats = named if named.qk_dtype or named.pv_dtype or named.pv_accum_dtype else options
    backend, softmax = named.backend or options.backend, named.softmax or options.softmax
    options = replaced(formats, backend=backend, softmax=softmax)
    return replaced(claimed, request=replaced(claimed.request, options=options))


def _overriding(values: tuple) -> Route | None:
    """The route of a call that a subclass, torch.fx or a `TorchFunctionMode` is to see, if any."""
    if any([isinstance(x, (Tensor, Proxy)) and sdpa.is_subclass(x) for x in values]):
        return Route(sdpa.SUBCLASS, refused=True)
    # torch's own modes, such as those of a default device and of torch.export, change no result.
    if any([not type(mode).__module__.startswith("torch.") for mode in function_modes()]):
        return Route(FUNCTION_MODE)
    return None


def _with_torchs_name(function: Attention, args: Any, kwargs: Any) -> Tensor:
    """An override knows attention by asking whether it *is* `F.scaled_dot_product_attention`, as
    torch's causal masks and diffusers' guidance do. So torch's function has that name meanwhile."""
    global _overrides, _set_aside
    if is_dynamo_compiling():
        named, F.scaled_dot_product_attention = F.scaled_dot_product_attention, torch_attention
        try:
            return function(*args, **kwargs)
        finally:
            F.scaled_dot_product_attention = named
    with _lock:
        _set_aside, F.scaled_dot_product_attention = _named(), torch_attention
        _overrides += 1
    try:
        return function(*args, **kwargs)
    finally:
        with _lock:
            _overrides -= 1
            if not _overrides and F.scaled_dot_product_attention is torch_attention:
                F.scaled_dot_product_attention = _set_aside


def _named() -> Attention:
    return _set_aside if _overrides else F.scaled_dot_product_attention


def _name(function: Attention) -> None:
    global _set_aside
    _set_aside = function
    if not _overrides:
        F.scaled_dot_product_attention = function


def _name_causal_override(mended: bool) -> None:
    """Have torch's causal masks know torch's function, whatever has taken its name, or undo that.

    Code that imported the function by name reaches them without passing through a stand-in.
    """
    from torch.nn.attention.bias import CausalBias

    CausalBias.__torch_function__ = _causal_overrides(CausalBias)[mended]  # type: ignore[method-assign]


@lru_cache
def _causal_overrides(mask_class: type) -> tuple[Any, Any]:
    """torch's own, and the mended one."""
    torchs = vars(mask_class)["__torch_function__"]

    def override(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = F.scaled_dot_product_attention if func is torch_attention else func
        return torchs.__func__(cls, named, types, args, kwargs)

    return torchs, classmethod(override)
