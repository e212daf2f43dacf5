"""One forward pass of a ComfyUI model."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ..steps import nearest


class Step(NamedTuple):
    number: int  # from 0
    steps: int


@dataclass
class Forward:
    """`layer` and `position` are those of the attention call that is under way."""

    options: dict[str, Any]  # ComfyUI's `transformer_options`
    layer: str = ""
    position: int | None = None  # None for a call from a module that another node brought
    calls: int = 0

    @cached_property
    def step(self) -> Step | None:
        """ComfyUI tells only the noise level, so this is the step with the nearest level."""
        schedule, sigmas = (self.options.get(key) for key in ("sample_sigmas", "sigmas"))
        if schedule is None or sigmas is None:
            return None
        levels = schedule[:-1]  # the last level is where the last step ends
        return Step(nearest(levels, float(sigmas.max())), len(levels))
