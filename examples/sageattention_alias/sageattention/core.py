"""Where SageAttention defines its public functions, and some programs import them from."""

from . import *  # noqa: F403
