"""Quantized attention in diffusers' pipelines, and in any torch module."""

from .patch import Patch, patch_diffusers
from .tuner import tune

__all__ = ["Patch", "patch_diffusers", "tune"]
