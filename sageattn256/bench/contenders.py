"""The attention implementations that are compared.

A contender takes a case, does any work that is not to be timed, and returns the call to time.
That call's result is [batch, heads, tokens, head_dim].
"""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from .. import sageattn
from ..capture import Capture

BoundAttention = Callable[[], torch.Tensor]
Contender = Callable[[Capture], BoundAttention]

TORCH = "torch"
OURS = "sageattn256"
OURS_LINEAR, OURS_IN_PLACE = f"{OURS} linear", f"{OURS} out=q"
FA3, FA3_FP8, SAGE, KITCHEN = "FA3 bf16", "FA3 FP8, kernel only", "SageAttention", "comfy-kitchen"
FP8_MAX = 448.0


def is_ours(name: str) -> bool:
    """Whether a contender of this name runs this package."""
    return not name.startswith((TORCH, FA3, FA3_FP8, SAGE, KITCHEN))


def ours(**options: Any) -> Contender:
    return lambda case: partial(
        sageattn,
        case.q,
        case.k,
        case.v,
        is_causal=case.is_causal,
        sm_scale=case.sm_scale,
        attn_mask=case.attn_mask,
        **options,
    )


@dataclass(frozen=True)
class InPlace:
    """A call that writes over its own copy of Q. `reset` puts the queries back."""

    attend: BoundAttention
    reset: Callable[[], object]

    def __call__(self) -> torch.Tensor:
        return self.attend()


def ours_in_place(**options: Any) -> Contender:
    def bind(case: Capture) -> InPlace:
        q = case.q.clone()
        return InPlace(ours(out=q, **options)(replace(case, q=q)), partial(q.copy_, case.q))

    return bind


def like_torch(function: Callable[..., Any], case: Capture) -> BoundAttention:
    """A call to any function with the signature of torch's attention."""
    return partial(
        function,
        case.q,
        case.k,
        case.v,
        attn_mask=case.attn_mask,
        is_causal=case.is_causal,
        scale=case.sm_scale,
        enable_gqa=case.q.shape[1] != case.k.shape[1],
    )


def torch_default(case: Capture) -> BoundAttention:
    return like_torch(torch.nn.functional.scaled_dot_product_attention, case)


def torch_flash(case: Capture) -> BoundAttention:
    attend = torch_default(case)

    def call() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return attend()

    return call


def peers() -> dict[str, Contender]:
    """The other libraries that are installed. One that is broken fails only once it is used."""
    found: dict[str, Contender] = {}
    if module := flash3_module():
        found[FA3] = partial(_flash3, module, False)
        found[FA3_FP8] = partial(_flash3, module, True)
    # Our own alias has this name too. SageAttention's source does not mention us.
    sage = importlib.util.find_spec("sageattention")
    if sage and sage.origin and OURS.encode() not in Path(sage.origin).read_bytes():
        found[SAGE] = _sageattention
    if importlib.util.find_spec("comfy_kitchen"):
        found[KITCHEN] = _comfy_kitchen
    return found


def flash3_module() -> str | None:
    """The name under which FlashAttention-3 is installed, if it is."""
    names = ("flash_attn_interface", "fa3_fwd_interface")
    return next(filter(importlib.util.find_spec, names), None)


def _flash3(module: str, fp8: bool, case: Capture) -> BoundAttention:
    _require_plain(case)
    function = importlib.import_module(module).flash_attn_func
    tensors, descales = [], {}
    for name, x in zip("qkv", (case.q, case.k, case.v), strict=True):
        if fp8:
            x, descales[f"{name}_descale"] = _to_fp8(x, groups=case.k.shape[1])
        tensors.append((x if fp8 else x.bfloat16()).transpose(1, 2).contiguous())
    call = partial(
        function, *tensors, softmax_scale=case.sm_scale, causal=case.is_causal, **descales
    )
    return lambda: call().transpose(1, 2)


def _to_fp8(x: torch.Tensor, groups: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize to FP8 as FlashAttention-3 takes it: one scale per batch entry and KV head."""
    grouped = x.float().unflatten(1, (groups, -1))
    scale = (grouped.abs().amax((2, 3, 4)) / FP8_MAX).clamp_min(torch.finfo(torch.float32).tiny)
    scaled = grouped / scale[..., None, None, None]
    return scaled.flatten(1, 2).to(torch.float8_e4m3fn), scale.contiguous()


def _sageattention(case: Capture) -> BoundAttention:
    _require_plain(case)
    function = importlib.import_module("sageattention").sageattn
    k = case.k.clone()  # version 1 takes K's mean out in place
    return partial(function, case.q, k, case.v, is_causal=case.is_causal, sm_scale=case.sm_scale)


def _comfy_kitchen(case: Capture) -> BoundAttention:
    if case.is_causal:
        raise NotImplementedError("no causal mode")
    function = importlib.import_module("comfy_kitchen").int8_attention
    return partial(function, case.q, case.k, case.v, scale=case.sm_scale, attn_mask=case.attn_mask)


def _require_plain(case: Capture) -> None:
    """Refuse a case that a peer would silently compute as another problem."""
    if case.attn_mask is not None:
        raise NotImplementedError("takes no mask")
    if case.is_causal and case.q.shape[2] != case.k.shape[2]:
        raise NotImplementedError("no top-left causal mode")
