"""Which layer of a patched model is running, and what its attention calls ask for.

A call outside every such layer belongs to `everywhere`, if `enable` has set that.

Eager code keeps the layer in a thread-local. A traced layer may change no Python state, since a
checkpoint under torch.compile forbids that. So it tells only the trace itself, through functions
that run at trace time and leave nothing in the graph but the guards on their arguments.
"""

import ast
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch.compiler import is_dynamo_compiling

from ..utils.torch_private import (
    current_trace,
    is_forward_grad_enabled,
    saved_tensors_hooks,
    starts_no_graph,
    starts_no_graph_below,
    trace_time,
)
from ..utils.tracing import replaced
from . import stats
from .request import NO_TOKENS, Caller, Options, Request, Span
from .stats import LEFT, Outcome, Stats
from .steps import DENSE, EARLY, LATE, ORDINARY, UNKNOWN_STEP

BYPASSED = "the layer did not call torch's attention (FlexAttention, another kernel or a cache)"
INNER_CHECKPOINT = "a checkpoint would recompute the call outside its layer"
# One graph serves the early and the late steps, so that a model needs fewer graphs.
EARLY_OR_LATE = "early or late step"
PHASES = ORDINARY, DENSE, EARLY, LATE, EARLY_OR_LATE, UNKNOWN_STEP


class Progress(threading.local):
    """The phase that each thread's generation is in, for the layers of one patch."""

    @starts_no_graph_below
    def __init__(self, phase: str = ORDINARY) -> None:
        self.told = False  # whether the user has said the step, so that no scheduler is asked
        self.enter(phase)

    def enter(self, phase: str) -> None:
        self.phase = phase
        self.phase_in_graphs = EARLY_OR_LATE if phase in (EARLY, LATE) else phase


class _Thread(threading.local):
    @starts_no_graph_below
    def __init__(self) -> None:
        self.layer: Layer | None = None
        self.called = False  # whether that layer has called attention since it was entered
        self.checkpoint: tuple[int, bool] | None = None  # the one around a layer that is trained
        self.text: Span = NO_TOKENS  # of the running forward pass, which the host finds


thread = _Thread()
# The layers that each trace has entered and not left, innermost last, and whether each has called
_entered: "weakref.WeakKeyDictionary[Any, list[tuple[str, bool]]]" = weakref.WeakKeyDictionary()
_calling_in_graphs: set[str] = set()  # the layers that are entered eagerly, and call in a graph
# The classes whose instances can be layers. torch.compile does not notice a class's new `__call__`,
# so a graph with attention outside any layer is made to depend on this text.
wrapped_classes = ""
everywhere: "Layer | None" = None  # it is never entered, so it serves every thread


class Layer:
    """A module whose attention calls are routed, with its request for each phase.

    A `handler` gets the eager calls in place of the router, with this layer's `Caller` first.
    """

    handler: Callable[..., Any] | None = None
    expects_call = False  # if so, a run without a call is reported

    def __init__(
        self, name: str, counts: Stats | None, requests: Mapping[str, Request], progress: Progress
    ) -> None:
        self.progress, self._counts, self._name = progress, counts, name
        token = "" if counts is None else counts.token
        self.callers = {
            phase: Caller(wish, name, counts or token) for phase, wish in requests.items()
        }
        self.trains = requests[ORDINARY].train
        # As text, which stays a constant under `dynamic=True`. A graph that held the layer's own
        # name could not serve the blocks that repeat the layer.
        self.in_graphs = {
            phase: repr((stats.layer_family(name), token, tuple(wish.options), *wish[1:]))
            for phase, wish in requests.items()
        }

    @starts_no_graph
    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call `function`, with this thread's attention calls belonging to this layer."""
        if is_dynamo_compiling():
            _enter_traced(self.in_graphs[self.progress.phase_in_graphs])
            try:  # a graph break in here makes torch.compile run this whole method eagerly
                return function(*args, **kwargs)
            finally:
                _leave_traced(self.expects_call)
        state = vars(thread)
        outer = state["layer"], state["called"], state["checkpoint"]
        if outer[0] is self:  # a module may pass through several wrappers
            return function(*args, **kwargs)
        try:
            state["layer"], state["called"] = self, False
            trains = self.trains or (everywhere is not None and self._counts and everywhere.trains)
            state["checkpoint"] = _checkpoint() if trains else None
            result = function(*args, **kwargs)
            if self.expects_call and not state["called"]:
                self._report_bypass()
            return result
        finally:
            state["layer"], state["called"], state["checkpoint"] = outer

    @starts_no_graph_below
    def _report_bypass(self) -> None:
        if self._counts and self.in_graphs[self.progress.phase_in_graphs] not in _calling_in_graphs:
            self._counts.add(self._name, Outcome((), 0, LEFT, BYPASSED))


