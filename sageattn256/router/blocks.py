"""`exact_blocks`: a model's blocks, as a user writes them."""

import re
from collections.abc import Iterator, Mapping

from torch import nn

from ..utils.torch_private import uncompiled_path

_ITEM = re.compile(r"(?:(?P<list>[A-Za-z_][\w.]*)\.)?(?P<first>[0-9]+)(?:-(?P<last>[0-9]+))?")
_BRACES = re.compile(r"(.*)\{([0-9]+(?:-[0-9]+)?(?:,[0-9]+(?:-[0-9]+)?)*)\}(.*)")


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
    "transformer_2.blocks.3" in that denoiser's. A name from the report, such as
    "blocks.{0-3,7}.attn", stands for those layers. It contains the names of all chosen layers."""

    def __init__(self, text: str, denoisers: Mapping[str, nn.Module]) -> None:
        if not isinstance(text, str):
            raise TypeError(f'exact_blocks must be text such as "0, 47-49", got {text!r}')
        self._lists = {
            (owner, name): length
            for owner, denoiser in denoisers.items()
            for name, length in block_lists(denoiser).items()
        }
        self._modules = [
            uncompiled_path(name)
            for owner, denoiser in denoisers.items()
            for name, _ in denoiser.named_modules(prefix=owner)
        ]
        # A range may be pasted with spaces or an en dash, and a name with its count of layers.
        text = re.sub(r"\s*[-\N{EN DASH}]\s*", "-", re.sub(r"\([0-9]+ layers\)", "", text))
        items = (x for item in re.findall(r"(?:\{[^}]*\}|[^\s,;])+", text) for x in _unbraced(item))
        self._prefixes = tuple(x for item in items for x in self._named(item) or self._expand(item))

    def __bool__(self) -> bool:
        return bool(self._prefixes)

    def __contains__(self, layer: object) -> bool:
        return f"{layer}.".startswith(self._prefixes)

    def _named(self, item: str) -> list[str]:
        """The modules of this name, with or without their denoiser's. "*" is any number."""
        pattern = re.compile(r"([^.]+\.)?" + re.escape(item).replace(r"\*", "[0-9]+"))
        return [f"{name}." for name in self._modules if pattern.fullmatch(name)]

    def _expand(self, item: str) -> list[str]:
        match = _ITEM.fullmatch(item)
        if match is None or (last := int(match["last"] or match["first"])) < int(match["first"]):
            raise ValueError(
                'exact_blocks takes numbers and rising ranges, as in "0, 47-49", and the names of'
                f" this model's layers; got {item!r}"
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


def _unbraced(item: str) -> Iterator[str]:
    """ "a.{0-1,7}.b" gives "a.0.b", "a.1.b" and "a.7.b"."""
    if (match := _BRACES.fullmatch(item)) is None:
        yield item
        return
    for span in match[2].split(","):
        first, _, last = span.partition("-")
        for number in range(int(first), int(last or first) + 1) or [span]:
            yield f"{match[1]}{number}{match[3]}"
