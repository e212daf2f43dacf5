"""Finds a pipeline's denoisers and their attention layers, and intercepts their attention calls."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch import Tensor, nn

from . import scope

# Takes the layer's name, then all eight of torch's arguments by position.
Handler = Callable[..., Tensor | None]

_DENOISER_WORDS = {"unet", "transformer", "controlnet", "prior"}
_ATTENTION_FUNCTIONS = {"scaled_dot_product_attention", "dispatch_attention_fn"}
_SITE = "_sageattn256_site"

_Self = TypeVar("_Self", bound="Interception")


def denoisers(pipe: Any) -> dict[str, nn.Module]:
    """The models that a pipeline runs at every step, by name. A bare module is named "model"."""
    if isinstance(pipe, nn.Module):
        return {"model": _uncompiled(pipe)}
    found = {
        name: _uncompiled(part)
        for name, part in getattr(pipe, "__dict__", {}).items()
        if isinstance(part, nn.Module) and _is_denoiser(name, _uncompiled(part))
    }
    if not found:
        raise TypeError(
            "expected a torch module, or a pipeline with a loaded unet, transformer or"
            f" controlnet, got {type(pipe).__name__}"
        )
    return found


def intercept(pipe: Any, handler: Handler) -> "Interception":
    """Send the denoisers' attention calls to `handler`; where it returns None, torch's runs."""
    return Interception(pipe, lambda layer: _Handled(handler, layer))


class _Handled(scope.Attend):
    def __init__(self, handler: Handler, layer: str) -> None:
        super().__init__()
        self.handler = handler
        self.layer = layer

    def __call__(self, *args: Any) -> Tensor | None:
        return self.handler(self.layer, *args)


class Interception:
    """Gives each layer's attention calls to `attend_for(layer's name)` until `undo()`.

    Where several interceptions cover a module, the newest gets its calls.
    """

    def __init__(self, pipe: Any, attend_for: Callable[[str], scope.Attend]) -> None:
        self._added: list[tuple[nn.Module, scope.Attend]] = []
        for name, denoiser in denoisers(pipe).items():
            for path, module in denoiser.named_modules(prefix=name):
                if module is denoiser or _is_attention(module):
                    self._added.append((module, attend_for(path.replace("._orig_mod", ""))))
        for module, attend in self._added:
            _Site.of(module).add(attend)

    def undo(self) -> None:
        """Put everything back. Calling it again does nothing."""
        while self._added:
            module, attend = self._added.pop()
            _Site.of(module).remove(attend)

    @contextlib.contextmanager
    def _lifted(self) -> Iterator[None]:
        """The models as without this interception, for timing one model both ways."""
        for module, attend in self._added:
            _Site.of(module).remove(attend)
        try:
            yield
        finally:
            for module, attend in self._added:
                _Site.of(module).add(attend)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


class _Site(scope.Forward):
    """A wrapper of one module's `forward`, and the interceptions that want its calls.

    torch's forward hooks would cost several microseconds more a call, miss KeyboardInterrupt, and
    go unnoticed by a graph that was compiled before they were added.
    """

    def __init__(self, module: nn.Module, custom: Callable[..., Any] | None) -> None:
        super().__init__(module, custom)
        # torch.compile tells methods apart by their code, so repeated blocks share one graph. It
        # would compile anew for each partial or callable object.
        self.wrapper = types.MethodType(_call_like(self.unbound), self)
        self.attends: list[scope.Attend] = []

    @classmethod
    def of(cls, module: nn.Module) -> "_Site":
        if _SITE not in vars(module):
            # Offloading and caching take their own wrappers off and put them on again, and would
            # take off whatever lay over them. So go underneath.
            plain = _plain_forward(module)
            slots = [(at, name) for at, name in _slots(module) if getattr(at, name) == plain]
            site = cls(module, None if slots else module.forward)
            for holder, name in slots or [(module, "forward")]:
                setattr(holder, name, site.wrapper)
            setattr(module, _SITE, site)
        return vars(module)[_SITE]

    def add(self, attend: scope.Attend) -> None:
        self.attends.append(attend)
        self.attend = attend

    def remove(self, attend: scope.Attend) -> None:
        self.attends.remove(attend)
        self.attend = self.attends[-1] if self.attends else None
        if self.attend is not None:
            return
        # A site that someone else's wrapper has closed over stays there, passing calls through.
        module = self.module
        delattr(module, _SITE)
        for holder, name in _slots(module):
            if getattr(holder, name) == self.wrapper:
                setattr(holder, name, self.bound)
        if vars(module).get("forward") == _plain_forward(module):
            del module.forward

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a patched model is not patched: nobody could undo it."""
        return vars(self) | {"attends": [], "attend": None}


@functools.lru_cache
def _call_like(forward: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of `Forward.call` with the signature of `forward`, which pipelines read."""
    call = types.FunctionType(scope.Forward.call.__code__, vars(scope))
    vars(call)["__wrapped__"] = forward
    return call


def _plain_forward(module: nn.Module) -> Callable[..., Any]:
    return types.MethodType(type(module).forward, module)


def _slots(module: nn.Module) -> Iterator[tuple[Any, str]]:
    """Where a module's `forward` may be kept: by itself, by accelerate or by diffusers' hooks."""
    yield module, "forward"
    if "_old_forward" in vars(module):
        yield module, "_old_forward"
    for reference in getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ()):
        yield reference, "forward"
        yield reference, "original_forward"


def _uncompiled(module: nn.Module) -> nn.Module:
    return getattr(module, "_orig_mod", module)


def _is_denoiser(name: str, module: nn.Module) -> bool:
    if _DENOISER_WORDS & set(name.split("_")):
        return True
    # unCLIP and Stable Cascade name theirs `decoder` and the like.
    return type(module).__module__.startswith("diffusers.models.unets")


def _is_attention(module: nn.Module) -> bool:
    return (
        "processor" in vars(module)
        or "processor" in module._modules
        or type(module).__name__.endswith("Attention")
        or _names_attention(module)
    )


def _names_attention(module: nn.Module) -> bool:
    code = getattr(type(module).forward, "__code__", None)
    return code is not None and not _ATTENTION_FUNCTIONS.isdisjoint(code.co_names)
