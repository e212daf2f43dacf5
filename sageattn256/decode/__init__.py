"""Exact attention from a few new tokens to a paged KV cache."""

from .attention import decode_attention, plan_decode
from .plan import DecodePlan

__all__ = ["DecodePlan", "decode_attention", "plan_decode"]
