"""`attend`, the way into the router: finds a call's route, carries it out, and counts it."""

import math
import time
from collections.abc import Hashable
from functools import lru_cache
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..errors import KernelError, OverwriteError, UnsupportedError
from ..utils.one_off import one_off
from ..utils.torch_private import StopRecomputation, is_any_autocast_enabled, kernel_settings
from ..utils.tracing import replaced
from . import measure, run, sdpa, stats, store
from .decision import Route
from .measure import Baseline
from .request import Caller, Request, as_dense, with_softmax
from .routes import find_route
from .stats import KEPT, LEFT, QUANTIZED, REFUSED, Outcome, Stats


def attend(
    caller: Caller,
    baseline: Baseline,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """What `sageattn` returns for this call of torch's attention, or None if the host must run it.

    The arguments after `baseline` are torch's.
    """
    request, tensors = caller.request, (query, key, value, attn_mask)
    if request.train and not sdpa.may_get_gradients():
        request = replaced(request, train=False)
    if is_dynamo_compiling() or type(query) not in sdpa.PLAIN or query.is_nested or key.is_nested:
        # These calls may have no sizes, or symbolic ones. A graph is its own memo.
        refusal = sdpa.only_torch_can(tensors, dropout_p, is_causal, request.train)
        route = find_route(request, baseline, tensors, is_causal, enable_gqa, refusal, traced=True)
        out = None if route.reason else _run(route, caller, request, tensors, is_causal, scale)
        sized = tensors if out is not None and is_dynamo_compiling() else None
        return conclude(caller, outcome_of(route, request, baseline, sized), out)

    # The key is all that `find_route` depends on. Mixed devices are an error here as in torch.
    # Its first part settles the route of a small or an exact call, and the rest is slow to read.
    memo = first = _memo(
        request, baseline.name, query.device, query.shape, key.shape, is_causal,
        type(key), type(value), attn_mask is None or type(attn_mask),
    )  # fmt: skip
    if not first.settled:
        refusal = sdpa.only_torch_can(tensors, dropout_p, is_causal, request.train)
        autocast = is_any_autocast_enabled() and sdpa.autocast_dtype(query.device)
        mask = None if attn_mask is None else (attn_mask.shape, attn_mask.dtype)
        memo = _memo(
            first, refusal, autocast, kernel_settings(), mask, enable_gqa,
            value.shape, query.dtype, key.dtype, value.dtype,
        )  # fmt: skip
        if memo.expires is not None and time.monotonic() >= memo.expires:
            with one_off():
                route = find_route(request, baseline, tensors, is_causal, enable_gqa, refusal)
            memo = first if route.settled else memo
            memo.keep(route, request, baseline, tensors)
    route, outcome = memo.answer
    if route.reason:
        return conclude(caller, outcome)
    over_query = caller.gives_up_query is not None and caller.gives_up_query()
    try:
        out = _run(route, caller, request, tensors, is_causal, scale, over_query)
    except run.FAILURES as error:
        route = Route(run.report_failure(error, request.strict), refused=True)
        out, outcome = None, memo.keep(route, request, baseline, tensors)
    except StopRecomputation:  # the call has run, and its checkpoint needs nothing after it
        conclude(caller, outcome)
        raise
    except OverwriteError as error:  # the host cannot run this call any more, but gets later ones
        if isinstance(error.__cause__, KernelError):
            route = Route(run.report_failure(error.__cause__), refused=True)
            memo.keep(route, request, baseline, tensors)
        raise
    return conclude(caller, outcome, out)


def conclude(caller: Caller, outcome: Outcome, out: Any = None) -> Any:
    """The way out: count the call and return `out`, or raise if a strict request was refused."""
    if outcome.how == REFUSED and caller.request.strict:
        shape, keys, _, reason, *_ = outcome
        where = f" in {caller.layer}" if caller.layer else ""
        got = f"; got a query of shape {shape} and {keys} keys" if shape else ""
        message = f"strict=True, and a call{where} cannot run quantized: {reason}{got}"
        raise UnsupportedError(message, reason)
    if isinstance(caller.stats, Stats):
        caller.stats.add(caller.layer, outcome)
    else:
        stats.count_by_token(caller.stats, caller.layer, outcome, out)
    return out


def outcome_of(
    route: Route, request: Request, baseline: Baseline, tensors: sdpa.Tensors | None = None
) -> Outcome:
    """A route in the report's words."""
    how, detail = QUANTIZED, route.detail
    if request.keep_exact is not None:
        how, detail = KEPT, request.keep_exact
    elif route.reason is not None:
        how = REFUSED if route.refused else LEFT
        detail = route.reason.replace("torch is faster", f"{baseline.host} is faster")
    shape: tuple[int, ...] = ()
    keys = 0
    if tensors is not None and tensors[1].ndim > 1:
        shape, keys = tuple(tensors[0].shape), tensors[1].shape[-2]
    return Outcome(shape, keys, how, detail, route.speedup, route.saved_ms)


def forget(on_disk: bool = False) -> None:
    """Drop this process's routes, and with `on_disk` the stored timings too."""
    _memo.cache_clear()
    measure.retries.clear()
    if on_disk:
        store.delete()


class _Memo:
    """The route of the eager calls that share a key."""

    answer: tuple[Route, Outcome]
    settled = False  # as in the route
    expires: float | None = -math.inf  # on the monotonic clock; None is never

    def keep(
        self, route: Route, request: Request, baseline: Baseline, tensors: sdpa.Tensors
    ) -> Outcome:
        outcome = outcome_of(route, request, baseline, tensors)
        self.answer, self.settled = (route, outcome), route.settled
        if route.guessed and measure.is_capturing(tensors[0].device):
            self.expires = -math.inf  # the next eager call can be timed
        elif (route.guessed or route.reason == run.NO_MEMORY) and not request.train:
            self.expires = time.monotonic() + measure.RETRY_SECONDS
        else:  # in training, a checkpoint's recomputation must take the first pass's route
            self.expires = None
        return outcome


@lru_cache(2048)
def _memo(*key: Hashable) -> _Memo:
    return _Memo()


def _run(
    route: Route,
    caller: Caller,
    request: Request,
    tensors: sdpa.Tensors,
    causal: bool,
    scale: float | None,
    over_query: bool = False,
) -> Any:
    if request.selects() and not route.sparse:
        request = as_dense(request)
    if route.lacks_linear:
        request = with_softmax(request, None)
    tensors = sdpa.autocast(*tensors)
    return run.quantized(tensors, causal, scale, request, route.layout, over_query, caller)
