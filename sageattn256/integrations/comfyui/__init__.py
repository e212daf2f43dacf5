"""Quantized attention in ComfyUI. Imports nothing from ComfyUI."""

from .patch import KEY, NO_CALLS, SLOT, patch_comfyui, summary

__all__ = ["KEY", "NO_CALLS", "SLOT", "patch_comfyui", "summary"]
