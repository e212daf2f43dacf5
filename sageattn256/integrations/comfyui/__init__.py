"""Quantized attention in ComfyUI. Imports nothing from ComfyUI until a model samples."""

from .patch import patch_comfyui
from .report import describe, summary
from .tune import tune_comfyui

__all__ = ["describe", "patch_comfyui", "summary", "tune_comfyui"]
