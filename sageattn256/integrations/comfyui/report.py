"""What the node shows about its model's samplings."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ...router.findings import Finding
from ...router.stats import KEPT, LEFT, QUANTIZED, REFUSED, Row, Stats, gain_of
from .call import HOST
from .hooks import NO_CALLS

_WORDS = {QUANTIZED: "quantized", KEPT: "exact", LEFT: f"left to {HOST}"}
_SPARSE = re.compile(", (density|max_error) ")  # in the detail of an outcome


class Sampling(NamedTuple):
    """One sampling as plain data, which may be kept for as long as its result."""

    rows: Sequence[Row]
    findings: Sequence[Finding] = ()
    failure: str | None = None  # why no call arrived, or that the sampling did not end
    notes: Sequence[str] = ()
    why_dense: str | None = None  # if sparse attention was asked for, and no step could have it
    text_note: str | None = None  # if some step could: what sparse calls keep dense


def summary(stats: Stats) -> str:
    """The gain, then the calls by outcome. No name from a profile is in it: it may become HTML."""
    return describe([Sampling(stats.rows(), list(stats.findings().values()))])


def describe(samplings: Sequence[Sampling]) -> str:
    """One report on all these samplings, with the most important line first."""
    lines = []
    if ended := [x for x in samplings if x.failure is None]:
        lines += _outcomes([row for x in ended for row in x.rows])
        lines += [f"That is the sum of {len(ended)} samplings"] * (len(ended) > 1)
        lines += sparsity(ended)
    lines += [text for x in samplings for text in (x.failure, *x.notes) if text]
    return "\n".join(dict.fromkeys(lines))


def sparsity(samplings: Sequence[Sampling]) -> list[str]:
    """What came of a density or a budget, if there was one."""
    text_notes = [x.text_note for x in samplings if x.text_note]
    if any(_SPARSE.search(row.outcome.detail) for x in samplings for row in x.rows):
        return _found([each for x in samplings for each in x.findings]) + text_notes
    if text_notes:
        return ["No call was sparse, for the reasons above"]
    return [f"No call was sparse: {x.why_dense}" for x in samplings if x.why_dense]


def _found(findings: Sequence[Finding]) -> list[str]:
    if not (calls := sum(x.calls for x in findings)):
        return []
    density = sum(x.calls * x.density for x in findings) / calls
    error = sum(x.calls * x.error for x in findings) / calls
    worst = max(x.worst_error for x in findings)
    return [
        f"max_error found a mean density of {density:.2f}. The estimated error is {error:.1%},"
        f" and {worst:.1%} in the worst head"
    ]


def _outcomes(rows: Sequence[Row]) -> list[str]:
    calls: Counter[tuple[str, str]] = Counter()
    for row in rows:
        how = LEFT if row.outcome.how == REFUSED else row.outcome.how
        calls[how, row.outcome.detail] += row.calls
    if not calls:
        return [NO_CALLS]
    lines = [
        f"{count} {word}: {detail}"
        for kind, word in _WORDS.items()
        for (how, detail), count in calls.most_common()
        if how == kind
    ]
    return [_gain(rows), *lines]


def _gain(rows: Sequence[Row]) -> str:
    quantized = sum(row.calls for row in rows if row.outcome.how == QUANTIZED)
    timed = sum(row.calls for row in rows if row.outcome.saved_ms)
    speedup, saved_seconds = gain_of(rows)
    if not quantized:
        return "No gain: no call was quantized"
    if speedup is None:
        return f"{quantized} of {sum(row.calls for row in rows)} calls quantized; gain not timed"
    which = "Quantized calls" if timed == quantized else f"{timed} of {quantized} quantized calls"
    change = f"{abs(saved_seconds):.1f} s {'more' if speedup < 1 else 'less'}"
    return f"{which} {speedup:.2f}x as fast: {change} attention time on the GPU"
