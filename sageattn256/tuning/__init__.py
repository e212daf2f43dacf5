"""Finding the precision for each attention layer of a model, from its real activations."""

from .result import TunedProfile
from .settings import DEFAULT_MAX_ERROR

__all__ = ["DEFAULT_MAX_ERROR", "TunedProfile"]
