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
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..utils.torch_private import trace_time

logger = logging.getLogger("sageattn256")

QUANTIZED = "quantized"
KEPT = "kept"  # exact, as the user, a profile or the model asked
LEFT = "left"  # to the host's own attention, by the router

MOST_OUTCOMES = 512  # calls of further shapes are counted without their shapes

# `next(tallies[layer])` counts a call. A tally runs down from sys.maxsize, and is also made, in
# one step of C, so neither needs a lock.
Tallies = defaultdict[str, Iterator[None]]

# A compiled graph can hold only constants, so it finds its Stats by a token.
_by_token: "weakref.WeakValueDictionary[str, Stats]" = weakref.WeakValueDictionary()
_released: list[str] = []
_tokens_lock = threading.Lock()


class Outcome(NamedTuple):
    """What became of calls of one size."""

    shape: tuple[int, ...]  # of Q; empty if it was not recorded
    keys: int
    how: str  # QUANTIZED, KEPT or LEFT
    detail: str  # the backend and precision, or the reason
    speedup: float = 0.0  # of quantizing, if that was measured
    saved_ms: float = 0.0  # by each call


class Row(NamedTuple):
    layer: str
    calls: int
    outcome: Outcome


class Stats:
    """Calls by layer, shape and outcome. `print` it for a report. Safe to share among threads.

    `host` names whoever gets the calls that are left. Only torch's attention is sure to be exact.
    Without `in_graphs`, compiled code gets no operator that counts.
    """

    def __init__(self, host: str = "torch", in_graphs: bool = True) -> None:
        self.host = host
        self._in_graphs = in_graphs
        self._tallies: dict[Outcome, Tallies] = {}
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
        return sum(row.calls for row in self.rows() if row.outcome.how == QUANTIZED)

    @property
    def exact(self) -> dict[str, int]:
        """The number of calls that did not, by reason."""
        reasons: Counter[str] = Counter()
        for _, calls, outcome in self.rows():
            if outcome.how != QUANTIZED:
                reasons[outcome.detail] += calls
        return dict(reasons)

    @property
    def saved_seconds(self) -> float:
        """An estimate, from the timings that the calls were routed by."""
        return sum(row.calls * row.outcome.saved_ms for row in self.rows()) / 1e3

    @property
    def speedup(self) -> float | None:
        """Of the quantized calls that were timed, taken together."""
        quantized_ms = sum(
            calls * outcome.saved_ms / (outcome.speedup - 1)
            for _, calls, outcome in self.rows()
            if outcome.saved_ms
        )
        return 1 + 1e3 * self.saved_seconds / quantized_ms if quantized_ms else None

    def rows(self) -> list[Row]:
        with self._lock:
            return [
                Row(layer, calls, outcome)
                for outcome, tallies in self._tallies.items()
                for layer, tally in tallies.copy().items()
                if (calls := sys.maxsize - operator.length_hint(tally))
            ]

    def __str__(self) -> str:
        groups: defaultdict[tuple[str, Outcome], Counter[str]] = defaultdict(Counter)
        totals = Counter({"quantized": 0, "exact": 0})
        for layer, calls, outcome in self.rows():
            groups[layer_family(layer), outcome][layer] += calls
            totals[self._word(outcome)] += calls
        if not groups:
            return "No attention calls yet."
        timed = any(outcome.speedup for _, outcome in groups)
        rows = [("layer", "calls", "query shape x keys", "measured" * timed, "ran as")] + [
            (_layer_names(family, list(layers)), str(layers.total()), *self._cells(outcome))
            for (family, outcome), layers in groups.items()
        ]
        names, counts, sizes, gains = (max(len(row[at]) for row in rows) for at in range(4))
        lines = [
            f"{a:<{names}}  {b:>{counts}}  {c:<{sizes}}  {d:>{gains}}{'  ' * timed}{e}"
            for a, b, c, d, e in rows
        ]
        total = "Attention calls: " + ", ".join(f"{n} {word}" for word, n in totals.items())
        if (speedup := self.speedup) is not None:
            total += f". Quantized ones ran {speedup:.2f}x as fast, and saved about"
            total += f" {self.saved_seconds:.3g} s."
        return "\n".join([total, *lines])

    def _word(self, outcome: Outcome) -> str:
        if outcome.how == QUANTIZED:
            return "quantized"
        return "exact" if outcome.how == KEPT or self.host == "torch" else f"left to {self.host}"

    def _cells(self, outcome: Outcome) -> tuple[str, str, str]:
        shape, keys, how, detail, speedup, _ = outcome
        return (
            f"{shape} x {keys}" if shape else "(not recorded)",
            f"{speedup:.2f}x" if speedup else "",
            detail if how == QUANTIZED else f"{self._word(outcome)}: {detail}",
        )

    def __repr__(self) -> str:
        return f"Stats(quantized={self.quantized}, exact={self.exact})"

    def __deepcopy__(self, memo: dict[int, object]) -> "Stats":
        """Hosts copy the options that hold a Stats, and the copy's calls belong to it too."""
        return self

    def tallies(self, outcome: Outcome) -> Tallies:
        """Where to count calls with this outcome."""
        with self._lock:
            if outcome not in self._tallies and len(self._tallies) >= MOST_OUTCOMES:
                outcome = Outcome((), 0, outcome.how, outcome.detail)
            if outcome not in self._tallies:
                self._tallies[outcome] = defaultdict(partial(itertools.repeat, None, sys.maxsize))
            return self._tallies[outcome]

    def count(self, layer: str, how: str, reason: str) -> None:
        """Count a call without its shape.

        This puts nothing into a compiled graph. So there the call counts
        once, however often it is traced or run.
        """
        if is_dynamo_compiling():
            _count_traced(self._token, layer, how, reason)
        else:
            next(self.tallies(Outcome((), 0, how, reason))[layer])

    def count_in_graph(self, out: Tensor, layer: str, outcome: Outcome) -> None:
        """Have the graph that is being traced count the call that gave `out`, whenever it runs."""
        if self._in_graphs:
            shape, keys, _, *rest = outcome
            torch.ops.sageattn256.count(out, self._token, layer, list(shape), keys, *rest)

    def log_once(self, reason: str, level: int) -> None:
        if is_dynamo_compiling():
            _log_traced(self._token, reason, level)
            return
        with self._lock:
            new = reason not in self._logged
            self._logged.add(reason)
        if new:
            message = "sageattn256 does not quantize some attention calls: %s"
            logger.log(level, message, reason)

    def retire(self) -> None:
        """Stop counting compiled calls, and let the next Stats take their graphs over."""
        with _tokens_lock:
            if _by_token.get(self._token) is self:
                del _by_token[self._token]
                _released.append(self._token)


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
def _count_traced(token: str, layer: str, how: str, reason: str) -> None:
    if (stats := _by_token.get(token)) is not None:
        tallies = stats.tallies(Outcome((), 0, how, reason))
        if layer not in tallies:
            next(tallies[layer])


@trace_time
def _log_traced(token: str, reason: str, level: int) -> None:
    if (stats := _by_token.get(token)) is not None:
        stats.log_once(reason, level)


def _count_compiled(
    out: Tensor, token: str, layer: str, shape: Sequence[int], keys: int, detail: str, *gain: float
) -> None:
    if (stats := _by_token.get(token)) is not None:
        next(stats.tallies(Outcome(tuple(shape), keys, QUANTIZED, detail, *gain))[layer])


# Counts a quantized call each time its graph runs. It claims to write to the attention's output,
# since a compiler drops an operator that has no effect on any tensor.
_library = torch.library.Library("sageattn256", "FRAGMENT")
_library.define(
    "count(Tensor(a!) out, str token, str layer, SymInt[] shape, SymInt keys, str detail,"
    " float speedup, float saved_ms) -> ()"
)
_library.impl("count", _count_compiled, "CompositeExplicitAutograd")
torch.library.register_fake("sageattn256::count", lambda *_: None, lib=_library)
