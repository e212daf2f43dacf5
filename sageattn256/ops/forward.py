"""The operator `torch.ops.sageattn256.attention`, and the cache of prepared calls behind it."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import backends
from ..core.problem import Launch, Tensors
from ..core.recipe import Precision
from ..errors import OverwriteError
from ..utils.one_off import one_off
from . import checks
from .arguments import PACKED, SCHEMA, Arguments, Signature, signature_of


def run(
    call: Arguments, out: Tensor | None = None, found: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Attend over real tensors. A call like an earlier one skips every check.

    `out` and `found` must be as `Tensors` describes them. For `out`, in_place.py sees to that.
    """
    q, packed = call.q, call.layout == PACKED
    if packed:
        call = _with_checked_starts(call)
    launch, allocate_output = _prepared(signature_of(call, out))
    keeps_queries = out is not None and launch is not None and out.data_ptr() == q.data_ptr()
    if out is None:
        out = allocate_output()
    lse = _empty_lse(q, call.layout) if call.return_lse else None
    if launch is None or packed:  # rows that see no key, or lie in no sequence
        if not keeps_queries:
            out.zero_()
        if lse is not None:
            lse.fill_(-math.inf)
    if launch is not None:
        try:
            launch(tensors_of(call, out, lse, found))
        except Exception as error:
            if keeps_queries:  # a handler of the error's own type might try again with this Q
                raise OverwriteError(f"attention failed while writing over Q: {error}") from error
            raise
    if packed and keeps_queries:
        out.masked_fill_(_sees_no_key(call)[:, None, None], 0)
    if packed and is_capturing(q):  # a replay cannot raise, so it gives NaN in place of the error
        bad_q, bad_k = (checks.starts_are_bad(*side) for side in _sequences(call).values())
        out.masked_fill_(bad_q | bad_k, math.nan)
    return out, lse


@lru_cache(maxsize=1024)
@one_off()
def _prepared(signature: Signature) -> tuple[Launch | None, Callable[[], Tensor]]:
    """The launch, unless there is nothing to attend over, and what allocates the output."""
    problem, call = checks.problem_of(signature), signature.on_meta()
    q, device = call.q, signature.devices()["q"]
    backend, precision = select(call, device)
    if call.layout == PACKED and call.return_lse:  # only the backward pass asks for that
        backends.check_backward(backend, precision)
    launch = None if problem is None else backends.prepare(backend, problem, precision)
    strides = checks.output_strides(q, call.layout)
    return launch, partial(torch.empty_strided, q.shape, strides, dtype=q.dtype, device=device)


def select(call: Arguments, device: torch.device) -> tuple[str, Precision]:
    """The backend and precision that a call's options mean on a device."""
    formats = call.qk_dtype, call.pv_dtype, call.pv_accum_dtype
    return backends.select(device, call.backend, *formats, call.softmax)


def tensors_of(
    call: Arguments, out: Tensor, lse: Tensor | None, found: Tensor | None = None
) -> Tensors:
    starts = call.query_starts, call.key_starts
    return Tensors(call.q, call.k, call.v, out, lse, call.mask, *starts, call.block_mask, found)


def with_starts_on_device(call: Arguments) -> Arguments:
    """With the sequences' starts as the kernels read them."""
    query_starts, key_starts = (
        x if x is None else x.to(call.q.device, torch.int32).contiguous()
        for x in (call.query_starts, call.key_starts)
    )
    return call._replace(query_starts=query_starts, key_starts=key_starts)


def _with_checked_starts(call: Arguments) -> Arguments:
    checks.check_ranks(call.q, call.k, call.v, call.layout)
    # A graph capture cannot wait for the values. The kernels clamp them to stay in bounds.
    if not is_capturing(call.q):
        for name, (starts, tokens, longest) in _sequences(call).items():
            checks.check_starts(name, starts.tolist(), tokens, longest)
    return with_starts_on_device(call)


def _sequences(call: Arguments) -> dict[str, tuple[Tensor, int, int]]:
    """For packed queries and keys: their starts, their count, and the longest allowed sequence."""
    assert call.query_starts is not None and call.key_starts is not None
    return {
        "q": (call.query_starts, len(call.q), call.max_queries),
        "k": (call.key_starts, len(call.k), call.max_keys),
    }


def _sees_no_key(call: Arguments) -> Tensor:
    """For each packed query, whether it lies in no sequence, or in one without keys."""
    assert call.query_starts is not None and call.key_starts is not None
    tokens = torch.arange(len(call.q), dtype=torch.int32, device=call.q.device)
    starts_before = torch.searchsorted(call.query_starts, tokens, right=True)
    return pad(call.key_starts.diff(), (1, 1))[starts_before] == 0


def is_capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def _empty_lse(q: Tensor, layout: str) -> Tensor:
    return q.new_empty(checks.as_hnd(q, layout).shape[:3], dtype=torch.float32)


def _implementation(*arguments: Any) -> tuple[Tensor, Tensor]:
    out, lse = run(Arguments(*arguments))
    return out, out.new_empty(0, dtype=torch.float32) if lse is None else lse


def fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Arguments(*arguments)
    q, layout = call.q, call.layout
    checks.check_ranks(q, call.k, call.v, layout)
    out = q.new_empty_strided(q.shape, checks.output_strides(q, layout))
    return out, _empty_lse(q, layout) if call.return_lse else q.new_empty(0, dtype=torch.float32)


_NAME = "sageattn256::attention"  # backward.py registers its derivative
TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
torch.library.define(_NAME, f"({SCHEMA}) -> (Tensor, Tensor)", tags=TAGS)
torch.library.impl(_NAME, "default", _implementation)
torch.library.register_fake(_NAME, fake)
attention = torch.ops.sageattn256.attention.default
