"""Settings from environment variables."""

import os


def is_on(name: str, default: bool = True) -> bool:
    """A switch that is set to 0 or 1."""
    setting = os.environ.get(name, "").strip() or str(int(default))
    if setting not in ("0", "1"):
        raise ValueError(f"{name} must be 0 or 1, got {setting!r}")
    return setting == "1"
