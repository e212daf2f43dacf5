"""Counts of the attention calls that ran quantized, and of why the others did not."""

import itertools
import logging
import operator
import re
import sys
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .tracing import trace_time

logger = logging.getLogger("sageattn256")

# Layer, Q's shape, number of keys, whether quantized, and the backend and precision or the reason.
_Key = tuple[str, tuple[int, ...], int, bool, str]

# `next(tally)` counts a call. It runs down from sys.maxsize in one step of C, so it needs no lock.
Tally = Iterator[None]
# A call, as the shapes of Q and K and their device, with its tally. One value, for threads' sake.
Repeat = tuple[tuple[torch.Size, torch.Size, torch.device], Tally]

# A compiled graph can hold only constants, so it finds its Stats by a token.
_by_token: "weakref.WeakValueDictionary[str, Stats]" = weakref.WeakValueDictionary()
_released: list[str] = []
_tokens_lock = threading.Lock()


class Stats:
    """Calls by layer, shape and outcome. `print` it for a report. Safe to share among threads."""

    def __init__(self) -> None:
        self._calls: defaultdict[_Key, Tally] = defaultdict(_new_tally)
        self._logged: set[str] = set()
        self._lock = threading.Lock()
        with _tokens_lock:
            # With the last patch's token, the next one can run the graphs compiled for it.
            unused = (t for t in map(str, itertools.count()) if t not in _by_token)
            self._token = _released.pop() if _released else next(unused)
            _by_token[self._token] = self

    @property
    def quantized(self) -> int:
        """The number of calls that ran quantized."""
        return sum(calls for (*_, quantized, _), calls in self._snapshot() if quantized)

    @property
    def exact(self) -> dict[str, int]:
        """The number of calls left to exact attention, by reason."""
        reasons: Counter[str] = Counter()
        for (*_, quantized, reason), calls in self._snapshot():
            if not quantized:
                reasons[reason] += calls
        return dict(reasons)

    def __str__(self) -> str:
        groups: defaultdict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
        for (layer, shape, keys, quantized, outcome), calls in self._snapshot():
            size = f"{shape} x {keys}" if shape else "(not recorded)"
            outcome = outcome if quantized else f"exact: {outcome}"
            groups[layer_family(layer), size, outcome][layer] += calls
        if not groups:
            return "No attention calls yet."
        rows = [("layer", "calls", "query shape x keys", "ran as")] + [
            (_layer_names(family, list(layers)), str(layers.total()), size, outcome)
            for (family, size, outcome), layers in groups.items()
        ]
        names, counts, sizes = (max(len(row[column]) for row in rows) for column in range(3))
        lines = [f"{a:<{names}}  {b:>{counts}}  {c:<{sizes}}  {d}" for a, b, c, d in rows]
        total = f"Attention calls: {self.quantized} quantized, {sum(self.exact.values())} exact"
        return "\n".join([total, *lines])

    def __repr__(self) -> str:
        return f"Stats(quantized={self.quantized}, exact={self.exact})"

    def __deepcopy__(self, memo: dict[int, object]) -> "Stats":
        """Hosts copy the options that hold a Stats, and the copy's calls belong to it too."""
        return self

    def _count(self, key: _Key) -> None:
        with self._lock:
            next(self._calls[key])

    def _tally(self, key: _Key) -> Tally:
        """For a caller that counts the same key often."""
        with self._lock:
            return self._calls[key]

    def _log(self, reason: str, level: int) -> None:
        with self._lock:
            new = reason not in self._logged
            self._logged.add(reason)
        if new:
            logger.log(level, "sageattn256 leaves some attention calls exact: %s", reason)

    def _snapshot(self) -> list[tuple[_Key, int]]:
        with self._lock:
            return [
                ((layer, tuple(shape), keys, quantized, outcome), calls)
                for (layer, shape, keys, quantized, outcome), tally in self._calls.items()
                if (calls := sys.maxsize - operator.length_hint(tally))
            ]

    def _release_token(self) -> None:
        with _tokens_lock:
            if _by_token.get(self._token) is self:
                del _by_token[self._token]
                _released.append(self._token)


def _new_tally() -> Tally:
    return itertools.repeat(None, sys.maxsize)


def layer_family(layer: str) -> str:
    """The name that a layer shares with its repeats: "blocks.3.attn" gives "blocks.*.attn"."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", layer)


def _layer_names(family: str, layers: list[str]) -> str:
    """One name for repeated layers, such as "blocks.{0-3,7}.attn"."""
    if len(layers) == 1:
        return layers[0] or "(unnamed)"
    if family.count("*") > 1 or family in layers:
        return f"{family} ({len(layers)} layers)"
    position = family.split(".").index("*")
    indices = sorted(int(layer.split(".")[position]) for layer in layers)
    runs = (
        [index for _, index in run]
        for _, run in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0])
    )
    spans = (f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return family.replace("*", "{" + ",".join(spans) + "}")


@trace_time
def count_traced_exact(token: str, layer: str, reason: str, level: int) -> None:
    """Note a call that torch.compile is turning into torch's own kernel.

    Nothing of ours runs beside that kernel later, so this counts once however often it is traced.
    """
    if (stats := _by_token.get(token)) is not None:
        key = (layer, (), 0, False, reason)
        with stats._lock:
            if key not in stats._calls:
                next(stats._calls[key])
        stats._log(reason, level)


def _count_compiled(
    out: Tensor, token: str, layer: str, shape: Sequence[int], keys: int, outcome: str
) -> None:
    if (stats := _by_token.get(token)) is not None:
        stats._count((layer, tuple(shape), keys, True, outcome))


# Counts a quantized call each time its graph runs. It claims to write to the attention's output,
# since a compiler drops an operator that has no effect on any tensor.
_library = torch.library.Library("sageattn256", "FRAGMENT")
_library.define(
    "count(Tensor(a!) out, str token, str layer, SymInt[] shape, SymInt keys, str outcome) -> ()"
)
_library.impl("count", _count_compiled, "CompositeExplicitAutograd")
torch.library.register_fake("sageattn256::count", lambda *_: None, lib=_library)
