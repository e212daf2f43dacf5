"""Calls that write to the caller's `out`: their checks, and their operators.

It may be Q itself, since no kernel reads a query after its row of the output can have been written.
docs/architecture.md has the rules that keep this true.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ..utils.overlap import Footprint, footprint, overlap, overlaps_itself
from ..utils.torch_private import example_value
from . import forward
from .arguments import SCHEMA, Arguments

# A tensor's memory, its address in that, and its footprint.
Place = tuple[object, int, Footprint]

_INPUTS = {
    "q": "q",
    "k": "k",
    "v": "v",
    "mask": "attn_mask",
    "block_mask": "block_mask",
    "query_starts": "cu_seqlens_q",
    "key_starts": "cu_seqlens_k",
}


def run(call: Arguments, out: Tensor, found: Tensor | None = None) -> Tensor | None:
    """Attend over real tensors, and return the LSE."""
    _check(_place_of, call, out)
    return _write(call, out, overlaps=False, found=found)


def run_operators(call: Arguments, out: Tensor) -> Tensor:
    """`run`, for a tracer or a tensor subclass.

    The check is an operator of its own, which sees the caller's tensors while the call is traced.
    Compilers then drop it. Inductor may go on to put `out` in the memory of an input that nothing
    reads afterwards, so the operator that writes must take any overlap.
    """
    check_out(out, *call)
    return attention_out(out, *call)


def _write(
    call: Arguments, out: Tensor, overlaps: bool, found: Tensor | None = None
) -> Tensor | None:
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(
            f"out, of shape {tuple(out.shape)}, was made under torch.inference_mode(), and cannot "
            "be written outside it"
        )
    if overlaps or out.stride()[-1:] != (1,):  # the kernels store contiguous channels
        result, lse = forward.run(call, found=found)
        out.copy_(result)
        return lse
    lse = forward.run(call, out, found=found)[1]
    increment_version(out)  # so that autograd notices, if it has saved the old values
    return lse


def _check(place: Callable[[Tensor], Place], call: Arguments, out: Tensor) -> None:
    _check_form(call.q, out)
    if message := _find_overlap(call, out, place):
        raise ValueError(message)


def _check_form(q: Tensor, out: Tensor) -> None:
    if out.layout != torch.strided or out.is_nested:
        kind = "a nested tensor" if out.is_nested else out.layout
        raise ValueError(f"out must be an ordinary strided tensor, got {kind}")
    if out.shape != q.shape:
        raise ValueError(f"out must have q's shape {tuple(q.shape)}, got {tuple(out.shape)}")
    if out.dtype != q.dtype:
        raise ValueError(f"out must have q's dtype {q.dtype}, got {out.dtype}")
    if out.device != q.device:
        raise ValueError(f"out must be on q's device {q.device}, got {out.device}")


def _place_of(x: Tensor) -> Place:
    return x.device, x.data_ptr(), footprint(x.shape, x.stride(), x.itemsize)


def _traced_place_of(x: Tensor) -> Place:
    """`_place_of` a tensor that has no data. Dynamic sizes count as those of the traced call."""
    numbers = [example_value(n) for n in (x.storage_offset(), *x.shape, *x.stride())]
    known = tuple(n for n in numbers if n is not None)
    if len(known) < len(numbers):
        return None, 0, footprint((0,), (1,), x.itemsize)
    shape, strides = known[1 : 1 + x.dim()], known[1 + x.dim() :]
    return x.untyped_storage(), known[0] * x.itemsize, footprint(shape, strides, x.itemsize)


def _find_overlap(call: Arguments, out: Tensor, place: Callable[[Tensor], Place]) -> str | None:
    """The error's message if `out` overlaps itself or an input, other than by being Q."""
    memory, address, own = out_place = place(out)
    if overlaps_itself(own):
        return f"out overlaps itself; got {_layout(out)}"
    for field, name in _INPUTS.items():
        if (x := getattr(call, field)) is None:
            continue
        their_memory, their_address, theirs = their_place = place(x)
        if field == "q" and their_place == out_place:
            continue
        if their_memory == memory and overlap(own, theirs, their_address - address):
            problem = "overlaps q without being q" if field == "q" else f"overlaps {name}"
            return (
                f"out {problem}; got out with {_layout(out)}, and {name} with {_layout(x)} at "
                f"{their_address - address} bytes from it"
            )
    return None


def _layout(x: Tensor) -> str:
    return f"shape {tuple(x.shape)} and strides {x.stride()}"


def _check_real(out: Tensor, *arguments: Any) -> None:
    _check(_place_of, Arguments(*arguments), out)


def _check_fake(out: Tensor, *arguments: Any) -> None:
    _check(_traced_place_of, Arguments(*arguments), out)


def _implementation(out: Tensor, *arguments: Any) -> Tensor:
    call = Arguments(*arguments)
    _check_form(call.q, out)  # since the kernels write by q's shape
    lse = _write(call, out, overlaps=_find_overlap(call, out, _place_of) is not None)
    return out.new_empty(0, dtype=torch.float32) if lse is None else lse


def _fake(out: Tensor, *arguments: Any) -> Tensor:
    return forward.fake(*arguments)[1]


_CHECK = "sageattn256::check_out"
torch.library.define(_CHECK, f"(Tensor out, {SCHEMA}) -> ()", tags=forward.TAGS)
torch.library.impl(_CHECK, "default", _check_real)
torch.library.register_fake(_CHECK, _check_fake)
check_out = torch.ops.sageattn256.check_out.default

_NAME = "sageattn256::attention_out"  # it returns the LSE, and has no derivative
torch.library.define(_NAME, f"(Tensor(a!) out, {SCHEMA}) -> Tensor", tags=forward.TAGS)
torch.library.impl(_NAME, "default", _implementation)
torch.library.register_fake(_NAME, _fake)
attention_out = torch.ops.sageattn256.attention_out.default
