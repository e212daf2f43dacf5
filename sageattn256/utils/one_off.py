"""Marks work that a call does only the first time: compiling, the self-check, timing and tuning.

A host that records a model's allocations to replay them must not record these.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

Pause = Callable[[], AbstractContextManager[object]]

_pause: ContextVar[Pause] = ContextVar("sageattn256_pause", default=nullcontext)


@contextmanager
def one_off_under(pause: Pause) -> Iterator[None]:
    """Meanwhile, this thread does its one-off work under `pause()`."""
    token = _pause.set(pause)
    try:
        yield
    finally:
        _pause.reset(token)


@contextmanager
def one_off() -> Iterator[None]:
    """Only the outermost of these pauses the host, whose pauses need not nest."""
    with _pause.get()(), one_off_under(nullcontext):
        yield
