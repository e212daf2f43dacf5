"""Which denoising steps stay exact, and which stay dense, in any host."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

# The phases of a generation. The first three keep attention exact, and are the report's reasons.
EARLY, LATE, UNKNOWN_STEP = "early step", "late step", "the step is not known"
DENSE, ORDINARY = "dense step", "ordinary step"
# By default the first fifth of the steps is dense: they lay the picture out.
DENSE_PART = 5


class Step(NamedTuple):
    number: int  # from 0
    total: int  # in this generation


@dataclass(frozen=True)
class Steps:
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

    def phase(self, step: Step | None) -> str:
        """A step that is not known is treated as the most careful of those that it might be."""
        if step is None:
            if self.any_exact:
                return UNKNOWN_STEP
            return ORDINARY if self.dense_first_steps == 0 else DENSE
        if step.number < self.exact_first_steps:
            return EARLY
        if self.exact_last_steps and step.number >= step.total - self.exact_last_steps:
            return LATE
        return DENSE if self.is_dense(*step) else ORDINARY

    def is_dense(self, number: int, total: int) -> bool:
        first = self.dense_first_steps
        return number < (math.ceil(total / DENSE_PART) if first is None else first)


def nearest(levels: Tensor, level: float) -> int:
    """The step of a schedule whose noise level, or timestep, is closest to this one."""
    return int((levels.float().cpu() - level).abs().argmin())
