"""The names of a ComfyUI model's layers and blocks."""

import sys
from collections.abc import Iterator
from types import FrameType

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
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == MODULE_CALL:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None
