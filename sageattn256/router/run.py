"""Runs a routed call quantized, and says why where that fails."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from ..errors import KernelError, SelfCheckError, SetupError, UnsupportedError
from ..ops.attention import sageattn
from ..utils.tracing import is_exporting, is_recorded
from . import budgeted, samples, sdpa
from .request import Caller, Request
from .workload import Workload

Attend = Callable[[sdpa.Tensors], Any]

NO_MEMORY = "no memory for the quantized tensors"
BROKEN = "the kernel failed its self-check"
_REASONS = {
    SelfCheckError: BROKEN,
    KernelError: "the kernel could not be compiled or loaded",
    SetupError: "the compiler or the driver is missing or too old",
    torch.OutOfMemoryError: NO_MEMORY,
}
KERNEL_FAILURES = UnsupportedError, SelfCheckError, KernelError, SetupError
FAILURES = *KERNEL_FAILURES, torch.OutOfMemoryError


def quantized(
    tensors: sdpa.Tensors,
    causal: bool,
    scale: float | None,
    request: Request,
    layout: str | None = None,
    over_query: bool = False,
    caller: Caller | None = None,
) -> Any:
    """`sageattn` on tensors as torch's attention takes them. `layout` is the output's memory's,
    unless the output is written over the query. What a budget finds goes to `caller`."""
    q, k, v, mask = sdpa.as_4d(*tensors)
    options, shape = request.options, tensors[0].shape
    result: Any
    if request.max_error is not None and caller is not None and not is_exporting():
        result = budgeted.attend((q, k, v, mask), scale, request, caller, over_query)
    else:
        result = sageattn(
            q,
            k,
            v,
            is_causal=causal,
            sm_scale=scale,
            return_lse=request.return_lse,
            attn_mask=mask,
            density=request.density,
            max_error=request.max_error,
            dense_tokens=slice(*request.dense_tokens) if request.selects() else None,
            backend=options.backend,
            qk_dtype=options.qk_dtype,
            pv_dtype=options.pv_dtype,
            pv_accum_dtype=options.pv_accum_dtype,
            softmax=options.softmax,
            out=q if over_query else None,
        )
    if request.return_lse:
        return result[0].reshape(shape), result[1].reshape(shape[:-1])
    if len(shape) != 4:
        return result.reshape(shape).contiguous()
    if layout is None or over_query:
        return result
    if layout == "NHD":
        return result.transpose(1, 2).contiguous().transpose(1, 2)
    return result.contiguous()


def forward_and_backward(attend: Attend, tensors: sdpa.Tensors) -> None:
    """Run both passes, apart from the caller's autograd graph."""
    q, k, v, mask = tensors
    # Hooks of our own, or a checkpoint around this call would miss our tensors when it recomputes.
    with torch.enable_grad(), saved_tensors_hooks(torch.Tensor.detach, lambda x: x):
        q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
        torch.autograd.grad(attend((q, k, v, mask)), (q, k, v), q.detach())


def try_kernels(work: Workload, request: Request) -> None:
    """Run a small call now, and raise if its kernels fail. A graph or a backward pass cannot fall
    back once it runs."""

    def attend(tensors: sdpa.Tensors) -> Any:
        return quantized(tensors, work.causal, None, request)

    with torch.inference_mode(False):
        query, _, _, mask = samples.placeholders(work)
        x = torch.zeros_like(query, device=work.device)
        if request.train:
            forward_and_backward(attend, (x, x, x, mask))
        else:
            attend((x, x, x, mask))


def unrecorded(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function out of sight of torch.export and of dispatch modes, which are per thread."""
    if not is_recorded():
        return function(*args)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()


def report_failure(error: Exception, strict: bool = False) -> str:
    """Log one of `FAILURES` in full, once, and return the reason that the report gives for it."""
    if isinstance(error, UnsupportedError):
        return error.reason
    if strict:
        raise error
    reason = next(text for kind, text in _REASONS.items() if isinstance(error, kind))
    if reason != NO_MEMORY:  # torch's message for it has new figures each time
        _warn_once(str(error))
    return reason


@lru_cache
def _warn_once(message: str) -> None:
    logging.getLogger("sageattn256").warning("sageattn256 does without a kernel: %s", message)
