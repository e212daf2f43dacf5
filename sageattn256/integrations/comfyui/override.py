"""Takes a call from ComfyUI's dispatcher to a node, and back if the node leaves it.

The dispatcher is a wrapper around each attention function. It tries the override in
`transformer_options`, then the checkpoint's preferred function, then its own. Any override
displaces the preference and opens the containers, so calls are met before the dispatcher where
that is possible, and go back to it without our override.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from .call import OPTIONS, PREFERRED, Attention, torch_attention
from .layers import caller_locals

OVERRIDE = "optimized_attention_override"  # ComfyUI's key in `transformer_options`

# An override is given ComfyUI's function, and then the arguments of the call.
Override = Callable[..., Tensor]


class Receiver(Protocol):
    """Where an attention call belongs."""

    def receive(self, proceed: Callable[[Override], Tensor]) -> Tensor:
        """`proceed(override)` makes the call, with that override after any other node's."""


def as_it_came(function: Attention, /, *args: Any, **kwargs: Any) -> Tensor:
    """The override that changes nothing."""
    return function(*args, **kwargs)


class _Nobody:
    def receive(self, proceed: Callable[[Override], Tensor]) -> Tensor:
        return proceed(as_it_came)


_NOBODY = _Nobody()
_receiver: ContextVar[Receiver | None] = ContextVar("sageattn256_receiver", default=None)


@contextmanager
def receiving(receiver: Receiver) -> Iterator[None]:
    """Meanwhile this thread's calls go to `receiver`, whosever options they have."""
    token = _receiver.set(receiver)
    try:
        yield
    finally:
        _receiver.reset(token)


def _deliver(owner: Receiver | None, proceed: Callable[[Override], Tensor]) -> Tensor:
    receiver = _receiver.get() or owner or _NOBODY
    with receiving(_NOBODY):  # or the calls that serve this one would arrive too
        return receiver.receive(proceed)


@dataclass(frozen=True, eq=False)
class Ours:
    """Our entry in `transformer_options`, for the calls that `intercepted` does not see."""

    earlier: Override | None
    owner: Receiver

    def __deepcopy__(self, memo: dict[int, object]) -> "Ours":
        """Later nodes deep-copy the options but share the callbacks, which must stay with this."""
        return self

    # A compiled block is reused for every layer, and could not hold each one's name.
    @torch.compiler.disable
    def __call__(self, function: Attention, /, *args: Any, **kwargs: Any) -> Tensor:
        def proceed(ours: Override) -> Tensor:
            if self.earlier is not None:
                return _chained(self.earlier, ours)(function, *args, **kwargs)
            return ours(function, *args, **kwargs)

        if self.earlier is None and (kwargs.get(OPTIONS) or {}).get(OVERRIDE) is self:
            function, kwargs = _with_preference(function, kwargs)
        return _deliver(self.owner, proceed)


def _with_preference(
    function: Attention, kwargs: dict[str, Any]
) -> tuple[Attention, dict[str, Any]]:
    """The dispatcher has taken the preference off the call, and tells an override nothing of it."""
    dispatcher = torch_attention().__code__
    preference = caller_locals(lambda code: code is dispatcher).get(PREFERRED)
    if (preferred := getattr(preference, "function", None)) is None:
        return function, kwargs

    def attention(*args: Any, **kwargs: Any) -> Tensor:
        del kwargs[PREFERRED]
        return preferred(*args, **kwargs)

    return attention, kwargs | {PREFERRED: preference}


@functools.cache  # the same function in every sampling, or a compiled model would compile again
def intercepted(function: Attention) -> Attention:
    """Stands in for one of ComfyUI's attention functions, whatever options it is given.

    torch.compile does notice that a function is another one.
    """

    @torch.compiler.disable
    @functools.wraps(function)
    def attention(*args: Any, **kwargs: Any) -> Tensor:
        options = dict(kwargs.get(OPTIONS) or {})
        other, owner = options.pop(OVERRIDE, None), None
        if isinstance(other, Ours):
            owner, other = other.owner, other.earlier
            kwargs[OPTIONS] = options

        def proceed(ours: Override) -> Tensor:
            if other is None:
                return ours(function, *args, **kwargs)
            chained = {OPTIONS: options | {OVERRIDE: _chained(other, ours)}}
            return function(*args, **kwargs | chained)

        return _deliver(owner, proceed)

    return attention


def _chained(other: Override, ours: Override) -> Override:
    """Another node's override goes first: it may change the inputs, as regional prompts do."""

    def override(function: Attention, /, *args: Any, **kwargs: Any) -> Tensor:
        @functools.wraps(function)
        def attention(*args: Any, **kwargs: Any) -> Tensor:
            return ours(function, *args, **kwargs)

        return other(attention, *args, **kwargs)

    if hasattr(other, "container_function"):  # which ComfyUI calls in the override's place
        override.container_function = other.container_function  # type: ignore[attr-defined]
    return override
