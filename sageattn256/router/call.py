"""What a routing decision is made from: the call, the caller's wishes, and what could run it."""

from typing import NamedTuple

import torch

from .. import backends
from ..backends.features import features_of
from ..core.architectures import Capability
from ..core.recipe import HEAD_DIMS, Precision
from ..errors import SetupError, UnsupportedError
from ..ops.checks import unsupported
from ..utils.torch_private import trace_time
from . import sdpa

# `sageattn`'s backend, qk_dtype, pv_dtype and pv_accum_dtype
Options = tuple[str | None, str | None, str | None, str | None]


class Request(NamedTuple):
    """What a caller wants for one layer."""

    precision: Precision | None = None  # a profile's choice, in place of the router's own
    keep_exact: str | None = None  # the caller's reason not to quantize
    always: bool = False  # quantize also where that is slower
    return_lse: bool = False
    density: float | None = None  # below 1
    dense_tokens: tuple[int | None, int | None] = (0, 0)  # a slice's ends, which can be hashed
    train: bool = False  # gradients may be asked for, so the backward pass counts too


USUAL = Request()  # this very object is looked up faster than its equals


class Mask(NamedTuple):
    """What of a mask bears on the speed."""

    dtype: torch.dtype
    by_head: bool
    by_query: bool


class Call(NamedTuple):
    """A call without its data.

    Under torch.compile the sizes may be symbolic. torch 2.8 can trace no property of a tuple.
    """

    device: torch.device
    dtype: torch.dtype
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head_dim: int
    mask: Mask | None
    causal: bool
    obstacle: str | None = None  # why it cannot be quantized anywhere

    def pairs(self) -> int:
        """Of a query and a key. A causal call counts half."""
        pairs = self.batch * self.heads * self.queries * self.keys
        return pairs // 2 if self.causal else pairs

    def operations(self) -> int:
        return 4 * self.pairs() * self.head_dim


def describe(tensors: sdpa.Tensors, causal: bool, enable_gqa: bool, obstacle: str | None) -> Call:
    """Describe tensors of two dimensions or more, which autocast has already been applied to."""
    query, key, _, mask = tensors
    obstacle = obstacle or sdpa.mismatch(*tensors, enable_gqa) or unsupported(*sdpa.as_4d(*tensors))
    batch, heads, queries, head_dim = sdpa.shape_4d(query.shape)
    _, kv_heads, keys, _ = sdpa.shape_4d(key.shape)
    sizes = batch, heads, kv_heads, queries, keys, head_dim
    kind = None
    if mask is not None and obstacle is None:
        by_head = mask.ndim > 2 and _constant(mask.shape[-3] > 1)
        kind = Mask(mask.dtype, by_head, _constant(mask.shape[-2] > 1))
    return Call(query.device, query.dtype, *sizes, kind, _constant(causal), obstacle)


def _constant(condition: bool) -> bool:
    """In a trace, `bool` of a symbolic condition stays symbolic, where a branch does not."""
    return True if condition else False  # noqa: SIM210


class Target(NamedTuple):
    """What would run a quantized call on a device."""

    backend: str = ""
    precision: str = ""
    obstacle: str | None = None  # why nothing would
    capability: Capability | None = None  # None unless that is a kernel on a GPU
    weak_rival: bool = False  # a GeForce card, or a torch with neither FlashAttention nor cuDNN
    installed: bool = True


def find_target(call: Call, options: Options, train: bool) -> Target:
    return Target(*_traced_target(call.device, options, train))


def padded(head_dim: int) -> int:
    """The width of the kernels for it, as a constant even where it is symbolic."""
    for width in HEAD_DIMS:
        if head_dim <= width:
            break
    return width


@trace_time
def _traced_target(device: torch.device, options: Options, train: bool) -> tuple:
    target = _target(device, options)
    if train and target.obstacle is None and target.installed:
        try:
            backends.check_backward(*backends.select(device, *options))
        except UnsupportedError as error:
            target = Target(obstacle=error.reason)
    return tuple(target)


def _target(device: torch.device, options: Options) -> Target:
    try:
        backend, precision = backends.select(device, *options)
        target = Target(backend, str(precision))
    except UnsupportedError as error:
        return Target(obstacle=error.reason)
    except SetupError:  # `sageattn` raises it again, for a call that is worth quantizing
        target = Target(options[0] or "", installed=False)
    if device.type != "cuda" or (
        target.backend and not features_of(target.backend).built_for_speed
    ):
        return target
    capability, cuda = torch.cuda.get_device_capability(device), torch.backends.cuda
    flash = (
        capability >= (8, 0) and cuda.is_flash_attention_available() and cuda.flash_sdp_enabled()
    )
    cudnn = 9 <= capability[0] < 12 and cuda.cudnn_sdp_enabled()  # elsewhere torch tries it last
    weak_rival = "GeForce" in torch.cuda.get_device_name(device) or not (flash or cudnn)
    return target._replace(capability=capability, weak_rival=weak_rival)
