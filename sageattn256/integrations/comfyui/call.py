"""One call of ComfyUI's attention function, in torch's terms."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...router import Baseline

Attention = Callable[..., Tensor]

HOST = "ComfyUI"


def torch_attention() -> Attention:
    """ComfyUI's way to torch's attention, whichever function its flags made the default."""
    from comfy.ldm.modules.attention import attention_pytorch

    return attention_pytorch


class HostCall:
    """`q`, `k` and `v` are (batch, heads, tokens, head_dim), whichever layout they came in."""

    def __init__(self, func: Attention, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._func, self._args, self._kwargs = func, args, kwargs
        self._read(*args, **kwargs)

    def _read(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: torch.dtype | None = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
        low_precision_attention: bool = True,
        **for_other_backends: Any,
    ) -> None:
        if not skip_reshape:
            head_dim = q.size(-1) // heads
            q, k, v = (x.reshape(len(x), -1, x.size(-1) // head_dim, head_dim) for x in (q, k, v))
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        if mask is not None and mask.ndim == 3:
            mask = mask[:, None]  # ComfyUI's first axis is the batch, where torch's is the heads
        self.q, self.k, self.v, self.mask = q, k, v, mask
        self.scale, self.enable_gqa = scale, enable_gqa
        self.wants_full_precision = not low_precision_attention or attn_precision == torch.float32
        self._merge_heads = not skip_output_reshape

    def output(self, out: Tensor) -> Tensor:
        """A result of ours in the layout that the caller asked for."""
        return out.transpose(1, 2).flatten(2) if self._merge_heads else out

    def leave(self) -> Tensor:
        """The result as without the node. Under `--use-sage-attention` that is quantized too."""
        return self._func(*self._args, **self._kwargs)

    def exact(self) -> Tensor:
        return torch_attention()(*self._args, **self._kwargs)

    def baseline(self) -> Baseline:
        """What `leave` runs, for the router to time on some or all of the heads."""
        func = self._func

        def run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor:
            grouped = {"enable_gqa": True} if k.size(1) != q.size(1) else {}
            layout = {"skip_reshape": True, "skip_output_reshape": True}
            return func(q, k, v, q.size(1), mask=mask, **layout, **grouped)

        return Baseline(getattr(func, "__name__", type(func).__name__), run, HOST)
