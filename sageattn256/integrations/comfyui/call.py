"""One call of ComfyUI's attention function, in torch's terms.

Q, K and V come as tensors, or in containers. A container gives its tensor away once, by `take()`,
so that the callee can hold the last reference to it. `peek()` leaves it there.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...router import Baseline
from ...utils.one_off import Pause
from ...utils.ownership import alias, is_apart, is_unshared

Attention = Callable[..., Tensor]

HOST = "ComfyUI"
OPTIONS = "transformer_options"
PREFERRED = "preferred_attention"  # holds the `function` that a checkpoint asks for, or None

FULL_PRECISION = "the model asks for full precision"

_DISPATCH = OPTIONS, PREFERRED, "_inside_attn_wrapper"  # keywords that only choose the function


def torch_attention() -> Attention:
    """ComfyUI's way to torch's attention, whichever function its flags made the default."""
    from comfy.ldm.modules.attention import attention_pytorch

    return attention_pytorch


def memory_compiler_pause() -> Pause:
    """ComfyUI's memory compiler replays each block's allocations. Older releases have none."""
    return getattr(sys.modules.get("comfy.model_prefetch"), "pause_malloc_graph", nullcontext)


class HostCall:
    """`q`, `k` and `v` are (batch, heads, tokens, head_dim), whichever layout they came in.

    `function(*args, **kwargs)` is the call as it would be without the node. The call ends with one
    of `output`, `leave` and `exact`.
    """

    def __init__(self, function: Attention, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._function, self._args, self._kwargs = function, args, kwargs
        self._container = type(args[0]) if args and hasattr(args[0], "peek") else None
        self.preferred = getattr(kwargs.get(PREFERRED), "function", None)
        self._read(*self._opened(), **kwargs)

    def _opened(self) -> tuple[Any, ...]:
        if self._container is None:
            return self._args
        return *(x.peek() for x in self._args[:3]), *self._args[3:]

    def _read(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: torch.dtype | None = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
        low_precision_attention: bool = True,
        **others: Any,
    ) -> None:
        if not skip_reshape:
            head_dim = q.size(-1) // heads
            q, k, v = (x.reshape(len(x), -1, x.size(-1) // head_dim, head_dim) for x in (q, k, v))
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        if mask is not None and mask.ndim == 3:
            mask = mask[:, None]  # ComfyUI's first axis is the batch, where torch's is the heads
        # Autograd and a tensor subclass would be lost in an alias.
        self._aliased = self._container is not None and all(
            type(x) is Tensor and not x.requires_grad for x in (q, k, v)
        )
        self.q, self.k, self.v = map(alias, (q, k, v)) if self._aliased else (q, k, v)
        self.mask, self.scale, self.enable_gqa = mask, scale, enable_gqa
        self._merge_heads = not skip_output_reshape
        self.unknown = _why_unknown(others)  # then only `leave` is sure to be right
        full = not low_precision_attention or attn_precision == torch.float32
        self.why_leave = self.unknown or (FULL_PRECISION if full else None)

    def gives_up_query(self) -> bool:
        """Whether the result may be written over `q`, since nobody else can see that memory."""
        if self._container is None or not self._aliased:
            return False
        # The model's own tensors die here, unless it keeps them. The call can still be left.
        taken = [alias(x.take()) for x in self._args[:3]]
        self._args = *map(self._container, taken), *self._args[3:]
        q, k, v = self.q, self.k, self.v
        return q.stride(-1) == 1 and is_apart(q, k, v) and is_unshared(q, [q, k, v, *taken])

    def output(self, out: Tensor) -> Tensor:
        """A result of ours in the layout that the caller asked for."""
        self._release()  # first, since merging the heads may make a copy
        if self._container is not None:
            for container in self._args[:3]:
                container.take()
        return out.transpose(1, 2).flatten(2) if self._merge_heads else out

    def leave(self) -> Tensor:
        """The result as without the node. Under `--use-sage-attention` that is quantized too."""
        self._release()
        return self._function(*self._args, **self._kwargs)

    def exact(self) -> Tensor:
        self._release()
        return self._by_torch(self._args)

    def rehearse_exact(self) -> Tensor:
        """`exact`, as often as a timing needs it."""
        return self._by_torch(self._opened())

    def _by_torch(self, args: tuple[Any, ...]) -> Tensor:
        return torch_attention()(*args, **{k: x for k, x in self._kwargs.items() if k != PREFERRED})

    def _release(self) -> None:
        """Leaves the last references to the containers, so that their taker can free the memory."""
        del self.q, self.k, self.v

    def baseline(self) -> Baseline:
        """What `leave` runs, for the router to time on some or all of the heads."""
        function, pack = self._function, self._container or (lambda x: x)
        dispatch = {name: self._kwargs[name] for name in _DISPATCH if name in self._kwargs}

        def run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor:
            grouped = {"enable_gqa": True} if k.size(1) != q.size(1) else {}
            keywords = {"skip_reshape": True, "skip_output_reshape": True} | grouped | dispatch
            return function(pack(q), pack(k), pack(v), q.size(1), mask=mask, **keywords)

        if self.preferred is None:
            return Baseline(_name(function), run, HOST)
        # One function may serve layers with different settings, such as how sparse they are.
        settings = getattr(self._kwargs[PREFERRED], "config", None)
        return Baseline(f"{_name(self.preferred)} {settings}", run, HOST)


def _why_unknown(keywords: Mapping[str, Any]) -> str | None:
    """A keyword that we do not know may change the result, unless it is None."""
    for name, value in keywords.items():
        if not (name in _DISPATCH or value is None or (name == "is_causal" and value is False)):
            return f"the call has {name}, which the node does not know"
    return None


def _name(function: Attention) -> str:
    if isinstance(function, partial):
        return f"{_name(function.func)} {function.keywords}"
    return getattr(function, "__name__", type(function).__name__)
