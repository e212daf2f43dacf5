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
from .request import Caller, Options, Request, with_softmax

Attention = Callable[..., Tensor]

FUNCTION_MODE = "under a TorchFunctionMode"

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

    `softmax` is as in `patch_diffusers`, and in a patched layer it overrides the patch's.
    Each reason for leaving a call to torch is logged once, to the logger "sageattn256".
    """
    named = {"attn_mask": attn_mask, "dropout_p": dropout_p, "is_causal": is_causal}
    named |= {"scale": scale, "enable_gqa": enable_gqa}
    caller = _ANYONE
    if softmax is not None:
        check_options(softmax=softmax)
        caller = _WITH_SOFTMAX[softmax]
    return _take(caller, torch_attention, torch_attention, TORCH, (query, key, value), named)


_ANYONE = Caller()
_WITH_SOFTMAX = {name: Caller(Request(Options(softmax=name))) for name in SOFTMAXES}


def install() -> Callable[[], None]:
    """Point torch's name for attention at a stand-in, which routes the calls of `scope`'s layers.

    Every other call goes to the function that had the name. Returns what gives up this use of it.
    """
    with _lock:
        get_overridable_functions()  # torch builds this table once, by name, for torch.compile
        _mend_causal_masks()
        stand_in = _named() if _named() in _users else _stand_in_for(_named())
        _users[stand_in] += 1
        _name(stand_in)

    def uninstall() -> None:
        with _lock:
            _users[stand_in] -= 1
            # A stand-in that someone has wrapped since stays inside that wrapper.
            if not _users[stand_in] and _named() is stand_in:
                _name(vars(stand_in)["displaced"])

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
        return _take(None, displaced, exact, baseline, args, kwargs)

    stand_in.__doc__, vars(stand_in)["displaced"] = torch_attention.__doc__, displaced
    stand_in.__module__ = F.__name__  # pickle saves a function by its name
    stand_in.__name__ = stand_in.__qualname__ = "scaled_dot_product_attention"
    script_as_torch_attention(stand_in)
    return stand_in


@starts_no_graph_below
def _take(
    otherwise: Caller | None,
    displaced: Attention,
    exact: Attention,
    baseline: Baseline,
    args: Any,
    kwargs: Any,
) -> Tensor:
    """Route a call as the running layer's, else as `otherwise`'s, else give it to `displaced`."""
    caller, handler = scope.claim_call()
    if caller is None:
        caller = otherwise
    elif otherwise is not None and (softmax := otherwise.request.options.softmax):
        caller = replaced(caller, request=with_softmax(caller.request, softmax))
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


@lru_cache
def _mend_causal_masks() -> None:
    """Have torch's causal masks know torch's function, whatever has taken its name.

    Code that imported the function by name reaches them without passing through a stand-in.
    """
    from torch.nn.attention.bias import CausalBias

    torchs = vars(CausalBias)["__torch_function__"].__func__

    def override(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = F.scaled_dot_product_attention if func is torch_attention else func
        return torchs(cls, named, types, args, kwargs)

    CausalBias.__torch_function__ = classmethod(override)  # type: ignore[method-assign,assignment]
