"""`register_transformers`: the attention implementation "sageattn256" for transformers' models."""

import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UnsupportedError
from ..router import Caller, libraries
from ..router.stats import Stats
from ..utils.torch_private import trace_time
from .process import layer_for_any_model

NAME = "sageattn256"
# Attention sinks, and keys that a model has chosen without putting them in its mask
_LACKING = "s_aux", "sinks", "indices", "block_indices"
_CALLER = Caller()


def register_transformers(**options: Any) -> Stats:
    """Make `attn_implementation="sageattn256"` work, and return the counts of its calls.

    The options are `enable`'s, and hold for all such models until this is called again.
    """
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    layer, stats = layer_for_any_model("transformers", **options)

    def attention(*args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        return layer.run(_attention, args, kwargs), None

    def mask(**kwargs: Any) -> Tensor | None:
        _check_model(kwargs.get("config"))
        # Without a mask `_attention` aligns to the bottom right, which a static cache is not.
        queries = kwargs["q_length"] if "q_length" in kwargs else len(kwargs["cache_position"])
        if queries != 1 and queries != kwargs["kv_length"]:
            kwargs["allow_is_causal_skip"] = False
        return sdpa_mask(**kwargs)

    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, mask)
    return stats


def _check_model(part: object) -> None:
    """`part` is a config or a layer, of a model whose source is named as transformers names it."""
    source = type(part).__module__.replace(".configuration_", ".modeling_")
    if _needs_eager_attention(source):
        raise UnsupportedError(
            f"the models in {source} have attention code of their own, or need eager attention, so"
            f' they cannot have attn_implementation="{NAME}"',
            "a model that needs its own attention",
        )


@trace_time
def _needs_eager_attention(source: str) -> bool:
    """transformers lets any model take a registered name. These would add our bool mask to their
    logits, or do not say whether they are causal."""
    return _source_needs_eager(source)


@cache
def _source_needs_eager(source: str) -> bool:
    names = getattr(sys.modules.get(source), "__dict__", {})
    classes = [x for x in names.values() if isinstance(x, type) and x.__module__ == source]
    models: list[Any] = [x for x in classes if hasattr(x, "_supports_sdpa")]
    fused = any(model._supports_sdpa or model._supports_flash_attn for model in models)
    return bool(models) and not (fused and "ALL_ATTENTION_FUNCTIONS" in names)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> Tensor:
    """Takes HND tensors, and returns an NHD one. Windows and packing are in the mask already."""
    _check_model(module)
    for name in _LACKING:
        if others.get(name) is not None:
            raise UnsupportedError(
                f'{type(module).__name__} passes {name}, which "{NAME}" attention lacks',
                f"{name} is set",
            )
    queries, keys, mask, causal = query.shape[2], key.shape[2], attention_mask, False
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if mask is not None:
        mask = mask[..., :keys]
    elif is_causal and queries == keys:
        causal = True
    elif is_causal and queries > 1:
        mask = query.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    if position_bias is not None and mask is not None and mask.dtype == torch.bool:
        mask = libraries.hiding(position_bias, mask)
    elif position_bias is not None:
        mask = position_bias if mask is None else position_bias + mask
    call = _CALLER, query, key, value, mask, dropout, causal, scaling
    out = libraries.softcapped(*call, softcap) if softcap else libraries.routed(*call)
    return out.transpose(1, 2).contiguous()
