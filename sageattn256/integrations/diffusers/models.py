"""Finds a pipeline's denoisers and their attention layers."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from ...utils.torch_private import has_child, uncompiled, uncompiled_path

_DENOISER_WORDS = {"unet", "transformer", "controlnet", "prior"}
_ATTENTION_FUNCTIONS = {"scaled_dot_product_attention", "dispatch_attention_fn"}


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


def layers(name: str, denoiser: nn.Module) -> Iterator[tuple[str, nn.Module, bool]]:
    """The denoiser and its attention layers by name, and whether each should call attention."""
    for path, module in denoiser.named_modules(prefix=name):
        if module is denoiser or (_is_attention(module) and uncompiled(module) is module):
            innermost = list(filter(_is_attention, module.modules())) == [module]
            yield uncompiled_path(path), module, innermost or _names_flex(module)


def argument_names(denoiser: nn.Module) -> list[str]:
    return list(inspect.signature(type(denoiser).forward).parameters)[1:]


def argument_reader(denoiser: nn.Module, name: str) -> Callable[[Any, Any], Any]:
    """A function that finds this argument of `forward` among a call's, or gives None."""
    names = argument_names(denoiser)
    return lambda args, kwargs: kwargs.get(name, dict(zip(names, args, strict=False)).get(name))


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
