"""The names of a ComfyUI model's layers and blocks."""

import re
import sys
from collections.abc import Iterator
from types import FrameType

from torch import nn

from ...utils.torch_private import MODULE_CALL, uncompiled_path

DENOISER = "diffusion_model"  # ComfyUI's name for the network, with which its LoRA keys begin

_BLOCKS = re.compile(r"(?:(?P<list>[A-Za-z_][\w.]*)\.)?(?P<first>[0-9]+)(?:-(?P<last>[0-9]+))?")


def named_modules(denoiser: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """As before any part was wrapped by torch.compile."""
    for name, module in denoiser.named_modules(prefix=DENOISER):
        yield uncompiled_path(name), module


def calling_module() -> nn.Module | None:
    """The innermost module that is running on this thread.

    ComfyUI tells an override nothing of its caller. Forward hooks would slow down every module,
    and go unnoticed by a graph that was compiled before they were added.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == MODULE_CALL:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def block_lists(denoiser: nn.Module) -> dict[str, int]:
    """The length of each outermost list of modules, such as {"double_blocks": 19, ...}."""
    lists: dict[str, int] = {}
    for name, module in named_modules(denoiser):
        name = name.removeprefix(f"{DENOISER}.")
        inner = name.startswith(tuple(f"{outer}." for outer in lists))
        if isinstance(module, nn.ModuleList) and len(module) and not inner:
            lists[name] = len(module)
    return lists


class Blocks:
    """Blocks as a user writes them: "0, 47-49" in every list, "single_blocks.3" in one."""

    def __init__(self, text: str, denoiser: nn.Module) -> None:
        if not isinstance(text, str):
            raise TypeError(f'exact_blocks must be text such as "0, 47-49", got {text!r}')
        lists = block_lists(denoiser)
        # A range may be pasted with spaces or an en dash.
        items = re.findall(r"[^\s,;]+", re.sub(r"\s*[-\N{EN DASH}]\s*", "-", text))
        self._prefixes = tuple(prefix for item in items for prefix in _prefixes(item, lists))

    def __bool__(self) -> bool:
        return bool(self._prefixes)

    def __contains__(self, layer: str) -> bool:
        return f"{layer}.".startswith(self._prefixes)


def _prefixes(item: str, lists: dict[str, int]) -> list[str]:
    match = _BLOCKS.fullmatch(item.removeprefix(f"{DENOISER}."))
    if match is None or (last := int(match["last"] or match["first"])) < int(match["first"]):
        raise ValueError(
            f'exact_blocks takes numbers and rising ranges, as in "0, 47-49"; got {item!r}'
        )
    chosen = {name: length for name, length in lists.items() if match["list"] in (None, name)}
    if last >= max(chosen.values(), default=0):
        known = ", ".join(f"{name}.0-{length - 1}" for name, length in lists.items())
        raise ValueError(f"exact_blocks has {item!r}, but this model's blocks are: {known or None}")
    return [
        f"{DENOISER}.{name}.{index}."
        for name, length in chosen.items()
        for index in range(int(match["first"]), min(last + 1, length))
    ]
