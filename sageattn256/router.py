"""Chooses for each call between quantized attention and torch's own."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import backends, sdpa
from .architectures import FEWEST_KEYS, FEWEST_QUERIES, Capability, faster_than_torch
from .arguments import MAX_HEAD_DIM, unsupported
from .attention import sageattn
from .errors import UnsupportedError
from .recipe import Precision, check_options
from .stats import Repeat, Stats, count_traced_exact
from .tracing import trace_time

SLOWER = "torch is faster at this size"
NO_GPU = "not on an NVIDIA GPU"
REFERENCE = "torch is faster than the reference backend"

_OPTIONS = ("backend", "qk_dtype", "pv_dtype", "pv_accum_dtype")
_Options = tuple[Any, ...]  # values of _OPTIONS
# The capability and backend if kernels run on a GPU, the backend and precision, and why none runs.
_Target = tuple[tuple[Capability, str] | None, str, str | None]


class Router:
    """Runs a call quantized where that is supported and faster, and counts what it decided."""

    def __init__(
        self,
        *,
        always: bool = False,
        strict: bool = False,
        stats: Stats | None = None,
        **sageattn_options: str | None,
    ) -> None:
        for name, flag in (("always", always), ("strict", strict)):
            if not isinstance(flag, bool):
                raise TypeError(f"{name} must be True or False, got {flag!r}")
        for name in sageattn_options:
            if name not in _OPTIONS:
                raise TypeError(f"unknown option {name!r}; the options are {', '.join(_OPTIONS)}")
        check_options(**sageattn_options)
        self.always = always
        self.strict = strict
        self.stats = Stats() if stats is None else stats
        self._options = tuple(sageattn_options.get(name) for name in _OPTIONS)

    def refuse_precision_options(self) -> None:
        """For a caller with a profile, beside which those options would be ignored."""
        for name, choice in zip(_OPTIONS, self._options, strict=True):
            if name != "backend" and choice is not None:
                raise ValueError(
                    f"a profile sets every layer's precision, so {name}={choice!r} would do"
                    " nothing; pass one or the other"
                )

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        *,
        layer: str = "",
        precision: Precision | None = None,
        keep_exact: str | None = None,
        always: bool = False,
        return_lse: bool = False,
        on_slower: Callable[[Repeat], None] | None = None,
    ) -> Any:
        """The quantized result, or None when the caller must run exact attention.

        `precision` and `always` override the router's own, and `keep_exact` is the caller's reason
        not to quantize. With `return_lse` the result is a pair, as from `sageattn`.
        Where device and shapes alone leave the call to torch, `on_slower` gets them with its tally,
        so that the caller can count repeats of it without asking again.
        """
        if query.is_nested or key.is_nested or query.ndim < 2 or key.ndim < 2:
            return self._refuse("nested or 1-D tensors", layer, (), 0)
        shape, keys = query.shape, key.shape[-2]
        if keep_exact is not None:
            return self._leave(keep_exact, layer, shape, keys)
        options = self._options
        if precision is not None:
            options = (options[0], precision.qk, precision.pv, precision.accum)
        kernels, outcome, reason = _target(query.device, options)

        # Most calls left to torch are small and bound by the host, so size is judged first.
        slower = None
        if not (always or self.always):
            if kernels is None:
                slower = REFERENCE if query.is_cuda else NO_GPU
            elif reason is None and shape[-1] <= MAX_HEAD_DIM:
                batch, heads, queries, head_dim = shape if len(shape) == 4 else sdpa.shape_4d(shape)
                dense_bias = attn_mask is not None and sdpa.is_dense_bias(attn_mask)
                if not faster_than_torch(
                    kernels, batch, heads, queries, keys, head_dim, is_causal, dense_bias
                ):
                    slower = SLOWER
            if slower is not None and reason is None and not self.strict:
                by_shapes = attn_mask is None and not is_causal
                if not is_dynamo_compiling() and by_shapes and on_slower is not None:
                    tally = self.stats._tally((layer, shape, keys, False, slower))
                    on_slower((_interned((shape, key.shape, query.device)), tally))
                return self._leave(slower, layer, shape, keys)

        reason = reason or sdpa.only_torch_can(query, key, value, attn_mask, dropout_p, is_causal)
        if reason is not None:
            return self._refuse(reason, layer, shape, keys)
        q, k, v, mask = query, key, value, attn_mask
        if is_dynamo_compiling() or torch._C._is_any_autocast_enabled():
            q, k, v, mask = sdpa.autocast(q, k, v, mask)
        reason = sdpa.mismatch(q, k, v, mask, enable_gqa)
        if reason is None:
            q, k, v, mask = sdpa.as_4d(q, k, v, mask)
            # Where `sageattn` is about to run, it makes this check itself, once for each shape.
            if slower is not None or is_dynamo_compiling():
                reason = unsupported(q, k, v, mask)
        if reason is not None:
            return self._refuse(reason, layer, shape, keys)
        if slower is not None:
            return self._leave(slower, layer, shape, keys)

        backend, qk, pv, accum = options
        try:
            result = sageattn(
                q,
                k,
                v,
                "HND",
                is_causal,
                scale,
                return_lse,
                attn_mask=mask,
                backend=backend,
                qk_dtype=qk,
                pv_dtype=pv,
                pv_accum_dtype=accum,
            )
        except UnsupportedError as error:
            return self._refuse(error.reason, layer, shape, keys)
        out = result[0] if return_lse else result
        self._count_quantized(out, layer, shape, keys, outcome)
        if len(shape) == 4:
            return result
        out = out.reshape(*shape[:-1], -1)
        return (out, result[1].reshape(shape[:-1])) if return_lse else out

    def _count_quantized(
        self, out: Tensor, layer: str, shape: tuple[int, ...], keys: int, outcome: str
    ) -> None:
        if is_dynamo_compiling():
            torch.ops.sageattn256.count(out, self.stats._token, layer, list(shape), keys, outcome)
        else:
            self.stats._count((layer, shape, keys, True, outcome))

    def _leave(
        self, reason: str, layer: str, shape: tuple[int, ...], keys: int, level: int = logging.INFO
    ) -> Any:
        if is_dynamo_compiling():
            count_traced_exact(self.stats._token, layer, reason, level)
            return
        self.stats._count((layer, shape, keys, False, reason))
        if reason not in self.stats._logged:
            self.stats._log(reason, level)

    def _refuse(self, reason: str, layer: str, shape: tuple[int, ...], keys: int) -> Any:
        if self.strict:
            where = f" in {layer}" if layer else ""
            raise UnsupportedError(
                f"strict=True, and a call{where} cannot run quantized: {reason};"
                f" got a query of shape {tuple(shape)} and {keys} keys",
                reason,
            )
        self._leave(reason, layer, shape, keys, logging.WARNING)


class _LogOnly(Router):
    """For calls whose counts nobody reads, and whose shapes may never repeat."""

    def _count_quantized(
        self, out: Tensor, layer: str, shape: tuple[int, ...], keys: int, outcome: str
    ) -> None:
        pass

    def _leave(
        self, reason: str, layer: str, shape: tuple[int, ...], keys: int, level: int = logging.INFO
    ) -> Any:
        if is_dynamo_compiling() or reason not in self.stats._logged:
            super()._leave(reason, layer, (), 0, level)


@functools.lru_cache
def _interned(call: Any) -> Any:
    """One object for all the layers that make this call, so that it stays in the CPU's cache."""
    return call


