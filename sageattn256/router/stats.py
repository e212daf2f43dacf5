"""Counts of the attention calls that ran quantized, and of why the others did not."""

import itertools
import logging
import re
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..utils.table import render
from ..utils.torch_private import trace_time
from ..utils.tracing import is_exporting
from .findings import Finding, Findings
from .steps import UNKNOWN_STEP

logger = logging.getLogger("sageattn256")

QUANTIZED = "quantized"
KEPT = "kept"  # exact, as the user, a profile or the model asked
LEFT = "left"  # to the host's own attention, which is as good a choice
REFUSED = "refused"  # to the host's own attention, since ours cannot run the call

MOST_OUTCOMES = 512  # calls of further shapes are counted without their shapes

# A compiled graph can hold only constants, so it finds its Stats by a token.
_by_token: "weakref.WeakValueDictionary[str, Stats]" = weakref.WeakValueDictionary()
_released: list[str] = []
_lock = threading.RLock()


class Outcome(NamedTuple):
    """What became of calls of one size."""

    shape: tuple[int, ...]  # of Q; empty if it was not recorded
    keys: int
    how: str  # QUANTIZED, KEPT, LEFT or REFUSED
    detail: str  # the backend and precision, or the reason
    speedup: float = 0.0  # of quantizing, if that was measured
    saved_ms: float = 0.0  # by each call


class Row(NamedTuple):
    layer: str
    calls: int
    outcome: Outcome


def gain_of(rows: Sequence[Row]) -> tuple[float | None, float]:
    """The speedup of the quantized calls that were timed, if any was, and the seconds saved."""
    timed = [(calls * x.saved_ms, x.speedup) for _, calls, x in rows if x.saved_ms]
    saved_ms = sum(ms for ms, _ in timed)
    quantized_ms = sum(ms / (speedup - 1) for ms, speedup in timed)
    return 1 + saved_ms / quantized_ms if quantized_ms else None, saved_ms / 1e3


class Stats:
    """Calls by layer, shape and outcome. `print` it for a report. Safe to share among threads.

    `host` names whoever gets the calls that are left. Only torch's attention is sure to be exact.
    """

    def __init__(self, host: str = "torch") -> None:
        self.host = host
        self._counts: dict[Outcome, dict[str, int]] = {}  # by layer
        self._findings = Findings()
        self._logged: set[str] = set()
        with _lock:
            # With the last patch's token, the next one can run the graphs compiled for it.
            unused = (t for t in map(str, itertools.count()) if t not in _by_token)
            self.token = _released.pop() if _released else next(unused)
            _by_token[self.token] = self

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
        """Of attention's time on the GPU, estimated from the timings that routed the calls.

        A step gains less where the GPU waits for the host.
        """
        return gain_of(self.rows())[1]

    @property
    def speedup(self) -> float | None:
        """Of the quantized calls that were timed, taken together."""
        return gain_of(self.rows())[0]

    def rows(self) -> list[Row]:
        with _lock:
            return [
                Row(layer, calls, outcome)
                for outcome, layers in self._counts.items()
                for layer, calls in layers.items()
            ]

    def findings(self) -> dict[str, Finding]:
        """Each layer's density and estimated error under `max_error`. This waits for the GPU."""
        return self._findings.read()

    def extend(self, rows: Sequence[Row]) -> None:
        """Add the counts of another process."""
        with _lock:
            for layer, calls, outcome in rows:
                layers = self._counts.setdefault(outcome, {})
                layers[layer] = layers.get(layer, 0) + calls

    def reset(self) -> None:
        """Start counting anew."""
        with _lock:
            self._counts.clear()
            self._findings = Findings()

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
            timed_calls = sum(calls for _, calls, outcome in self.rows() if outcome.saved_ms)
            which = "Quantized" if timed_calls == totals["quantized"] else f"{timed_calls} timed"
            total += f". {which} ones ran {speedup:.2f}x as fast, which took about"
            total += f" {self.saved_seconds:.3g} s off attention's time on the GPU."
        return "\n".join([total, *lines, *_findings_table(self.findings())])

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

    def add(self, layer: str, outcome: Outcome, once: bool = False) -> None:
        """Count a call; with `once`, only if the layer has had no such call yet."""
        try:  # without the lock, since Python switches threads only at calls and loops
            self._counts[outcome][layer] += not once
        except KeyError:
            self._add_first(layer, outcome, once)

    def add_found(self, layer: str, found: Tensor) -> None:
        self._findings.add(layer, found)

    def _add_first(self, layer: str, outcome: Outcome, once: bool) -> None:
        with _lock:
            layers = self._counts.get(outcome)
            if layers is None:
                if outcome.how != QUANTIZED:
                    warn = outcome.how == REFUSED or outcome.detail == UNKNOWN_STEP
                    self.log_once(outcome.detail, warn)
                if len(self._counts) >= MOST_OUTCOMES:
                    outcome = Outcome((), 0, outcome.how, outcome.detail)
                layers = self._counts.setdefault(outcome, {})
            layers[layer] = 1 if once else layers.get(layer, 0) + 1

    def log_once(
        self, reason: str, warn: bool, message: str = "does not quantize some attention calls"
    ) -> None:
        with _lock:
            new = reason not in self._logged
            self._logged.add(reason)
        if new:
            level = logging.WARNING if warn else logging.INFO
            logger.log(level, f"sageattn256 {message}: %s", reason)

    def retire(self) -> None:
        """Stop counting, and let the next Stats take over the graphs that count into this one."""
        with _lock:
            if _by_token.get(self.token) is self:
                del _by_token[self.token]
                _released.append(self.token)


