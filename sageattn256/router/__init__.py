"""Chooses for each call between quantized attention and the host's own.

`decision.decide` is the choice, as a pure function. `Router` keeps its answers in a memo, and gives
it a timing from `measure` where one would settle the matter.
"""

from .call import USUAL, Request
from .decision import NO_GPU, SLOWER
from .function import forget, scaled_dot_product_attention
from .measure import TORCH, Rival, status
from .router import Router

__all__ = [
    "NO_GPU",
    "SLOWER",
    "TORCH",
    "USUAL",
    "Request",
    "Rival",
    "Router",
    "forget",
    "scaled_dot_product_attention",
    "status",
]
