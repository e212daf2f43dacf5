"""Dealing with torch's tracers, without importing the compiler."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Record = TypeVar("_Record", bound=NamedTuple)


def trace_time(function: _Function) -> _Function:
    """Have torch.compile call `function` while it traces, and keep the result as a constant.

    `torch.compiler.assume_constant_result` sets the same mark, but imports Dynamo and Triton.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def replaced(record: _Record, **changes: Any) -> _Record:
    """`record._replace`, which torch 2.8 cannot trace."""
    kind: Any = type(record)
    return kind(*[changes.get(name, record[at]) for at, name in enumerate(kind._fields)])


def is_recorded() -> bool:
    """Whether a dispatch mode, `torch.jit.trace` or a `torch.func` transform sees each operator."""
    return _len_torch_dispatch_stack() > 0 or _is_tracing() or _are_functorch_transforms_active()
