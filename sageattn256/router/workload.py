"""What a routing decision is made from: the call without its data, and what could run it."""

from typing import NamedTuple

import torch

from .. import backends
from ..backends.features import features_of
from ..core.architectures import Capability
from ..errors import SetupError, UnsupportedError
from ..ops.checks import unsupported
from ..utils.torch_private import kernel_settings, trace_time
from . import sdpa
from .request import Options


class Workload(NamedTuple):
    """Under torch.compile the sizes may be symbolic. torch 2.8 can trace no property of a tuple."""

    device: torch.device
    dtype: torch.dtype
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head_dim: int
    mask_dtype: torch.dtype | None = None
    mask_by_head: bool = False
    mask_by_query: bool = False
    causal: bool = False
    refusal: str | None = None  # why no backend can take the call

    def pairs(self) -> int:
        """The number of query-key pairs. A causal call counts half."""
        pairs = self.batch * self.heads * self.queries * self.keys
        return pairs // 2 if self.causal else pairs

    def operations(self) -> int:
        return 4 * self.pairs() * self.head_dim


def workload_of(
    tensors: sdpa.Tensors, causal: bool, enable_gqa: bool = True, refusal: str | None = None
) -> Workload:
    """The tensors have two dimensions or more, and autocast has been applied to them."""
    query, key, _, mask = tensors
    refusal = refusal or sdpa.mismatch(*tensors, enable_gqa) or unsupported(*sdpa.as_4d(*tensors))
    batch, heads, queries, head_dim = sdpa.shape_4d(query.shape)
    _, kv_heads, keys, _ = sdpa.shape_4d(key.shape)
    sizes = batch, heads, kv_heads, queries, keys, head_dim
    form: tuple[torch.dtype | None, bool, bool] = None, False, False
    if mask is not None and refusal is None:
        by_head = mask.ndim > 2 and _constant(mask.shape[-3] > 1)
        form = mask.dtype, by_head, _constant(mask.shape[-2] > 1)
    return Workload(query.device, query.dtype, *sizes, *form, _constant(causal), refusal)


def _constant(condition: bool) -> bool:
    """In a trace, `bool` of a symbolic condition stays symbolic, where a branch does not."""
    return True if condition else False  # noqa: SIM210


class Target(NamedTuple):
    """What would run a quantized call on a device."""

    backend: str = ""  # empty if none is installed
    precision: str = ""
    refusal: str | None = None  # why nothing would run it
    capability: Capability | None = None  # None unless the backend has kernels for a GPU
    weak_baseline: bool = False  # a GeForce card, or a torch with neither FlashAttention nor cuDNN
    lacks_linear: bool = False  # the exact softmax stands in for the linear one that was asked for


@trace_time
def find_target(device: torch.device, options: tuple, train: bool) -> tuple:
    """The fields of a `Target`. Only plain tuples pass in and out at trace time."""
    try:
        backend, precision = backends.select(device, *Options(*options))
        if train:
            backends.check_backward(backend, precision)
    except UnsupportedError as error:
        if (asked := Options(*options)).softmax == "linear":
            exact = Target(*find_target(device, asked._replace(softmax=None), train))
            return tuple(exact._replace(lacks_linear=True))
        return tuple(Target(refusal=error.reason))
    except SetupError:  # it is raised again, and reported, by a call that is worth quantizing
        return tuple(_on_gpu(Target(), device))
    return tuple(_on_gpu(Target(backend, str(precision)), device))


@trace_time
def torch_has_flash(device: torch.device) -> bool:
    """Whether torch's own FlashAttention is built, enabled, and runs on this device."""
    built = device.type == "cuda" and torch.backends.cuda.is_flash_attention_available()
    return built and kernel_settings()[0] and torch.cuda.get_device_capability(device) >= (8, 0)


def _on_gpu(target: Target, device: torch.device) -> Target:
    if device.type != "cuda" or (
        target.backend and not features_of(target.backend).built_for_speed
    ):
        return target
    capability = torch.cuda.get_device_capability(device)
    flash, cudnn = torch_has_flash(device), kernel_settings()[1]
    cudnn = cudnn and 9 <= capability[0] < 12  # on other GPUs torch tries it last
    weak = "GeForce" in torch.cuda.get_device_name(device) or not (flash or cudnn)
    return target._replace(capability=capability, weak_baseline=weak)