# Calls in this layer stay exact and uncounted. Handlers and wrappers of torch's function run in it.
UNROUTED = Layer("", None, {ORDINARY: Request(keep_exact="routed already")}, Progress())


def claim_call() -> tuple[Caller | None, Callable[..., Any] | None]:
    """Whose attention call is being made, if any layer's, and that layer's handler."""
    handler = None
    if is_dynamo_compiling():
        entered = _claim_in_trace()
        if entered is None and (layer := thread.layer) is not None:  # the trace began inside it
            entered = _claim_around_trace(layer.in_graphs[layer.progress.phase_in_graphs])
        if entered is None:
            _guard_on(wrapped_classes)
            if everywhere is None:
                return None, None
            entered = everywhere.in_graphs[ORDINARY]
        name, token, options, *fields = _decoded(entered)
        caller = Caller(Request(Options(*options), *fields), name, token)
    else:
        state = vars(thread)
        outermost = everywhere  # read once, since another thread may undo it
        if (layer := state["layer"]) is None:
            return None if outermost is None else outermost.callers[ORDINARY], None
        state["called"] = True
        caller, handler = layer.callers[layer.progress.phase], layer.handler
        # A recomputation finds the layer only if the checkpoint began outside it.
        if state["checkpoint"] is not None and state["checkpoint"] != _checkpoint():
            if outermost is not None and outermost.trains:  # as the recomputation will be
                return outermost.callers[ORDINARY], None
            return caller._replace(request=Request(keep_exact=INNER_CHECKPOINT)), None
    if caller.request.selects() and caller.request.dense_tokens == NO_TOKENS:
        caller = replaced(caller, request=replaced(caller.request, dense_tokens=thread.text))
    return caller, handler


@starts_no_graph_below
def _checkpoint() -> tuple[int, bool]:
    """Tells checkpoints apart: one kind sets hooks on saved tensors, and the reentrant kind turns
    forward mode off."""
    hooks = saved_tensors_hooks()
    return id(hooks and hooks[0]), is_forward_grad_enabled()


@trace_time
def _enter_traced(layer: str) -> None:
    _entered.setdefault(current_trace(), []).append((layer, False))


@trace_time
def _leave_traced(expects_call: bool) -> None:
    layer, called = _entered[current_trace()].pop()
    if expects_call and not called:
        name, token, *_ = _decoded(layer)
        stats.add(token, name, Outcome((), 0, LEFT, BYPASSED), once=True)


@trace_time
def _claim_in_trace() -> str | None:
    if not (layers := _entered.get(current_trace())):
        return None
    layers[-1] = layers[-1][0], True
    return layers[-1][0]


@trace_time
def _claim_around_trace(layer: str) -> str:
    _calling_in_graphs.add(layer)
    return layer


@trace_time
def _guard_on(text: str) -> None:
    """Being a constant of the trace, the argument gets a guard."""


@trace_time
def _decoded(layer: str) -> tuple:
    return ast.literal_eval(layer)