_unreported = Stats()  # for callers without one: it logs their reasons, and nobody reads it


def count_by_token(token: str | None, layer: str, outcome: Outcome, out: Any = None) -> None:
    """Count a call into the Stats with this token. `out` is the result of a quantized call.

    A compiled graph counts a quantized call whenever it runs. It gets no operator for any other
    call, which therefore counts once, however often it is traced or run.
    """
    if not is_dynamo_compiling():
        return add(token, layer, outcome)
    out = out[0] if isinstance(out, tuple) else out
    # The counting operator claims to write to `out`, which autograd forbids.
    if out is None or token is None or out.requires_grad or is_exporting():
        _count_traced(token, layer, outcome.how, outcome.detail)
    else:
        shape, keys, _, *rest = outcome
        torch.ops.sageattn256.count(out, token, layer, list(shape), keys, *rest)


def by_token(token: str) -> Stats | None:
    return _by_token.get(token)


def add(token: str | None, layer: str, outcome: Outcome, once: bool = False) -> None:
    if (stats := _unreported if token is None else by_token(token)) is not None:
        stats.add(layer, outcome, once)


@trace_time
def _count_traced(token: str | None, layer: str, how: str, detail: str) -> None:
    add(token, layer, Outcome((), 0, how, detail), once=True)


def _count_compiled(
    out: Tensor, token: str, layer: str, shape: Sequence[int], keys: int, detail: str, *gain: float
) -> None:
    add(token, layer, Outcome(tuple(shape), keys, QUANTIZED, detail, *gain))


# Counts a quantized call each time its graph runs. It claims to write to the attention's output,
# since a compiler drops an operator that has no effect on any tensor.
_library = torch.library.Library("sageattn256", "FRAGMENT")
_library.define(
    "count(Tensor(a!) out, str token, str layer, SymInt[] shape, SymInt keys, str detail,"
    " float speedup, float saved_ms) -> ()"
)
_library.impl("count", _count_compiled, "CompositeExplicitAutograd")
torch.library.register_fake("sageattn256::count", lambda *_: None, lib=_library)


def _findings_table(findings: dict[str, Finding]) -> list[str]:
    rows = [
        (layer or "(unnamed)", str(calls), f"{density:.2f}", f"{error:.1%}", f"{worst:.1%}")
        for layer, (calls, density, error, worst) in findings.items()
    ]
    header = "found under max_error", "calls", "density", "estimated error", "worst head"
    return ["", render(header, rows)] if rows else []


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
