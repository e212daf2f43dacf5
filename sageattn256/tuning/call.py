"""An attention call as a host hands it over to be measured."""

from typing import NamedTuple

import torch
from torch import Tensor


class Sdpa(NamedTuple):
    """The arguments of one call to torch's `scaled_dot_product_attention`."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None
    dropout_p: float
    is_causal: bool
    scale: float | None
    enable_gqa: bool

    @property
    def kind(self) -> "CallShape":
        tensors = (self.query, self.key, self.value, self.attn_mask)
        shapes = tuple(None if x is None or x.is_nested else tuple(x.shape) for x in tensors)
        return CallShape(shapes, self.query.dtype, self.query.device, bool(self.is_causal))


class CallShape(NamedTuple):
    """What decides how long a call takes."""

    shapes: tuple[tuple[int, ...] | None, ...]
    dtype: torch.dtype
    device: torch.device
    is_causal: bool
