"""Carries `run`'s options to the workers that a program starts by `multiprocessing`, and their
counts back."""

import pickle
import sys
import uuid
from collections.abc import Callable
from functools import partial
from multiprocessing import spawn, util
from pathlib import Path
from typing import Any

from ..integrations.process import enable
from ..router.stats import Stats
from ..utils.files import replacing
from . import flash_attn_alias

_ROOT = str(Path(__file__).parents[2])


def start(options: dict[str, Any], flash_attn: bool, folder: str) -> Stats:
    """Enable this process and its workers, which leave their counts in `folder`."""
    stats = enable(**options).stats
    if flash_attn:
        flash_attn_alias.serve()
    util.register_after_fork(stats, partial(_count_as_worker, folder))
    prepare = spawn.get_preparation_data

    def get_preparation_data(name: str) -> dict[str, Any]:
        """A spawned worker unpickles this before it has the program's path, or imports its code."""
        find_package = _CalledOnLoading(spawn.prepare, {"sys_path": [*sys.path, _ROOT]})
        join = _CalledOnLoading(_start_spawned, options, flash_attn, folder)
        return prepare(name) | {"sageattn256": (find_package, join)}

    spawn.get_preparation_data = get_preparation_data
    return stats


def at_exit(function: Callable[..., None], *args: Any) -> None:
    """Call it in this process alone, once its threads and workers have ended."""
    util.Finalize(None, function, args, exitpriority=-1)


def collect(folder: str, stats: Stats) -> None:
    """Add the counts of the workers that have ended. One that was killed has left none."""
    for path in Path(folder).glob("*.counts"):
        stats.extend(pickle.loads(path.read_bytes()))


class _CalledOnLoading:
    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _start_spawned(options: dict[str, Any], flash_attn: bool, folder: str) -> None:
    _count_as_worker(folder, start(options, flash_attn, folder))


def _count_as_worker(folder: str, stats: Stats) -> None:
    stats.reset()  # a fork copies its parent's counts
    at_exit(_leave_counts, folder, stats)


def _leave_counts(folder: str, stats: Stats) -> None:
    if rows := stats.rows():
        with replacing(Path(folder, f"{uuid.uuid4()}.counts")) as draft:
            draft.write_bytes(pickle.dumps(rows))
