"""The keywords that hosts pass to SageAttention's functions, which end in `**kwargs`.

They come from torch's and FlashAttention's signatures. SageAttention drops them all. Here each one
is honoured, or has a value that asks for nothing, or raises.
"""

from typing import Any

import torch
from torch import Tensor

from ..errors import UnsupportedError
from .checks import check_choice

# Every valid value gives the same result: the recipe has one way of rounding, and heads are
# grouped whenever their counts differ.
_WITHOUT_EFFECT: dict[str, tuple[object, ...]] = {
    "enable_gqa": (True, False),
    "qk_quant_gran": ("per_thread", "per_warp"),
    "quantization_backend": ("triton", "cuda"),
    "smooth_k": (True, False),
    "smooth_v": (True, False),
}
# Features that the kernels lack, each with the value that turns it off. So does None.
_OFF: dict[str, object] = {
    "alibi_slopes": None,
    "dropout_p": 0.0,
    "return_softmax": False,
    "softcap": 0.0,
    "window_size": (-1, -1),
}


def resolve(keywords: dict[str, Any], is_causal: bool, sm_scale: Any) -> tuple[bool, Any]:
    """Check a call's extra keywords, and return its `is_causal` and `sm_scale`."""
    scale_name = "sm_scale"
    for name, value in keywords.items():
        if name in _OFF:
            _check_off(name, value)
        elif name in _WITHOUT_EFFECT:
            check_choice(name, value, _WITHOUT_EFFECT[name])
        elif name not in ("causal", "scale", "softmax_scale"):
            raise TypeError(f"unexpected keyword argument {name}={value!r}")
        elif value is None:
            continue
        elif name == "causal":
            if is_causal and not value:  # is_causal=False cannot be told from its default
                raise ValueError(f"is_causal={is_causal!r} and causal={value!r} disagree")
            is_causal = bool(value)
        else:
            if sm_scale is not None and sm_scale != value:
                raise ValueError(f"{scale_name}={sm_scale!r} and {name}={value!r} disagree")
            scale_name, sm_scale = name, value
    return is_causal, sm_scale


def check_causal_lengths(queries: int, keys: int) -> None:
    """FlashAttention's `causal` aligns to the bottom right, and our kernels to the top left."""
    if queries != keys:
        raise ValueError(
            f"causal=True needs as many queries as keys, got {queries} and {keys}. Pass "
            "is_causal=True if query i sees keys 0 to i, as in torch. FlashAttention means "
            "attn_mask=torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)"
        )


def check_causal_sequences(query_starts: Tensor, key_starts: Tensor) -> None:
    """`check_causal_lengths`, for each of the packed sequences."""
    if query_starts is key_starts:
        return
    if query_starts.is_cuda and torch.cuda.is_current_stream_capturing():
        raise ValueError(
            "causal=True cannot compare cu_seqlens_q with cu_seqlens_k while a CUDA graph is "
            "captured; pass one tensor for both, or is_causal=True"
        )
    for queries, keys in zip(query_starts.diff().tolist(), key_starts.diff().tolist(), strict=True):
        if queries and keys:
            check_causal_lengths(queries, keys)


def _check_off(name: str, value: Any) -> None:
    given = tuple(value) if isinstance(value, list) else value
    if given is not None and (isinstance(given, Tensor) or given != _OFF[name]):
        raise UnsupportedError(
            f"not supported: {name}={value!r}; only {_OFF[name]!r} is accepted", f"{name} is set"
        )
