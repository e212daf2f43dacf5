"""Settings from environment variables."""

import os


def is_on(name: str) -> bool:
    """A switch that is on unless it is set to 0."""
    setting = os.environ.get(name, "").strip() or "1"
    if setting not in ("0", "1"):
        raise ValueError(f"{name} must be 0 or 1, got {setting!r}")
    return setting == "1"
