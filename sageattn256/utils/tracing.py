"""Dealing with torch's tracers, without importing the compiler."""

from typing import Any, NamedTuple, TypeVar

import torch

from .torch_private import count_dispatch_modes, is_in_func_transform, is_jit_tracing, trace_time

_Record = TypeVar("_Record", bound=NamedTuple)


def replaced(record: _Record, **changes: Any) -> _Record:
    """`record._replace`, which torch 2.8 cannot trace."""
    kind: Any = type(record)
    return kind(*[changes.get(name, record[at]) for at, name in enumerate(kind._fields)])


def is_recorded() -> bool:
    """Whether a dispatch mode, `torch.jit.trace` or a `torch.func` transform sees each operator."""
    return count_dispatch_modes() > 0 or is_jit_tracing() or is_in_func_transform()


@trace_time
def is_exporting() -> bool:
    """Some releases of torch.compile trace torch's own function as True."""
    return torch.compiler.is_exporting()
