"""FlashAttention 2's functions, with its signatures and meanings, quantized where that is faster.

Tensors are NHD. `causal`, `window_size` and `alibi_slopes` align to the bottom right. The options
are those of the patch or the `enable` that is in force.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .errors import UnsupportedError
from .ops.arguments import PACKED
from .ops.checks import check_ranks, check_sequences
from .router import Caller, libraries, packed, sdpa
from .router.measure import is_capturing

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
]

_CALLER = Caller(layer="flash_attn")
# A call that needs a mask or all of its logits is made in bands of queries, to bound its memory.
_BAND = 2048


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:
    """Attention over (batch, tokens, heads, head_dim) tensors. K and V may have fewer heads.

    With `offset = keys - queries`, query i sees the keys from `i + offset - window_size[0]` to
    `i + offset + window_size[1]`, where -1 is no limit. `causal` sets the second to 0. A query that
    sees no key gives zeros. `return_attn_probs` raises.
    """
    _check(q, k, v, "NHD", deterministic, return_attn_probs)
    meaning = _meaning(dropout_p, softmax_scale, causal, window_size, softcap)
    return _dense(q, k, v, meaning, _slopes(alibi_slopes, len(q), q.shape[2]))


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Tensor:
    """`flash_attn_func` over sequences that are packed into (tokens, heads, head_dim) tensors.

    One sequence, or equal lengths, is one dense call that never waits for the GPU. Other lengths
    are read from it. `block_table` raises.
    """
    if block_table is not None:
        raise UnsupportedError(
            f"not supported: a block_table, here of shape {tuple(block_table.shape)};"
            " sageattn256.decode_attention takes a paged cache",
            "block_table is set",
        )
    _check(q, k, v, PACKED, deterministic, return_attn_probs)
    starts = cu_seqlens_q, cu_seqlens_k
    longest = check_sequences(*starts, max_seqlen_q, max_seqlen_k)
    meaning = _meaning(dropout_p, softmax_scale, causal, window_size, softcap)
    slopes = _slopes(alibi_slopes, len(cu_seqlens_q) - 1, q.shape[1])

    def dense(q: Tensor, k: Tensor, v: Tensor, sequences: slice) -> Tensor:
        return _dense(q, k, v, meaning, None if slopes is None else slopes[sequences])

    if (out := packed.attend_if_even(dense, q, k, v, starts, longest)) is not None:
        return out
    if is_capturing(q.device):
        raise UnsupportedError(
            f"not supported: {len(q)} queries in sequences of uneven lengths while a CUDA graph is"
            " captured; sageattn256.sageattn_varlen can be captured",
            "uneven lengths in a CUDA graph",
        )
    return packed.attend_by_length(dense, q, k, v, starts, longest)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`flash_attn_func` on a (batch, tokens, 3, heads, head_dim) tensor."""
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`flash_attn_func` with K and V in a (batch, tokens, 2, heads, head_dim) tensor."""
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Tensor:
    """`flash_attn_varlen_func` on a (tokens, 3, heads, head_dim) tensor."""
    q, k, v = qkv.unbind(1)
    sequences = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return flash_attn_varlen_func(q, k, v, *sequences, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`flash_attn_varlen_func` with K and V in a (tokens, 2, heads, head_dim) tensor."""
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


class _Meaning(NamedTuple):
    dropout_p: float
    scale: float | None
    left: int  # the keys that a query sees before and after its own; negative for all
    right: int
    softcap: float


def _meaning(
    dropout_p: float, scale: float | None, causal: bool, window_size: Any, softcap: float
) -> _Meaning:
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise ValueError(f"window_size must be a pair such as (-1, -1), got {window_size!r}")
    return _Meaning(dropout_p, scale, window_size[0], 0 if causal else window_size[1], softcap)


def _check(
    q: Tensor, k: Tensor, v: Tensor, layout: str, deterministic: bool, return_attn_probs: bool
) -> None:
    check_ranks(q, k, v, layout)
    heads = k.shape[-2]
    batches_differ = layout != PACKED and len(q) != len(k)
    if k.shape != v.shape or q.shape[-1] != k.shape[-1] or q.shape[-2] % heads or batches_differ:
        raise ValueError(
            "k and v must have one shape, with q's batch and head_dim, and heads that divide q's;"
            f" got {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        )
    if return_attn_probs:
        raise UnsupportedError(
            "not supported: return_attn_probs=True; sageattn256.sageattn has return_lse",
            "return_attn_probs is set",
        )
    # Any call may go to torch, whose GPU kernels sum dQ by atomics unless told otherwise.
    sums_on_gpu = deterministic and q.is_cuda and sdpa.needs_gradients(q, k, v, None)
    if sums_on_gpu and not torch.are_deterministic_algorithms_enabled():
        raise UnsupportedError(
            "deterministic=True with gradients needs torch.use_deterministic_algorithms(True)",
            "deterministic is set",
        )


def _slopes(slopes: Tensor | None, batch: int, heads: int) -> Tensor | None:
    """As (batch, heads, 1, 1)."""
    if slopes is None:
        return None
    if slopes.shape not in ((heads,), (batch, heads)):
        raise ValueError(
            f"alibi_slopes must have the shape ({heads},) or ({batch}, {heads}),"
            f" got {tuple(slopes.shape)}"
        )
    return slopes.detach().expand(batch, heads)[..., None, None]


def _dense(q: Tensor, k: Tensor, v: Tensor, meaning: _Meaning, slopes: Tensor | None) -> Tensor:
    dropout_p, scale, left, right, softcap = meaning
    queries, keys = q.shape[1], k.shape[1]
    if queries == 0 or keys == 0:
        return torch.zeros_like(q)
    if right >= 0 and (blind := queries - keys - right) > 0:  # the first queries see no key
        return pad(_dense(q[:, blind:], k, v, meaning, slopes), (0, 0, 0, 0, blind, 0))
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    causal = True if right == 0 and queries == keys else False  # noqa: SIM210  (not symbolic)
    windowed = 0 <= left < keys - 1 or (0 <= right < queries - 1 and not causal)
    if windowed or slopes is not None or softcap > 0:
        bands = range(0, queries, _BAND)
        return torch.cat([_band(q, k, v, first, meaning, slopes) for first in bands], 1)
    out = libraries.routed(_CALLER, q, k, v, None, dropout_p, causal, scale)
    return out.transpose(1, 2).contiguous()


def _band(
    q: Tensor, k: Tensor, v: Tensor, first: int, meaning: _Meaning, slopes: Tensor | None
) -> Tensor:
    """The NHD output of some queries of these HND tensors, from the keys that they can see."""
    dropout_p, scale, left, right, softcap = meaning
    keys = k.shape[2]
    own_key = first + keys - q.shape[2]  # of the band's first query
    q = q[:, :, first : first + _BAND]
    start = 0 if left < 0 else max(own_key - left, 0)
    stop = keys if right < 0 else min(own_key + q.shape[2] + right, keys)
    k, v = k[:, :, start:stop], v[:, :, start:stop]
    rows = torch.arange(own_key, own_key + q.shape[2], device=q.device)[:, None]
    columns = torch.arange(start, stop, device=q.device)
    mask = None if slopes is None else (-slopes * (columns - rows).abs())
    for limit, sign in ((left, -1), (right, 1)):
        if limit >= 0:
            keep = sign * columns <= sign * rows + limit
            mask = keep if mask is None else libraries.hiding(mask, keep)
    call = _CALLER, q, k, v, mask, dropout_p, False, scale
    out = libraries.softcapped(*call, softcap) if softcap > 0 else libraries.routed(*call)
    return out.transpose(1, 2)
