"""`Router`: remembers the decision for each kind of call, carries it out, and counts it."""

import logging
from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..core.recipe import Precision, check_options
from ..errors import SelfCheckError, UnsupportedError
from ..utils.torch_private import cudnn_enabled, flash_enabled, is_any_autocast_enabled
from ..utils.tracing import replaced
from . import measure, probe, sdpa, traced
from .call import USUAL, Options, Request, describe, find_target
from .decision import SLOWER, Route, decide
from .measure import TORCH, Rival
from .run import Run, quantized, report_broken, runner
from .stats import KEPT, LEFT, QUANTIZED, Outcome, Stats, Tallies

MEMO_SIZE = 1024
NO_SHAPE = "nested or 1-D tensors"

_OPTIONS = ("backend", "qk_dtype", "pv_dtype", "pv_accum_dtype")


class _Entry(NamedTuple):
    tallies: Tallies
    run: Run | None = None  # None leaves the call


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
        self._always = always
        self._strict = strict
        self._stats = Stats() if stats is None else stats
        self._options: Any = tuple(sageattn_options.get(name) for name in _OPTIONS)
        # Keyed by outline where that alone leaves a call, else by outline and details
        self.memo: dict[Hashable, _Entry] = {}

    @property
    def stats(self) -> Stats:
        return self._stats

    @stats.setter
    def stats(self, stats: Stats) -> None:
        if stats is not self._stats:
            self._stats = stats
            self.memo.clear()  # its entries count into the old one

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
        *arguments: Any,
        layer: str = "",
        precision: Precision | None = None,
        keep_exact: str | None = None,
        density: float | None = None,
        dense_tokens: slice | None = None,
        train: bool = False,
        rival: Rival = TORCH,
        **keywords: Any,
    ) -> Any:
        """`serve`, with torch's arguments first and the fields of a `Request` by name."""
        span = (0, 0) if dense_tokens is None else (dense_tokens.start, dense_tokens.stop)
        density = None if density == 1 else density
        request = Request(precision, keep_exact, density=density, dense_tokens=span, train=train)
        return self.serve(layer, request, rival, *arguments, **keywords)

    def serve(
        self,
        layer: str,
        request: Request,
        rival: Rival,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        """What `sageattn` returns for this call, or None when the caller must run its own."""
        tensors = query, key, value, attn_mask
        if is_dynamo_compiling():
            return self._trace(layer, request, tensors, dropout_p, is_causal, scale, enable_gqa)

        # Most calls that are left are small and bound by the host. Leaving a call is never wrong,
        # so they are found by their outline: the least that tells their speed. The public function
        # and the diffusers patch look a plain call's up themselves, to save the call to this one.
        try:
            outline: tuple = query.shape, key.nbytes, flash_enabled(), cudnn_enabled()
            plain = attn_mask is None and not (is_causal or enable_gqa)
            if not (plain and request is USUAL and rival is TORCH):
                mask = attn_mask is None or (attn_mask.shape, attn_mask.dtype)
                outline += mask, is_causal, enable_gqa, key.shape, request, rival.name
            entry = self.memo.get(outline)
        except (RuntimeError, TypeError):  # no sizes, or symbolic ones
            return self._leave_shapeless(layer, request)
        if entry is not None:
            next(entry.tallies[layer])
            return None
        return self.serve_by_details(
            outline, layer, request, rival, tensors, dropout_p, is_causal, scale, enable_gqa
        )

    def serve_by_details(
        self,
        outline: tuple,
        layer: str,
        request: Request,
        rival: Rival,
        tensors: sdpa.Tensors,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        """The rest of `serve`, for an eager call whose outline is not in the memo."""
        # Quantizing must be right, so the rest of what `describe` reads is part of its key. Mixed
        # devices are not: they are an error both here and in torch.
        query, key, value, attn_mask = tensors
        train = request.train and sdpa.may_get_gradients()
        obstacle = sdpa.only_torch_can(query, key, value, attn_mask, dropout_p, is_causal, train)
        details = obstacle or (
            train,
            query.device,
            key.shape,
            value.shape,
            query.dtype,
            key.dtype,
            value.dtype,
            is_any_autocast_enabled() and sdpa.autocast_dtype(query.device),
        )
        entry = self.memo.get((outline, details))
        if entry is None:
            if _shapeless(query, key):
                return self._leave_shapeless(layer, request)
            now = request._replace(train=train)
            route = self._decide(now, rival, tensors, is_causal, enable_gqa, obstacle)
            run = None if route.reason else runner(tensors, is_causal, *self._how(route, now))
            entry = _Entry(self._tallies(route, layer, request, query, key), run)
            if not (route.guessed and measure.is_capturing(query.device)):  # it can be timed later
                by_outline = self._outline_decides(route, request, query.dtype)
                self._remember(outline if by_outline else (outline, details), entry)

        result = None
        if entry.run is not None:
            try:
                result = entry.run(tensors, scale)
            except (UnsupportedError, SelfCheckError) as error:
                entry = _Entry(self._tallies(self._failed(error), layer, request, query, key))
                self._remember((outline, details), entry)
        next(entry.tallies[layer])
        return result

    def _decide(
        self,
        request: Request,
        rival: Rival,
        tensors: sdpa.Tensors,
        causal: bool,
        enable_gqa: bool,
        obstacle: str | None,
    ) -> Route:
        if request.keep_exact is not None:
            return Route(request.keep_exact)
        if obstacle is None:
            tensors = sdpa.autocast(*tensors)
        call, options = describe(tensors, causal, enable_gqa, obstacle), self._options_for(request)
        target = find_target(call, options, request.train)
        if self._always:
            request = replaced(request, always=True)
        route = decide(call, request, target, self._strict)
        if is_dynamo_compiling():
            return traced.settle(route, call, request, target, options)
        try:
            if route.guessed:
                as_4d = partial(sdpa.as_4d, *tensors)
                timing = measure.find_timing(call, request, target, options, rival, as_4d)
                route = decide(call, request, target, self._strict, timing)
            if request.train and route.reason is None and target.capability is not None:
                probe.run(*probe.arguments(route, call, request, options))
        except SelfCheckError as error:
            return self._failed(error)
        return route

    def _outline_decides(self, route: Route, request: Request, dtype: torch.dtype) -> bool:
        """Whether every call with this outline may be left, and for this reason."""
        if request.keep_exact is not None:
            return True
        # Autocast changes a float32 call's speed, and a backward pass any call's.
        varies = dtype == torch.float32 or request.train
        return route.reason == SLOWER and not (varies or self._strict)

    def _options_for(self, request: Request) -> Options:
        chosen = request.precision
        if chosen is None:
            return self._options
        return self._options[0], chosen.qk, chosen.pv, chosen.accum

    def _tallies(
        self, route: Route, layer: str, request: Request, query: Tensor, key: Tensor
    ) -> Tallies:
        shape, keys = tuple(query.shape), key.shape[-2]
        how, detail = self._announce(route, layer, request, shape, keys)
        outcome = Outcome(shape, keys, how, detail, route.speedup, route.saved_ms)
        return self._stats.tallies(outcome)

    def _how(self, route: Route, request: Request) -> tuple[Request, Options]:
        if not route.sparse:
            request = replaced(request, density=None)
        return request, self._options_for(request)

    def _announce(
        self, route: Route, layer: str, request: Request, shape: tuple[int, ...], keys: int
    ) -> tuple[str, str]:
        """The route in the report's words. A reason to leave the call is logged, or raised."""
        if route.reason is None:
            return QUANTIZED, route.detail
        if route.refused and self._strict:
            where = f" in {layer}" if layer else ""
            raise UnsupportedError(
                f"strict=True, and a call{where} cannot run quantized: {route.reason};"
                f" got a query of shape {tuple(shape)} and {keys} keys",
                route.reason,
            )
        reason = route.reason.replace("torch is faster", f"{self._stats.host} is faster")
        self._stats.log_once(reason, logging.WARNING if route.refused else logging.INFO)
        return LEFT if request.keep_exact is None else KEPT, reason

    def _remember(self, key: Hashable, entry: _Entry) -> None:
        if len(self.memo) >= MEMO_SIZE:
            self.memo.clear()
        self.memo[key] = entry

    def _failed(self, error: UnsupportedError | SelfCheckError) -> Route:
        if isinstance(error, UnsupportedError):
            return Route(error.reason, refused=True)
        if self._strict:
            raise error
        return report_broken(error)

    def _leave_shapeless(self, layer: str, request: Request) -> Any:
        route = Route(request.keep_exact or NO_SHAPE, refused=request.keep_exact is None)
        self._stats.count(layer, *self._announce(route, layer, request, (), 0))

    def _trace(
        self,
        layer: str,
        request: Request,
        tensors: sdpa.Tensors,
        dropout_p: float,
        causal: bool,
        scale: float | None,
        enable_gqa: bool,
    ) -> Any:
        """`serve` under torch.compile, where the graph and its guards are the memo."""
        query, key, _, _ = tensors
        if request.density is not None:  # `dynamic=True` would make a symbol of it
            guard = torch.fx.experimental.symbolic_shapes.guard_scalar
            request = replaced(request, density=guard(request.density))
        if _shapeless(query, key):
            return self._leave_shapeless(layer, request)
        obstacle = sdpa.only_torch_can(*tensors, dropout_p, causal, request.train)
        route = self._decide(request, TORCH, tensors, causal, enable_gqa, obstacle)
        shape, keys = query.shape, key.shape[-2]
        how, detail = self._announce(route, layer, request, shape, keys)
        if how != QUANTIZED:
            self._stats.count(layer, how, detail)
            return None
        result = quantized(sdpa.autocast(*tensors), causal, scale, *self._how(route, request))
        out = result[0] if request.return_lse else result
        if out.requires_grad:  # the counting operator claims to write to it, which autograd forbids
            self._stats.count(layer, how, detail)
        else:
            outcome = Outcome(shape, keys, how, detail, route.speedup, route.saved_ms)
            self._stats.count_in_graph(out, layer, outcome)
        return result


def _shapeless(query: Tensor, key: Tensor) -> bool:
    return query.is_nested or key.is_nested or query.ndim < 2 or key.ndim < 2
