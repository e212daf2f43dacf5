"""Chooses for each call between quantized attention and the host's own.

A `policy.Policy` says what a layer asks for at a step. `attend` takes the call with that request:
`decision.decide` chooses its route, with a timing from `measure` where one would settle the matter.
`function` and `scope` bring `attend` the calls that a model makes to torch's attention function.
"""

from .decision import NO_GPU, SLOWER
from .dispatch import attend, forget
from .function import scaled_dot_product_attention
from .measure import TORCH, Baseline, status
from .request import Caller, Request

__all__ = [
    "NO_GPU",
    "SLOWER",
    "TORCH",
    "Baseline",
    "Caller",
    "Request",
    "attend",
    "forget",
    "scaled_dot_product_attention",
    "status",
]
