"""Tables of the rows that `compare` makes."""

import textwrap

from ..utils.table import render
from .contenders import OURS, TORCH
from .settings import Row

MEASURES = ["ms", "TOPS", "of ceiling", "ratio", "error"]


def by_case(rows: list[Row]) -> str:
    """A line for each case: ours in full, and every other contender in one cell."""
    peers = [name for name in rows[0]["results"] if name not in (TORCH, OURS)]
    lines = [
        [
            row["case"],
            brief(row["results"][TORCH], ratio=False),
            *_measures(row["results"][OURS]),
            *(brief(row["results"][name]) for name in peers),
        ]
        for row in rows
    ]
    headers = ["Shape", TORCH, f"{OURS} ms", *MEASURES[1:], *peers]
    return render(headers, lines) + _footnote(rows) + _peaks(rows)


def by_contender(rows: list[Row]) -> str:
    """A table for each case, with a line for each contender."""
    tables = (
        render(
            [row["case"], *MEASURES, "peak MiB"],
            ([name, *_measures(result), _mib(result)] for name, result in row["results"].items()),
        )
        for row in rows
    )
    return "\n\n".join(tables) + _footnote(rows)


def brief(result: Row, ratio: bool = True) -> str:
    if "failure" in result:
        return failure(result)
    ms, speedup, error = number(result["ms"], ".3f"), _speedup(result), _error(result)
    return f"{ms} ms, {speedup}, {error}" if ratio else f"{ms} ms, {error}"


def failure(result: Row) -> str:
    """An error's text, cut to fit a cell. The JSON keeps all of it."""
    return textwrap.shorten(f"failed: {result['failure']}", 100)


def number(value: float | None, spec: str, unit: str = "") -> str:
    return "-" if value is None else f"{value:{spec}}{unit}"


def _measures(result: Row) -> list[str]:
    if "failure" in result:
        return [failure(result), "", "", "", ""]
    return [
        number(result["ms"], ".3f"),
        _tops(result["tops"]),
        number(result["ceiling_share"], ".0%"),
        _speedup(result),
        _error(result),
    ]


def _speedup(result: Row) -> str:
    return number(result["ratio"], ".2f", "x")


def _error(result: Row) -> str:
    return "not finite" if result["error"] is None else number(result["error"], ".2%")


def _mib(result: Row) -> str:
    peak = result.get("peak_bytes")  # which a CPU's results and older files lack
    return number(peak and peak / 2**20, ".1f")


def _peaks(rows: list[Row]) -> str:
    """A table of each contender's peak memory, where that was measured."""
    if not any(result.get("peak_bytes") for row in rows for result in row["results"].values()):
        return ""
    lines = ([row["case"], *map(_mib, row["results"].values())] for row in rows)
    return "\n\n" + render(["Peak MiB above the inputs", *rows[0]["results"]], lines)


def _tops(value: float) -> str:
    return number(value, ".0f" if value >= 100 else ".3g")


def _footnote(rows: list[Row]) -> str:
    baseline, ceiling = next(iter(rows[0]["results"])), rows[0]["ceiling_tops"]
    note = f"\n\nRatios are speed-ups over {baseline}. Errors are against float64."
    return note + (f" The 8-bit ceiling is {_tops(ceiling)} TOPS." if ceiling else "")
