"""Quantized attention in ComfyUI. Imports nothing from ComfyUI until a model samples."""

from .hooks import KEY, NO_CALLS, SLOT
from .patch import patch_comfyui
from .report import summary
from .tune import tune_comfyui

__all__ = ["KEY", "NO_CALLS", "SLOT", "patch_comfyui", "summary", "tune_comfyui"]
