"""`exact_blocks`: a model's blocks, as a user writes them."""

import re
from collections.abc import Mapping

from torch import nn

from ..utils.torch_private import uncompiled_path

_ITEM = re.compile(r"(?:(?P<list>[A-Za-z_][\w.]*)\.)?(?P<first>[0-9]+)(?:-(?P<last>[0-9]+))?")


def block_lists(denoiser: nn.Module) -> dict[str, int]:
    """The length of each outermost list of modules, such as {"double_blocks": 19, ...}."""
    lists: dict[str, int] = {}
    for path, module in denoiser.named_modules(prefix="."):
        name = uncompiled_path(path).lstrip(".")
        inner = name.startswith(tuple(f"{outer}." for outer in lists))
        if isinstance(module, nn.ModuleList) and len(module) and name and not inner:
            lists[name] = len(module)
    return lists


class Blocks:
    """ "0, 47-49" are blocks in every list, "single_blocks.3" in the lists of that name, and
    "transformer_2.blocks.3" in that denoiser's. It contains the names of the layers in them."""

    def __init__(self, text: str, denoisers: Mapping[str, nn.Module]) -> None:
        if not isinstance(text, str):
            raise TypeError(f'exact_blocks must be text such as "0, 47-49", got {text!r}')
        self._lists = {
            (owner, name): length
            for owner, denoiser in denoisers.items()
            for name, length in block_lists(denoiser).items()
        }
        # A range may be pasted with spaces or an en dash.
        items = re.findall(r"[^\s,;]+", re.sub(r"\s*[-\N{EN DASH}]\s*", "-", text))
        self._prefixes = tuple(prefix for item in items for prefix in self._expand(item))

    def __bool__(self) -> bool:
        return bool(self._prefixes)

    def __contains__(self, layer: object) -> bool:
        return f"{layer}.".startswith(self._prefixes)

    def _expand(self, item: str) -> list[str]:
        match = _ITEM.fullmatch(item)
        if match is None or (last := int(match["last"] or match["first"])) < int(match["first"]):
            raise ValueError(
                f'exact_blocks takes numbers and rising ranges, as in "0, 47-49"; got {item!r}'
            )
        chosen = {
            f"{owner}.{name}": length
            for (owner, name), length in self._lists.items()
            if match["list"] in (None, name, owner, f"{owner}.{name}")
        }
        if last >= max(chosen.values(), default=0):
            spans = (f"{name}.0-{length - 1}" for (_, name), length in self._lists.items())
            known = ", ".join(dict.fromkeys(spans)) or None
            raise ValueError(f"exact_blocks has {item!r}, but this model's blocks are: {known}")
        return [
            f"{path}.{index}."
            for path, length in chosen.items()
            for index in range(int(match["first"]), min(last + 1, length))
        ]
