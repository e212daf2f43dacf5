"""Running a routed call quantized."""

import logging
from functools import lru_cache
from typing import Any

from .. import sdpa
from ..attention import sageattn
from ..errors import SelfCheckError
from .call import Options, Request
from .decision import BROKEN, Route

logger = logging.getLogger("sageattn256")


def quantized(
    tensors: sdpa.Tensors, causal: bool, scale: float | None, request: Request, options: Options
) -> Any:
    """`sageattn` on tensors as torch's attention takes them."""
    q, k, v, mask = sdpa.as_4d(*tensors)
    backend, qk, pv, accum = options
    result = sageattn(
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


def report_broken(error: SelfCheckError) -> Route:
    _warn_once(str(error))
    return Route(BROKEN, refused=True)


@lru_cache
def _warn_once(message: str) -> None:
    logger.warning("sageattn256 WILL NOT USE A KERNEL THAT GIVES WRONG RESULTS HERE. %s", message)
