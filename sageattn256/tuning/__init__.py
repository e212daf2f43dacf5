"""Finding the precision for each attention layer of a model, from its real activations."""

from .tuner import tune

__all__ = ["tune"]
