"""Which step of a generation a pipeline is at. Its scheduler is only read, never changed."""

import inspect
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ...router.steps import nearest


class Clock:
    def __init__(self, pipe: Any) -> None:
        # Users swap a pipeline's scheduler, so it is looked up each time while the pipeline lives.
        self._pipe: Callable[[], Any] = lambda: None
        if type(pipe).__weakrefoffset__:
            self._pipe = weakref.ref(pipe)
        self._scheduler = pipe.scheduler
        self._timesteps: Any = None
        self._first = 0

    def read(self, timestep: Any) -> tuple[int, int] | None:
        """The step and the number of steps, for a denoiser that is given this timestep."""
        scheduler = self._scheduler = getattr(self._pipe(), "scheduler", self._scheduler)
        timesteps = getattr(scheduler, "timesteps", None)
        if timesteps is None:
            return None
        if hasattr(scheduler, "step_index"):
            # Image-to-image skips the schedule's start. Heun's sampler has two entries a step.
            first, order = getattr(scheduler, "begin_index", 0) or 0, scheduler.order
            index = first if scheduler.step_index is None else scheduler.step_index
            return (index - first) // order, math.ceil((len(timesteps) - first) / order)
        if timestep is None:
            return None
        # DDIM and its like keep no count, but their models are given the timestep as it stands.
        levels = torch.as_tensor(timesteps).unique_consecutive()
        index = nearest(levels, float(torch.as_tensor(timestep).max()))
        if timesteps is not self._timesteps or index < self._first:
            self._timesteps, self._first = timesteps, index
        return index - self._first, len(levels) - self._first


def argument_reader(denoiser: nn.Module, name: str) -> Callable[[Any, Any], Any]:
    """A function that finds this argument of `forward` among a call's, or gives None."""
    names = list(inspect.signature(type(denoiser).forward).parameters)[1:]
    return lambda args, kwargs: kwargs.get(name, dict(zip(names, args, strict=False)).get(name))
