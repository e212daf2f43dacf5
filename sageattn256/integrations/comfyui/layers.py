"""The names of a ComfyUI model's layers and blocks."""

import sys
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

from torch import nn

from ...utils.torch_private import MODULE_CALL, uncompiled_path

DENOISER = "diffusion_model"  # ComfyUI's name for the network, with which its LoRA keys begin


def named_modules(denoiser: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """As before any part was wrapped by torch.compile."""
    for name, module in denoiser.named_modules(prefix=DENOISER):
        yield uncompiled_path(name), module


def calling_module() -> nn.Module | None:
    """The innermost module that is running on this thread.

    ComfyUI tells an override nothing of its caller. Forward hooks would slow down every module,
    and go unnoticed by a graph that was compiled before they were added.
    """
    return caller_locals(lambda code: code.co_name == MODULE_CALL).get("self")


def caller_locals(wanted: Callable[[CodeType], bool]) -> Mapping[str, Any]:
    """The variables of the innermost such function that is running on this thread, if any is."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if wanted(frame.f_code):
            return frame.f_locals
        frame = frame.f_back
    return {}
