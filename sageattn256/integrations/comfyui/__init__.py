"""Quantized attention in ComfyUI. Imports nothing from ComfyUI until a model samples."""

from .patch import patch_comfyui
from .report import summary
from .tune import tune_comfyui

__all__ = ["patch_comfyui", "summary", "tune_comfyui"]
