"""What was measured for one layer, and the rule that picks its precision."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from ..backends.features import features_of
from ..core.recipe import Precision
from ..profile import EXACT, spell

# A choice may use this share of the budget: on DDPM, a layer's largest error differs by about
# half from one seed to another.
BUDGET_SHARE = 2 / 3
# Times this close are a tie, which the more accurate choice wins.
TIE = 1.02
# The reference backend's times say nothing of a GPU's. Every GPU has these two, fastest first.
PORTABLE = (Precision("int8", "int8", "fp32"), Precision("int8", "fp16", "fp32"))
DENSITIES = (0.1, 0.2, 0.3, 0.5)  # what `sparse=True` tries, fastest first


class Sparse(NamedTuple):
    precision: Precision
    density: float

    def __str__(self) -> str:
        return spell(*self)


Choice = Precision | Sparse


def qualifies(error: float, max_error: float) -> bool:
    return error <= BUDGET_SHARE * max_error


@dataclass
class MeasuredLayer:
    """A layer's measurements: each choice's largest error, and its time over the generation."""

    errors: dict[Choice, float] = field(default_factory=dict)
    total_ms: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    calls: float = 0.0
    backend: str = ""
    unsupported: str = ""
    can_be_sparse: bool = False
    broken: set[Choice] = field(default_factory=set)  # choices that failed their self-check

    def add(
        self, backend: str, errors: dict[Choice, float], ms: dict[str, float], calls: float
    ) -> None:
        """Take in this many calls of one kind, with their errors if those were measured."""
        self.backend = backend
        self.calls += calls
        for precision, error in errors.items():
            self.errors[precision] = max(error, self.errors.get(precision, 0.0))
        for name, time in ms.items():
            self.total_ms[name] += time * calls

    @property
    def times_count(self) -> bool:
        """Whether the backend that was timed, if any, is built for speed."""
        return not self.backend or features_of(self.backend).built_for_speed

    def ms(self, choice: Choice | None) -> float:
        """The mean time of a call."""
        return self.total_ms[str(choice or EXACT)] / self.calls

    @property
    def candidates(self) -> dict[Choice, float]:
        """`errors`, without what is broken, and without the densities if no call could take one."""
        return {
            choice: error
            for choice, error in self.errors.items()
            if choice not in self.broken and (self.can_be_sparse or not isinstance(choice, Sparse))
        }

    def choose(self, max_error: float, always: bool) -> tuple[Choice | None, str]:
        """The fastest choice that is accurate enough, or None and why."""
        if not self.errors:
            return None, self.unsupported or "not called in the second run"
        accurate = [p for p, error in self.candidates.items() if qualifies(error, max_error)]
        if not self.times_count:
            sparse = [p for p in accurate if isinstance(p, Sparse)]
            accurate = [p for p in (*sparse, *PORTABLE) if p in accurate][:1]
        if not accurate:
            return None, "over the budget"
        fastest = min(map(self.ms, accurate))
        if not always and self.ms(None) <= TIE * fastest:
            return None, "exact is as fast"
        tied = [p for p in accurate if self.ms(p) <= TIE * fastest]
        return min(tied, key=self.errors.__getitem__), ""
