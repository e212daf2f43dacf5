"""Which denoising steps stay exact, and which stay dense, in any host."""

import math
from dataclasses import dataclass

from torch import Tensor

from ..ops import sparse

EARLY, LATE = "early step", "late step"
# By default the first fifth of the steps is dense: they lay the picture out.
DENSE_PART = 5


@dataclass(frozen=True)
class Steps:
    """Steps count from 0, and `total` is their number in this generation."""

    exact_first_steps: int = 0
    exact_last_steps: int = 0
    dense_first_steps: int | None = None

    def __post_init__(self) -> None:
        for name, steps in vars(self).items():
            if steps is None and name == "dense_first_steps":
                continue
            if not isinstance(steps, int) or steps < 0:
                raise ValueError(f"{name} must be a whole number, 0 or more, got {steps!r}")

    @property
    def any_exact(self) -> bool:
        return self.exact_first_steps > 0 or self.exact_last_steps > 0

    def why_exact(self, step: int, total: int) -> str | None:
        if step < self.exact_first_steps:
            return EARLY
        return LATE if self.exact_last_steps and step >= total - self.exact_last_steps else None

    def is_dense(self, step: int, total: int) -> bool:
        first = self.dense_first_steps
        return step < (math.ceil(total / DENSE_PART) if first is None else first)


def nearest(levels: Tensor, level: float) -> int:
    """The step of a schedule whose noise level, or timestep, is closest to this one."""
    return int((levels.float().cpu() - level).abs().argmin())


def check_density(density: float | None) -> float | None:
    """The density as a float, or None where it asks for dense attention."""
    if density is None:
        return None
    sparse.check_density(density)
    return None if density == 1 else float(density)
