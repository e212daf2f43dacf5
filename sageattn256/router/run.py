"""Running a routed call quantized."""

import logging
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from ..errors import SelfCheckError
from ..ops import forward
from ..ops.arguments import Arguments
from ..ops.attention import sageattn
from ..utils.tracing import is_recorded
from . import sdpa
from .call import Options, Request
from .decision import BROKEN, Route

Attend = Callable[[sdpa.Tensors], Any]
Run = Callable[[sdpa.Tensors, float | None], Any]  # from the tensors and the scale

logger = logging.getLogger("sageattn256")


def quantized(
    tensors: sdpa.Tensors, causal: bool, scale: float | None, request: Request, options: Options
) -> Any:
    """`sageattn` on tensors as torch's attention takes them."""
    q, k, v, mask = sdpa.as_4d(*tensors)
    backend, qk, pv, accum = options
    result: Any = sageattn(
        q,
        k,
        v,
        "HND",
        causal,
        scale,
        request.return_lse,
        attn_mask=mask,
        density=request.density,
        dense_tokens=None if request.density is None else slice(*request.dense_tokens),
        backend=backend,
        qk_dtype=qk,
        pv_dtype=pv,
        pv_accum_dtype=accum,
    )
    if tensors[0].ndim == 4:
        return result
    shape = tensors[0].shape
    if request.return_lse:
        return result[0].reshape(shape), result[1].reshape(shape[:-1])
    return result.reshape(shape)


def runner(tensors: sdpa.Tensors, causal: bool, request: Request, options: Options) -> Run:
    """What runs eager calls like this one, autocast included."""

    def in_general(tensors: sdpa.Tensors, scale: float | None) -> Any:
        return quantized(sdpa.autocast(*tensors), causal, scale, request, options)

    # The shortest calls that we win are bound by the host. The router has made `sageattn`'s checks
    # already, so the plainest calls go straight to the operator's body.
    def directly(tensors: sdpa.Tensors, scale: float | None) -> Any:
        if is_recorded() or not (scale is None or type(scale) is float):
            return in_general(tensors, scale)
        call = Arguments(
            *tensors,
            causal=causal,
            sm_scale=scale,
            backend=backend,
            qk_dtype=qk,
            pv_dtype=pv,
            pv_accum_dtype=accum,
        )
        return forward.run(call)[0]

    backend, qk, pv, accum = options
    causal, (query, key, _, _) = bool(causal), tensors
    as_it_is = query.ndim == 4 and len(key) == len(query) and not sdpa.autocast_dtype(query.device)
    special = request.return_lse or request.density or request.train or query.is_meta
    return directly if as_it_is and not special else in_general


def forward_and_backward(attend: Attend, tensors: sdpa.Tensors) -> None:
    """Run both passes, apart from the caller's autograd graph."""
    q, k, v, mask = tensors
    # Hooks of our own, or a checkpoint around this call would miss our tensors when it recomputes.
    with torch.enable_grad(), saved_tensors_hooks(torch.Tensor.detach, lambda x: x):
        q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
        torch.autograd.grad(attend((q, k, v, mask)), (q, k, v), q.detach())


def report_broken(error: SelfCheckError) -> Route:
    _warn_once(str(error))
    return Route(BROKEN, refused=True)


@lru_cache
def _warn_once(message: str) -> None:
    logger.warning("sageattn256 WILL NOT USE A KERNEL THAT GIVES WRONG RESULTS HERE. %s", message)
