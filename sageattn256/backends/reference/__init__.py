"""The algorithm in plain torch. Read `forward.py` first."""

from .forward import prepare

__all__ = ["prepare"]
