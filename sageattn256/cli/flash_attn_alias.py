"""`run --flash-attn`: `sageattn256.flash_attn` under FlashAttention's names, in this process."""

import importlib.metadata
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import flash_attn
from ..errors import UnsupportedError

# On import, xformers refuses a later version and takes the extension module `flash_attn_gpu`.
VERSION = "2.8.2"
_KERNELS = "fwd", "bwd", "varlen_fwd", "varlen_bwd"
# Programs import these beside the functions that they call, and give up on all if one is missing.
_ONLY_IMPORTED = (
    "flash_attn_with_kvcache",
    "_flash_attn_forward",
    "_flash_attn_backward",
    "_flash_attn_varlen_forward",
    "_flash_attn_varlen_backward",
    "_wrapped_flash_attn_forward",
    "_wrapped_flash_attn_backward",
)
# FlashAttention 3, which programs would take first. None in `sys.modules` makes an import fail.
_HIDDEN = "flash_attn_interface", "flash_attn_3"


def serve() -> None:
    """Answer imports of `flash_attn`, and questions about its version, before any installed one."""
    functions = {name: getattr(flash_attn, name) for name in flash_attn.__all__}
    functions |= {name: _refusing(name) for name in _ONLY_IMPORTED}
    extension = SimpleNamespace(**{name: _refusing(f"kernel {name}") for name in _KERNELS})
    padding = {f.__name__: f for f in (index_first_axis, pad_input, unpad_input)}
    modules: dict[str, dict[str, Any]] = {
        "flash_attn": {"__version__": VERSION, **functions},
        "flash_attn.flash_attn_interface": {"flash_attn_gpu": extension, **functions},
        "flash_attn.bert_padding": padding,
        "flash_attn.layers": {},
        "flash_attn.layers.rotary": {"apply_rotary_emb": _refusing("apply_rotary_emb")},
    }
    for name, contents in modules.items():
        module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(module).update(contents)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
    sys.modules.update(dict.fromkeys(_HIDDEN))  # type: ignore[arg-type]
    sys.meta_path.insert(0, _Finder())


def _refusing(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            f"this program calls FlashAttention's {name}, which --flash-attn does not serve",
            f"{name} is called",
        )

    return refuse


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input[indices]


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the (batch, tokens, ...) states that either mask marks. Also returns their places,
    `cu_seqlens`, `max_seqlen`, and the number of attended tokens in each sequence."""
    marked = attention_mask if unused_mask is None else attention_mask + unused_mask
    places, lengths = marked.flatten().nonzero()[:, 0], marked.sum(-1)
    starts = pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    attended = attention_mask.sum(-1, dtype=torch.int32)
    return hidden_states.flatten(0, 1)[places], places, starts, int(lengths.max()), attended


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros for the padding."""
    zeros = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return zeros.index_copy(0, indices, hidden_states).unflatten(0, (batch, seqlen))


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        metadata = f"Metadata-Version: 2.1\nName: flash_attn\nVersion: {VERSION}\n"
        return {"METADATA": metadata, "top_level.txt": "flash_attn\n"}.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Finder(importlib.metadata.DistributionFinder):
    def find_spec(self, *args: Any, **kwargs: Any) -> None:
        """The modules are in `sys.modules` already."""

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        name = getattr(context, "name", None)
        if name is None or name.lower().replace("-", "_") == "flash_attn":
            yield _Distribution()
