"""What one run of the benchmark was asked to measure."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from ..capture import Capture
from .ceiling import eight_bit_tops
from .shapes import Shape

Row = dict[str, Any]  # one JSON-able result


@dataclass
class Settings:
    device: torch.device
    shapes: Sequence[Shape] = ()
    replay: Capture | None = None
    backend: str | None = None
    models: Sequence[str] = ()  # patterns for the rows of the models suite

    def cases(self, default: Iterable[Shape]) -> Iterator[Capture]:
        """The user's inputs, else the suite's own. One at a time, as some take gigabytes."""
        if self.replay is not None:
            yield self.replay.copy(self.device)
        else:
            yield from (shape.inputs(self.device) for shape in self.shapes or default)

    @cached_property
    def ceiling(self) -> float | None:
        return eight_bit_tops(self.device)
