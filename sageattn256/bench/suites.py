"""The table of suites."""

import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from . import (
    large_logits,
    masks,
    models,
    overhead,
    reports,
    routing,
    sparse,
    speed,
    split,
    training,
    uneven,
)
from .compare import LONG_RUNS
from .settings import Row, Settings
from .shapes import GRID, MODELS

EVERY_FLAG = ("shape", "replay", "backend", "model")


@dataclass(frozen=True)
class Suite:
    measure: Callable[[Settings], Iterable[Row]]
    report: Callable[[list[Row]], str]
    flags: tuple[str, ...] = ("shape", "replay", "backend")  # the flags that the suite honours
    plotted: bool = True


def _imported_on_use(name: str) -> Suite:
    """A suite that needs Triton, and chooses its own sizes."""
    module = partial(importlib.import_module, f".{name}", __package__)
    return Suite(
        lambda settings: module().measure(settings.device),
        lambda rows: module().report(rows),
        flags=(),
        plotted=False,
    )


# The suites in running order. The profiler slows the launches that follow it, so `split` is last.
SUITES = {
    "shapes": Suite(partial(speed.against_peers, MODELS), reports.by_case),
    "sustained": Suite(partial(speed.against_peers, MODELS, runs=LONG_RUNS), reports.by_case),
    "grid": Suite(partial(speed.against_peers, GRID), reports.by_case),
    "masks": Suite(masks.measure, masks.report, flags=("shape", "backend")),
    "uneven": Suite(uneven.measure, uneven.report, flags=("shape", "backend")),
    "large-logits": Suite(large_logits.measure, large_logits.report, flags=("shape", "backend")),
    "sparse": Suite(sparse.measure, sparse.report),
    "training": Suite(training.measure, training.report, plotted=False),
    "router": Suite(routing.measure, routing.report, flags=("shape", "replay")),
    "overhead": Suite(overhead.measure, overhead.report, ("shape", "backend"), plotted=False),
    "backends": Suite(speed.each_backend, reports.by_contender),
    "precisions": Suite(speed.each_precision, reports.by_contender),
    "decode": _imported_on_use("decode"),
    "models": Suite(models.measure, models.report, flags=("model",), plotted=False),
    "split": Suite(split.measure, split.report, plotted=False),
}
