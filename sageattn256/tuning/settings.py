"""The settings that tuning has in every host."""

import numbers

DEFAULT_MAX_ERROR = 0.03
DEFAULT_SAMPLES = 5


def check_settings(max_error: float, samples: int, **flags: bool) -> None:
    if not isinstance(max_error, numbers.Real) or not 0 < max_error < 1:
        raise ValueError(f"max_error must be a fraction, such as 0.02 for 2%; got {max_error!r}")
    if not isinstance(samples, int) or samples < 3:
        raise ValueError(f"samples must be 3 or more (early, middle and late), got {samples!r}")
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, got {flag!r}")
