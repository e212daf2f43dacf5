"""The name `F.scaled_dot_product_attention`, which the patch and users point at our functions.

A tensor subclass or a function mode knows the call that it overrides by that name: torch's own
causal masks ask whether the function being called *is* `F.scaled_dot_product_attention`, and are
otherwise read as garbage. So the name is torch's again while such a call runs.
"""

import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..utils.torch_private import (
    disable_torch_function,
    function_modes_only_set_a_device,
    torch_attention,
)

Attention = Callable[..., Tensor]

lock = threading.RLock()
_overridden = 0  # calls that are running with torch's function put back, over all threads
_set_aside: Attention = torch_attention  # what the name gets when the last of them ends


def get() -> Attention:
    """Call this and `put` with the lock held."""
    return _set_aside if _overridden else F.scaled_dot_product_attention


def put(function: Attention) -> None:
    global _set_aside
    if _overridden:
        _set_aside = function
    else:
        F.scaled_dot_product_attention = function


def unobserved(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a function of ours, whose looking at the tensors is no business of an override's."""
    if is_dynamo_compiling():
        return function(*args, **kwargs)
    with disable_torch_function():
        return function(*args, **kwargs)


def call_overridden(function: Attention, args: Any, kwargs: Any) -> Tensor:
    """Call attention with arguments that have a `__torch_function__`, as if we were absent."""
    global _overridden, _set_aside
    if is_dynamo_compiling():
        saved = F.scaled_dot_product_attention
        try:
            F.scaled_dot_product_attention = torch_attention
            return function(*args, **kwargs)
        finally:
            F.scaled_dot_product_attention = saved
    if _only_a_default_device((*args, *kwargs.values())):
        return function(*args, **kwargs)
    with lock:
        if not _overridden:
            _set_aside = F.scaled_dot_product_attention
            F.scaled_dot_product_attention = torch_attention
        _overridden += 1
    try:
        return function(*args, **kwargs)
    finally:
        with lock:
            _overridden -= 1
            if not _overridden and F.scaled_dot_product_attention is torch_attention:
                F.scaled_dot_product_attention = _set_aside


def _only_a_default_device(arguments: Iterable[object]) -> bool:
    """`torch.set_default_device` is a function mode, but a common one that asks for no name."""
    plain = all(type(x) is Tensor or not hasattr(x, "__torch_function__") for x in arguments)
    return plain and function_modes_only_set_a_device()


def mend_causal_masks() -> None:
    """Have torch's causal masks know torch's function, whatever has taken its name.

    Code that imported the function by name reaches them without passing through ours.
    """
    bias = getattr(sys.modules.get("torch.nn.attention.bias"), "CausalBias", None)
    if bias is None or hasattr(bias, "_sageattn256_mended"):
        return
    torchs = bias.__torch_function__.__func__

    def override(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = F.scaled_dot_product_attention if func is torch_attention else func
        return torchs(cls, named, types, args, kwargs)

    bias.__torch_function__, bias._sageattn256_mended = classmethod(override), True
