"""What the node shows after a sampling."""

from collections import Counter

from ...router.stats import KEPT, LEFT, QUANTIZED, REFUSED, Stats
from .call import HOST
from .hooks import NO_CALLS

_WORDS = {QUANTIZED: "quantized", KEPT: "exact", LEFT: f"left to {HOST}"}


def summary(stats: Stats) -> str:
    """The gain, then the calls by outcome. No name from a profile is in it: it may become HTML."""
    calls: Counter[tuple[str, str]] = Counter()
    for row in stats.rows():
        how = LEFT if row.outcome.how == REFUSED else row.outcome.how
        calls[how, row.outcome.detail] += row.calls
    if not calls:
        return NO_CALLS
    lines = [
        f"{count} {word}: {detail}"
        for kind, word in _WORDS.items()
        for (how, detail), count in calls.most_common()
        if how == kind
    ]
    return "\n".join([_gain(stats, calls.total()), *lines])


def _gain(stats: Stats, calls: int) -> str:
    if not stats.quantized:
        return "No gain: no call was quantized"
    if stats.speedup is None:
        return f"{stats.quantized} of {calls} calls quantized; gain not timed"
    change = f"{abs(stats.saved_seconds):.1f} s {'more' if stats.speedup < 1 else 'less'}"
    return f"Quantized calls {stats.speedup:.2f}x as fast: {change} attention time on the GPU"
