"""The operators' arguments by name, and the part of them that a prepared launch depends on."""

from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.problem import VECTOR_BYTES

PACKED = "packed"  # the layout (tokens, heads, head_dim) of sageattn_varlen


class Arguments(NamedTuple):
    """One call of the forward operator. A field added here joins its schema and its cache key."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    query_starts: Tensor | None = None  # these four are for the packed layout
    key_starts: Tensor | None = None
    max_queries: int = 0
    max_keys: int = 0
    layout: str = "HND"
    causal: bool = False
    sm_scale: float | None = None
    return_lse: bool = False
    backend: str | None = None
    qk_dtype: str | None = None
    pv_dtype: str | None = None
    pv_accum_dtype: str | None = None
    softmax: str | None = None
    block_mask: Tensor | None = None
    block_q: int = 0  # the queries and keys of one of its blocks
    block_k: int = 0
    density: float | None = None  # never beside a block mask
    max_error: float | None = None  # never beside either
    dense_start: int | None = 0  # the ends of `dense_tokens`, as in a slice
    dense_stop: int | None = 0


_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    bool: "bool",
    int: "SymInt",
    int | None: "SymInt?",
    float | None: "float?",
    str: "str",
    str | None: "str?",
}
_TYPES = {name: _SCHEMA_TYPES[kind] for name, kind in Arguments.__annotations__.items()}
_DEFAULTS = {name: f"={value!r}" for name, value in Arguments._field_defaults.items()}
SCHEMA = ", ".join(f"{kind} {name}{_DEFAULTS.get(name, '')}" for name, kind in _TYPES.items())

_TENSORS = [name for name, kind in _TYPES.items() if kind.startswith("Tensor")]
_OPTIONS = [name for name in _TYPES if name not in _TENSORS]
_tensors_of = itemgetter(*map(Arguments._fields.index, _TENSORS))
_options_of = itemgetter(*map(Arguments._fields.index, _OPTIONS))

Metadata = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]  # with the strides


class Signature(NamedTuple):
    """A call without its data. A launch is prepared from this alone, so it cannot go stale."""

    tensors: tuple[Metadata | None, ...]
    options: tuple[Any, ...]
    aligned_pointers: bool  # of Q, K, V and the output
    out_strides: tuple[int, ...] | None  # None where the call allocates its output

    def on_meta(self) -> Arguments:
        """The call again, with tensors that have no storage."""
        tensors = (
            x and torch.empty_strided(*x[:2], dtype=x[2], device="meta") for x in self.tensors
        )
        fields: dict[str, Any] = dict(zip(_TENSORS, tensors, strict=True))
        return Arguments(**fields, **dict(zip(_OPTIONS, self.options, strict=True)))

    def devices(self) -> dict[str, torch.device]:
        """The device of each tensor that the call has, by name."""
        return {name: x[3] for name, x in zip(_TENSORS, self.tensors, strict=True) if x}


def signature_of(call: Arguments, out: Tensor | None = None) -> Signature:
    tensors = [
        x if x is None else (x.shape, x.stride(), x.dtype, x.device) for x in _tensors_of(call)
    ]
    addresses = call.q.data_ptr() | call.k.data_ptr() | call.v.data_ptr()
    out_strides = None
    if out is not None:
        addresses, out_strides = addresses | out.data_ptr(), out.stride()
    return Signature(tuple(tensors), _options_of(call), addresses % VECTOR_BYTES == 0, out_strides)