@trace_time
def _target(device: torch.device, options: _Options) -> _Target:
    return _find_target(device, options)


@functools.cache
def _find_target(device: torch.device, options: _Options) -> _Target:
    try:
        backend, precision = backends.select(device, *options)
    except UnsupportedError as error:
        return None, "", error.reason
    on_gpu = device.type == "cuda" and backend != "reference"
    kernels = (torch.cuda.get_device_capability(device), backend) if on_gpu else None
    return kernels, f"{backend} {precision}", None


_default = _LogOnly()
# Not F's name for it, which users point at the function below.
_torch_attention = torch._C._nn.scaled_dot_product_attention


def _known_to_be_small(query: Tensor, key: Tensor) -> bool:
    """A shortcut for calls that are bound by the host, once their reason has been logged."""
    return (
        SLOWER in _default.stats._logged
        and not (query.is_nested or key.is_nested)
        and query.ndim == key.ndim == 4
        and (key.shape[2] < FEWEST_KEYS or query.shape[2] < FEWEST_QUERIES)
        and query.is_cuda
    )


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch's function of this name: quantized where that is supported and faster, else its own.

    Each reason for leaving a call to torch is logged once, to the logger "sageattn256".
    """
    if is_dynamo_compiling() or not _known_to_be_small(query, key):
        out = _default.attend(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        if out is not None:
            return out
    return _torch_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
