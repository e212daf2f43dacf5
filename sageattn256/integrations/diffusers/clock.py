"""Which step the generation on this thread is at. Schedulers are only read, never changed.

A model can serve many pipelines, each with a scheduler of its own, and is told of none. So the
scheduler is looked for among the variables of the functions that are calling the model.
Failing that, it is the patched pipeline's.
"""

import math
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from inspect import CO_OPTIMIZED, getattr_static
from types import FrameType
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ...router.steps import Step, nearest

_TOLERANCE = 2**-6  # a timestep may have been rounded to bfloat16 twice
_generations = WeakIdKeyDictionary()  # the latest of each scheduler


@dataclass
class _Generation:
    timesteps: Any  # a scheduler makes a new object for each generation
    opening: list[float | None] = field(default_factory=list)  # the first step's timestep
    first: int | None = None  # the position in the schedule at which the generation began
    latest: int = 0
    claimed: bool = False  # a caller of the model holds the scheduler, as its own


def scheduler_reader(pipe: Any) -> Callable[[], Any]:
    """A function that gives the pipeline's present scheduler, and keeps no model alive."""
    scheduler = getattr_static(pipe, "scheduler", None)
    reference = weakref.ref(pipe) if type(pipe).__weakrefoffset__ else lambda: None
    return lambda: getattr_static(reference(), "scheduler", scheduler)


def running_step(timestep: Any, patched_scheduler: Any) -> Step | None:
    """The step of a model that is being given this timestep, or None if that cannot be known."""
    held = _callers_scheduler()
    scheduler = _only_running(_schedulers([patched_scheduler])) if held is None else held
    if scheduler is None:
        return None
    generation = _generations.get(scheduler)
    if generation is None or generation.timesteps is not scheduler.timesteps:
        generation = _generations[scheduler] = _Generation(scheduler.timesteps)
    if held is None and generation.claimed:
        return None
    generation.claimed = held is not None
    position, first = getattr(scheduler, "step_index", None), None
    if position is not None:  # Heun's sampler has an order of 2: two timesteps a step
        length, order = len(scheduler.timesteps), scheduler.order
        first = getattr(scheduler, "begin_index", None)
    else:  # DDIM and its like keep no count, and some pipelines step copies of their scheduler
        levels = torch.as_tensor(scheduler.timesteps).unique_consecutive().cpu()
        level = None if timestep is None else float(torch.as_tensor(timestep).max())
        position, length, order = _position(levels, level, generation.latest), len(levels), 1
        # A count starts only when the first step ends, however the pipeline scales the timestep.
        if hasattr(scheduler, "step_index") and generation.opening in ([], [level]):
            generation.opening = [level]
            return Step(0, length - (position or 0))
        if position is None:
            return None
    # Video-to-video skips the schedule's start without telling the scheduler.
    if generation.first is None:
        generation.first = max(position - len(generation.opening), 0)
    elif position < generation.latest:  # a loop that runs one schedule again
        generation.first = position
    generation.latest, first = position, generation.first if first is None else first
    return Step((position - first) // order, math.ceil((length - first) / order))


def _position(levels: torch.Tensor, level: float | None, latest: int) -> int | None:
    """Where a timestep lies in the schedule. Some pipelines divide it by 1,000, so a 1 may be the
    first or the last: the next place that fits is taken."""
    places = {x: nearest(levels, x) for x in (() if level is None else (level, 1000 * level))}
    fits = [at for x, at in places.items() if math.isclose(levels[at], x, rel_tol=_TOLERANCE)]
    return min(fits, key=lambda position: (position < latest, position), default=None)


def _callers_scheduler() -> Any:
    """That of the innermost caller that has one: its own object's, else the only one under way."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        variables = frame.f_locals
        found = _schedulers([variables.get("self")]) or _schedulers(list(variables.values()))
        # Before Python 3.13 a function keeps this copy of its variables, so its `del` would free
        # nothing. A fourth reference to the copy is the function's own `locals()`, which stays.
        copied = frame.f_code.co_flags & CO_OPTIMIZED and type(variables) is dict
        if copied and sys.getrefcount(variables) == 3:
            variables.clear()
        if found:
            return _only_running(found)
        frame = frame.f_back
    return None


def _only_running(schedulers: list[Any]) -> Any:
    running = [scheduler for scheduler in schedulers if not _is_idle(scheduler)]
    return running[0] if len(running) == 1 else None


def _schedulers(values: list[Any]) -> list[Any]:
    """The schedulers among these values, and those of the pipelines among them. Looking runs none
    of their code."""
    held = (getattr_static(value, "scheduler", value) for value in values)
    stepping = (x for x in held if callable(getattr(type(x), "step", None)))
    found = {id(x): x for x in stepping if getattr_static(x, "timesteps", None) is not None}
    return list(found.values())


def _is_idle(scheduler: Any) -> bool:
    """Whether it has finished its schedule, or still has the training one that it was made with."""
    length, config = len(scheduler.timesteps), getattr(scheduler, "config", None)
    unset = getattr(scheduler, "num_inference_steps", None) is None
    untouched = unset and length == getattr(config, "num_train_timesteps", None)
    return untouched or (getattr(scheduler, "step_index", None) or 0) >= length
