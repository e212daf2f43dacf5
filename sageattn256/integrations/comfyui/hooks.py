"""Brings a node every attention call of its model, for as long as that model samples.

ComfyUI's option for an override is not enough. Some models pass no `transformer_options` to
attention, a compiled graph does not notice a new override, a later node may overwrite ours, and
a guider of two models runs both with the first one's options. So during a sampling the model's
`apply_model` and ComfyUI's attention function are wrapped too.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from ...profile import ProfileError
from ...router import scope
from ...utils.one_off import one_off_under
from .call import OPTIONS, Attention, HostCall, memory_compiler_pause, torch_attention
from .forward import Forward
from .layers import calling_module, named_modules
from .override import OVERRIDE, Ours, Override, as_it_came, intercepted, receiving

CALLBACKS = "sageattn256"  # the key of our callbacks on a ModelPatcher

REPLACED = "Not in effect: a later sageattn256 node took this one's place."
NO_CALLS = (
    "No attention call arrived: this model does not use ComfyUI's attention function,"
    " or another node replaced its attention layers."
)
NO_FORWARD = (
    "Not in effect: the sampler did not run this model. A guider that is given one model twice"
    " runs only the first, so put the node there."
)
STOPPED = "The sampling stopped before its end."
SECOND_MODEL = "a second model, without this node"
TAKEN = "taken by another attention node"
OUTSIDE = "outside the model"  # in place of a layer's name

_FUNCTIONS = "optimized_attention", "optimized_attention_masked"
_INPUTS = "x", "t", "c_concat", "c_crossattn", "control", OPTIONS  # of apply_model


class Node(Protocol):
    """What a node does with its model's samplings."""

    def start(self) -> None: ...

    def attend(self, call: HostCall, forward: Forward | None) -> Tensor:
        """`forward` is None under a sampler that does not tell the ModelPatcher that it runs."""

    def miss(self, layer: str, reason: str) -> None:
        """Notes a call that is not this node's to compute."""

    def end_forward(self, forward: Forward) -> None: ...

    def finish(self, failure: str | None) -> None:
        """`failure` says why no call arrived, or that the sampling did not end."""


def attach(model: Any, node: Node) -> Any:
    """A clone of `model`, a ModelPatcher, whose attention calls go to `node`."""
    clone = model.clone()
    options = clone.model_options.setdefault(OPTIONS, {})
    earlier = options.get(OVERRIDE)
    if isinstance(earlier, Ours):  # or it would quantize what this node keeps exact
        earlier = earlier.earlier
    hook = _Hook(node)
    options[OVERRIDE] = Ours(earlier, hook)
    clone.add_callback_with_key("on_pre_run", CALLBACKS, hook.pre_run)
    clone.add_callback_with_key("on_cleanup", CALLBACKS, hook.cleanup)
    return clone


class _Hook:
    """Follows the samplings of one node's model, which has a ModelPatcher on each of its GPUs."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.names: dict[int, str] = {}  # by the module's id
        self.running: dict[int, ExitStack] = {}  # by the ModelPatcher's id
        self.failure: str | None = None

    def pre_run(self, patcher: Any) -> None:
        if id(patcher) in self.running:
            return
        if not self.running:
            self.names, self.failure = {}, NO_FORWARD
            self.node.start()
        undo = self.running[id(patcher)] = ExitStack()
        if patcher.get_callbacks("on_pre_run", CALLBACKS)[-1] != self.pre_run:
            self.failure = REPLACED
            return
        model = patcher.model
        self.names |= {id(module): name for name, module in named_modules(model.diffusion_model)}
        wrapper = functools.partial(self._apply_model, patcher, model.apply_model)
        undo.enter_context(_replaced(vars(model), "apply_model", wrapper))
        for namespace, name in _attention_functions():
            undo.enter_context(_replaced(namespace, name, intercepted(namespace[name])))

    def cleanup(self, patcher: Any) -> None:
        if (undo := self.running.pop(id(patcher), None)) is not None:
            undo.close()
            if not self.running:
                # ComfyUI cleans up in a `finally`, so an error or an interrupt is still in flight.
                error = sys.exc_info()[1]
                cause = f"\nThe cause: {error}" if isinstance(error, ProfileError) else ""
                self.node.finish(STOPPED + cause if error else self.failure)

    def _apply_model(
        self, patcher: Any, apply_model: Callable[..., Tensor], /, *args: Any, **kwargs: Any
    ) -> Tensor:
        if patcher.model.current_patcher is not patcher:
            return apply_model(*args, **kwargs)
        self.failure = self.failure and NO_CALLS
        forward = Forward(
            patcher.model.diffusion_model, dict(zip(_INPUTS, args, strict=False)) | kwargs
        )
        with receiving(_Pass(self, forward)):
            out = apply_model(*args, **kwargs)
        self.node.end_forward(forward)
        return out

    def receive(self, proceed: Callable[[Override], Tensor]) -> Tensor:
        """A call with this node's options, outside a pass of its model."""
        if not self.running:
            return self.serve(proceed, None)
        self.node.miss(OUTSIDE, SECOND_MODEL)
        return proceed(as_it_came)

    def serve(self, proceed: Callable[[Override], Tensor], forward: Forward | None) -> Tensor:
        reached = False

        def attend(function: Attention, /, *args: Any, **kwargs: Any) -> Tensor:
            nonlocal reached
            reached = True
            with one_off_under(memory_compiler_pause()):
                call = HostCall(function, args, kwargs)
                # Neither `enable` nor the alias may quantize what the node keeps exact or leaves.
                return scope.UNROUTED.run(self.node.attend, (call, forward), {})

        out = proceed(attend)
        if not reached:
            self.node.miss(OUTSIDE if forward is None else forward.layer, TAKEN)
        return out


@dataclass
class _Pass:
    """Names each call of one forward pass."""

    hook: _Hook
    forward: Forward

    def receive(self, proceed: Callable[[Override], Tensor]) -> Tensor:
        hook, forward, module = self.hook, self.forward, calling_module()
        hook.failure = None
        if id(module) in hook.names:
            forward.layer, forward.position = hook.names[id(module)], forward.calls
            forward.calls += 1
        else:
            forward.layer, forward.position = type(module).__name__, None
        return hook.serve(proceed, forward)


def _attention_functions() -> Iterator[tuple[dict[str, Any], str]]:
    """Each model's source imports the function by name, so each has its own reference to it."""
    decorated = torch_attention().__code__  # ComfyUI wraps all of them in the same decorator
    for module in list(sys.modules.values()):
        namespace = getattr(module, "__dict__", {})
        for name in _FUNCTIONS:
            if getattr(namespace.get(name), "__code__", None) is decorated:
                yield namespace, name


@contextmanager
def _replaced(namespace: dict[str, Any], name: str, value: object) -> Iterator[None]:
    before = {name: namespace[name]} if name in namespace else {}
    namespace[name] = value
    try:
        yield
    finally:
        if namespace.get(name) is value:  # or another node has put in its own since
            del namespace[name]
            namespace.update(before)
