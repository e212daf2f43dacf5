"""One attention layer's way to the router."""

import threading
from typing import Any

from torch.compiler import is_dynamo_compiling

from ...router import Request, Rival, Router
from ...router.stats import LEFT
from ...utils.torch_private import is_forward_grad_enabled, saved_tensors_hooks
from .scope import Attend

BYPASSED = "the layer uses FlexAttention or another kernel, not torch's attention function"
INNER_CHECKPOINT = "a checkpoint would recompute the call outside its layer"


class Layer(Attend):
    """Routes calls under the layer's name, as `usual` asks unless the step says otherwise."""

    def __init__(self, name: str, router: Router, usual: Request) -> None:
        super().__init__(name, router.serve, usual)
        self.usual, self.memo = usual, router.memo
        self._stats = router.stats

    def enter_step(self, why_exact: str | None, dense: bool, text: tuple[Any, Any]) -> None:
        if why_exact is not None:
            self.request = Request(keep_exact=why_exact)
        elif dense or self.usual.density is None:
            self.request = self.usual._replace(density=None)
        else:
            self.request = self.usual._replace(dense_tokens=text)

    def missed(self) -> None:
        self._stats.count(self.label, LEFT, BYPASSED)


class TrainingLayer(Layer):
    """A checkpoint's recomputation must take the route that the first pass took.

    It runs during the backward pass, when no denoiser does, so it finds the patch only if it enters
    this layer again. Calls under a checkpoint that begins inside the layer therefore stay exact.
    """

    def __init__(self, name: str, router: Router, usual: Request) -> None:
        super().__init__(name, router, usual._replace(train=True))
        self._router = router
        self._entered = threading.local()
        self.begin, self.serve = self._note_checkpoint, self._serve

    def _note_checkpoint(self, args: Any, kwargs: Any) -> None:
        if not is_dynamo_compiling():
            self._entered.checkpoint = _innermost_checkpoint()

    def _serve(self, layer: str, request: Request, rival: Rival, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            now = _innermost_checkpoint()
            if getattr(self._entered, "checkpoint", now) != now:
                request = Request(keep_exact=INNER_CHECKPOINT)
        return self._router.serve(layer, request, rival, *args, **kwargs)


def _innermost_checkpoint() -> tuple[int, bool]:
    """One kind sets hooks on saved tensors. The reentrant kind turns forward mode off."""
    hooks = saved_tensors_hooks()
    return id(hooks and hooks[0]), is_forward_grad_enabled()
