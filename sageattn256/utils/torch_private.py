"""The private names of torch that this package needs. A new torch may move any of them.

Most are aliases, so that they add no Python call, and torch.compile knows them as torch's own.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C import (
    _get_cudnn_sdp_enabled,
    _get_flash_sdp_enabled,
    _get_mem_efficient_sdp_enabled,
    _get_sdp_priority_order,
)
from torch._C._dynamo import eval_frame
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils.checkpoint import _StopRecomputationError

_Function = TypeVar("_Function", bound=Callable[..., Any])

# torch's attention itself. `F.scaled_dot_product_attention` may have been pointed elsewhere.
torch_attention = torch._C._nn.scaled_dot_product_attention
choose_kernel = torch._fused_sdp_choice  # the value of an `SDPBackend`, from attention's arguments
assert_on_device = torch._assert_async  # it does not wait; a failure ends all further CUDA work
function_modes = _get_current_function_mode_stack
StopRecomputation = _StopRecomputationError  # how a checkpoint leaves its second pass early
EXPORTED_TENSORS = FakeTensor, FunctionalTensor  # what torch.export runs a model on

is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_forward_grad_enabled = torch._C._is_fwd_grad_enabled
is_in_func_transform = torch._C._are_functorch_transforms_active
is_jit_tracing = torch._C._is_tracing
count_dispatch_modes = torch._C._len_torch_dispatch_stack
disable_dynamo = torch._disable_dynamo  # `torch.compiler.disable` would import Dynamo at once

# Before torch 2.10 there is only torch's own FlashAttention.
_flash_implementation = getattr(torch.nn.attention, "current_flash_attention_impl", lambda: None)

_COMPILED_CHILD = "_orig_mod"  # the model's name inside torch.compile's wrapper
MODULE_CALL = "_call_impl"  # the method of nn.Module that runs `forward`


def current_stream(device_index: int) -> int:
    """The driver's handle of the current CUDA stream, without building a `torch.cuda.Stream`."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def spin_stream(cycles: int) -> None:
    """Keep the current CUDA stream busy with one thread that counts clock cycles."""
    torch.cuda._sleep(cycles)


def storage_use_count(storage: torch.UntypedStorage) -> int:
    """How many tensors hold this storage. Its Python object counts as one more."""
    return torch._C._storage_Use_Count(storage._cdata)


def is_in_forward_mode() -> bool:
    """Whether a level of forward-mode autograd is open."""
    return forward_ad._current_level >= 0


def saved_tensors_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The innermost pack and unpack hooks on saved tensors."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def kernel_settings() -> tuple[bool, bool, bool, tuple[int, ...], str | None]:
    """Whether torch may use FlashAttention, cuDNN and its memory-efficient kernel; the order in
    which it tries its kernels; and which FlashAttention it runs, if not its own."""
    return (
        _get_flash_sdp_enabled(),
        _get_cudnn_sdp_enabled(),
        _get_mem_efficient_sdp_enabled(),
        tuple(_get_sdp_priority_order()),
        _flash_implementation(),
    )


def script_as_torch_attention(function: Callable[..., Tensor]) -> None:
    """Have TorchScript compile calls of `function` as calls of torch's attention."""
    torch.jit._builtins._register_builtin(function, "aten::scaled_dot_product_attention")


def current_trace() -> Any:
    """An object that is new for each of torch.compile's attempts to trace a frame."""
    return torch._guards.TracingContext.get()


def example_value(size: Any) -> int | None:
    """A size in the call that is being traced, without a guard on it. None if data decide it."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def uncompiled(module: nn.Module) -> nn.Module:
    """The model inside torch.compile's wrapper, or the module itself."""
    return getattr(module, _COMPILED_CHILD, module)


def uncompiled_path(path: str) -> str:
    """A submodule's dotted name, as it would be without torch.compile's wrappers."""
    return path.replace(f".{_COMPILED_CHILD}", "")


def has_child(module: nn.Module, name: str) -> bool:
    """Without going through `__getattr__`, which wrappers forward."""
    return name in module._modules


def int8_matmul(a: Tensor, b: Tensor) -> Tensor:
    return torch._int_mm(a, b)


def fp8_matmul(a: Tensor, b: Tensor, scale: Tensor) -> Tensor:
    return torch._scaled_mm(a, b, scale, scale, out_dtype=torch.bfloat16, use_fast_accum=True)


def trace_time(function: _Function) -> _Function:
    """Have torch.compile call `function` while it traces, and keep the result as a constant.

    `torch.compiler.assume_constant_result` sets the same mark, but imports Dynamo and Triton.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def starts_no_graph(function: _Function) -> _Function:
    """torch.compile may trace `function` as part of a caller's graph, but begins none at it."""
    return _run_eagerly(function, callees=eval_frame._FrameAction.DEFAULT)


def starts_no_graph_below(function: _Function) -> _Function:
    """As `starts_no_graph`, and an eager call of `function` begins none in its callees either."""
    return _run_eagerly(function, callees=eval_frame._FrameAction.SKIP)


def _run_eagerly(function: _Function, callees: Any) -> _Function:
    strategy = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, callees)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function
