"""A wrapper of one module's `forward`, put on and taken off beside other libraries' wrappers.

torch's forward hooks would cost several microseconds more a call, miss KeyboardInterrupt, and go
unnoticed by a graph that was compiled before they were added.
"""

import functools
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from . import scope

lock = threading.RLock()  # hold it around `add` and `remove`

_SITE = "_sageattn256_site"
# A shallow copy of the module would share its wrapper, and so run the original's weights. These
# methods make such copies, and the site's own take their place on the instance.
_COPIERS = {"_replicate_for_data_parallel": "replicate", "__getstate__": "module_state"}


def add(module: nn.Module, attend: scope.Attend) -> None:
    site = vars(module).get(_SITE) or _Site.put_on(module)
    site.attends.append(attend)
    site.attend = attend


def remove(module: nn.Module, attend: scope.Attend) -> None:
    site = vars(module).get(_SITE)
    if site is None or attend not in site.attends:  # a replica from before the patch
        return
    for replica in list(site.replicas):
        remove(replica, attend)
    site.attends.remove(attend)
    site.attend = site.attends[-1] if site.attends else None
    if site.attend is None:
        site.take_off(module)


class _Site(scope.Forward):
    def __init__(self, module: nn.Module, custom: Callable[..., Any] | None) -> None:
        super().__init__(module, custom)
        self.attends: list[scope.Attend] = []
        self.replicas: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    @property
    def wrapper(self) -> Callable[..., Any]:
        # torch.compile tells methods apart by their code, so repeated blocks share one graph. It
        # would compile anew for each partial or callable object.
        return types.MethodType(_call_like(self.unbound), self)

    @classmethod
    def put_on(cls, module: nn.Module) -> "_Site":
        # Offloading and caching take their own wrappers off and put them on again, and would take
        # off whatever lay over them. So go underneath.
        plain = _plain_forward(module)
        slots = [(at, name) for at, name in _slots(module) if getattr(at, name) == plain]
        site = cls(module, None if slots else module.forward)
        for holder, name in slots or [(module, "forward")]:
            setattr(holder, name, site.wrapper)
        vars(module).update({_SITE: site}, **{k: getattr(site, v) for k, v in _COPIERS.items()})
        return site

    def take_off(self, module: nn.Module) -> None:
        """A site that someone else's wrapper has closed over stays there, passing calls through."""
        self._strip(vars(module))
        for holder, name in _slots(module):
            if self._is_wrapper(getattr(holder, name)):
                setattr(holder, name, self.custom or _plain_forward(module))

    def replicate(self) -> nn.Module:
        """What `nn.DataParallel` runs on each GPU. It is patched for as long as its original is."""
        module = self.module()
        with lock:
            replica = type(module)._replicate_for_data_parallel(module)
            self._strip(vars(replica))
            for attend in self.attends:
                add(replica, attend)
            self.replicas.add(replica)
        return replica

    def module_state(self) -> dict[str, Any]:
        """A copy of a patched model is not patched: nobody could undo it."""
        module = self.module()
        return self._strip(dict(module.__class__.__getstate__(module)))

    def _strip(self, attributes: dict[str, Any]) -> dict[str, Any]:
        for name in (_SITE, *_COPIERS):
            attributes.pop(name, None)
        if self._is_wrapper(attributes.get("forward")):
            attributes["forward"] = self.custom
            if self.custom is None:
                del attributes["forward"]
        return attributes

    def _is_wrapper(self, function: object) -> bool:
        return getattr(function, "__self__", None) is self

    def __reduce__(self) -> tuple[Any, ...]:
        """For a copy of a model in which this site lies under another library's wrapper."""
        return _Site, (self.module(), self.custom)


@functools.lru_cache(1024)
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
