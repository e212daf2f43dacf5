"""One forward pass of a ComfyUI model."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import nn

from ...router.steps import Step, nearest
from .call import OPTIONS
from .text import text_tokens


@dataclass
class Forward:
    """`layer` and `position` are those of the attention call that is under way."""

    denoiser: nn.Module
    inputs: dict[str, Any]  # the arguments of ComfyUI's `apply_model`, by name
    layer: str = ""
    position: int | None = None  # None for a call from a module that another node brought
    calls: int = 0

    @property
    def options(self) -> dict[str, Any]:
        return self.inputs.get(OPTIONS, {})

    @cached_property
    def text(self) -> slice | None:
        return text_tokens(self.denoiser, self.inputs)

    @cached_property
    def step(self) -> Step | None:
        """ComfyUI tells only the noise level, so this is the step with the nearest level."""
        schedule, sigmas = (self.options.get(key) for key in ("sample_sigmas", "sigmas"))
        if schedule is None or sigmas is None:
            return None
        levels = schedule[:-1]  # the last level is where the last step ends
        return Step(nearest(levels, float(sigmas.max())), len(levels))
