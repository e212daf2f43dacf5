"""Telling torch.compile about a function, without importing the compiler."""

from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def trace_time(function: _Function) -> _Function:
    """Have torch.compile call `function` while it traces, and keep the result as a constant.

    `torch.compiler.assume_constant_result` sets the same mark, but imports Dynamo and Triton.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
