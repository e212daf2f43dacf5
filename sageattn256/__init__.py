"""Quantized attention for diffusion models, up to head_dim 256."""

from .attention import sageattn, sageattn_varlen
from .errors import SetupError, UnsupportedError

__version__ = "0.1.0"

__all__ = [
    "SetupError",
    "UnsupportedError",
    "sageattn",
    "sageattn_varlen",
]
