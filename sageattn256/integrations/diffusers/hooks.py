"""Finds a pipeline's denoisers and their attention layers, and intercepts their attention calls."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch import Tensor, nn

from ...router import Request, Rival
from ...utils.torch_private import has_child, uncompiled, uncompiled_path
from . import site
from .scope import Attend

# Takes the layer's name, then all eight of torch's arguments by position.
Handler = Callable[..., Tensor | None]

_DENOISER_WORDS = {"unet", "transformer", "controlnet", "prior"}
_ATTENTION_FUNCTIONS = {"scaled_dot_product_attention", "dispatch_attention_fn"}

_Self = TypeVar("_Self", bound="Interception")


def denoisers(pipe: Any) -> dict[str, nn.Module]:
    """The models that a pipeline runs at every step, by name. A bare module is named "model"."""
    if isinstance(pipe, nn.Module):
        return {"model": uncompiled(pipe)}
    found = {
        name: uncompiled(part)
        for name, part in getattr(pipe, "__dict__", {}).items()
        if isinstance(part, nn.Module) and _is_denoiser(name, uncompiled(part))
    }
    if not found:
        raise TypeError(
            "expected a torch module, or a pipeline with a loaded unet, transformer or"
            f" controlnet, got {type(pipe).__name__}"
        )
    return found


def intercept(pipe: Any, handler: Handler) -> "Interception":
    """Send the denoisers' attention calls to `handler`; where it returns None, torch's runs."""

    def serve(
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
    ) -> Tensor | None:
        return handler(layer, query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)

    return Interception(pipe, lambda layer: Attend(layer, serve, Request()))


class Interception:
    """Gives each layer's attention calls to `attend_for(layer's name)` until `undo()`.

    Where several interceptions cover a module, the newest gets its calls. None keeps it alive.
    """

    def __init__(self, pipe: Any, attend_for: Callable[[str], Attend]) -> None:
        self._added: list[tuple[weakref.ref[nn.Module], Attend]] = []
        for name, denoiser in denoisers(pipe).items():
            for path, module in denoiser.named_modules(prefix=name):
                if module is denoiser or _is_attention(module):
                    attend = attend_for(uncompiled_path(path))
                    innermost = list(filter(_is_attention, module.modules())) == [module]
                    attend.expects_call = innermost or _names_flex(module)
                    self._added.append((weakref.ref(module), attend))
        self._apply(site.add)

    def undo(self) -> None:
        """Put everything back. Calling it again does nothing."""
        with site.lock:
            self._apply(site.remove)
            self._added.clear()

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """The models as without this interception, for timing one model both ways."""
        self._apply(site.remove)
        try:
            yield
        finally:
            self._apply(site.add)

    def _apply(self, change: Callable[[nn.Module, Attend], None]) -> None:
        with site.lock:
            for reference, attend in self._added:
                if (module := reference()) is not None:
                    change(module, attend)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def _is_denoiser(name: str, module: nn.Module) -> bool:
    if _DENOISER_WORDS & set(name.split("_")):
        return True
    # unCLIP and Stable Cascade name theirs `decoder` and the like.
    return type(module).__module__.startswith("diffusers.models.unets")


def _is_attention(module: nn.Module) -> bool:
    return (
        "processor" in vars(module)
        or has_child(module, "processor")
        or type(module).__name__.endswith("Attention")
        or not _ATTENTION_FUNCTIONS.isdisjoint(_names_in_forward(module))
        or _names_flex(module)
    )


def _names_flex(module: nn.Module) -> bool:
    """It is seldom called uncompiled, so it goes by names such as `flex_attention_compiled`."""
    return any("flex_attention" in name for name in _names_in_forward(module))


def _names_in_forward(module: nn.Module) -> tuple[str, ...]:
    code = getattr(type(module).forward, "__code__", None)
    return () if code is None else code.co_names
