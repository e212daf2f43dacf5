"""`register_transformers`: the attention implementation "sageattn256" for transformers' models."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UnsupportedError
from ..router import Caller, libraries
from ..router.stats import Stats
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

    def mask(*args: Any, **kwargs: Any) -> Tensor | None:
        _check_model(kwargs.get("config"))
        # Without a mask `_attention` aligns to the bottom right, which a static cache is not.
        if kwargs.get("q_length", 0) not in (1, kwargs.get("kv_length")):
            kwargs["allow_is_causal_skip"] = False
        return sdpa_mask(*args, **kwargs)

    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, mask)
    return stats


def _check_model(config: Any) -> None:
    """A model with attention code of its own would add our bool mask to its logits."""
    source = sys.modules.get(type(config).__module__.replace(".configuration_", ".modeling_"))
    if hasattr(source, "nn") and not hasattr(source, "ALL_ATTENTION_FUNCTIONS"):
        raise UnsupportedError(
            f"{config.model_type} models do not use transformers' attention interface, so they"
            f' cannot have attn_implementation="{NAME}"',
            "a model with attention code of its own",
        )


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
