"""A picture of the results: TOPS against tokens, error against speed, or else speed-ups."""

import math
from collections import defaultdict
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from ..utils.files import replacing
from .results import Results
from .settings import Row
from .sparse import BUDGETS, DENSITIES, by_density
from .suites import SUITES

Colors = dict[str, tuple[float, ...]]


def draw(results: Results, path: Path) -> None:
    """Plot the results into a file. Raises ValueError if they hold nothing to draw."""
    suites = {name: rows for name, rows in results.suites.items() if rows and SUITES[name].plotted}
    if not suites:
        raise ValueError(f"there is nothing to plot in {', '.join(results.suites) or 'no suite'}")
    inches = [_height(name, rows) for name, rows in suites.items()]
    # A case can be named by the user's file, so dollar signs must not start a formula.
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure((11, sum(inches) + 0.4), layout="constrained")
        figure.suptitle(results.heading())
        panels = figure.subfigures(len(suites), 1, height_ratios=inches, squeeze=False)
        for panel, (name, rows) in zip(panels.flat, suites.items(), strict=True):
            panel.suptitle(name, fontweight="bold")
            {"grid": _curves, "sparse": _error_against_speed}.get(name, _bars)(panel, rows)
        with replacing(path) as draft:
            figure.savefig(draft, format=path.suffix[1:].lower(), dpi=110)


def _height(suite: str, rows: list[Row]) -> float:
    if suite == "sparse":
        return 4.5
    if suite == "grid":
        return 0.6 + 2.4 * len({row["shape"][1] for row in rows})
    return 1.3 + len(rows) * (0.12 + 0.16 * len(_colors(rows)))


def _colors(rows: list[Row]) -> Colors:
    palette = matplotlib.colormaps["tab20"]
    # The palette alternates strong and pale shades: use up the strong ones first.
    names = dict.fromkeys(name for row in rows for name in row["results"])
    return {name: palette(2 * i % 20 + i // 10 % 2) for i, name in enumerate(names)}


def _bars(panel: SubFigure, rows: list[Row]) -> None:
    axes: Axes = panel.subplots()
    colors = _colors(rows)
    thickness = 0.85 / len(colors)
    for index, (name, color) in enumerate(colors.items()):
        ratios = [row["results"].get(name, {}).get("ratio") for row in rows]
        places = [case + (index - (len(colors) - 1) / 2) * thickness for case in range(len(rows))]
        widths = [ratio or 0 for ratio in ratios]
        bars = axes.barh(places, widths, thickness, color=color, label=name)
        labels = [f"{ratio:.2f}x" if ratio else "no result" for ratio in ratios]
        axes.bar_label(bars, labels, padding=2, fontsize=7)
    axes.set_yticks(range(len(rows)), [row["case"] for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.margins(x=0.1)
    axes.axvline(1, color="black", linewidth=0.6)
    axes.set_xlabel(f"speed-up over {next(iter(colors))}")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _error_against_speed(panel: SubFigure, rows: list[Row]) -> None:
    """A line through each method's densities or budgets."""
    rows = by_density(rows)
    for axes, row in zip(panel.subplots(1, len(rows), squeeze=False).flat, rows, strict=True):
        methods = defaultdict(list)
        for name, result in row["results"].items():
            method, _, density = name.partition(" at ")
            # The densities that match a budget's are there to be timed, and would crowd the line.
            is_listed = not density or float(density) in (*DENSITIES, *BUDGETS)
            if is_listed and result.get("ratio") and result["error"]:
                point = result["ratio"], 100 * result["error"]
                methods[method].append(point)
                axes.annotate(density or "dense", point, (4, -9), textcoords="offset points")
        for method, points in methods.items():
            points.sort(key=lambda point: point[1])
            axes.plot(*zip(*points, strict=True), marker="o", markersize=4, label=method)
        axes.set(title=row["case"], xlabel="speed-up over torch", ylabel="error, %")
        axes.margins(0.08)
        axes.grid(alpha=0.2)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _curves(panel: SubFigure, rows: list[Row]) -> None:
    groups = defaultdict(list)
    for row in sorted(rows, key=lambda row: row["shape"][2]):
        groups[row["shape"][1], row["shape"][3]].append(row)
    all_heads, head_dims = (sorted(set(sizes)) for sizes in zip(*groups, strict=True))
    grid = panel.subplots(len(all_heads), len(head_dims), sharey=True, squeeze=False)
    for (heads, head_dim), group in groups.items():
        axes = grid[all_heads.index(heads), head_dims.index(head_dim)]
        tokens = [row["shape"][2] for row in group]
        for name, color in _colors(rows).items():
            tops = [row["results"][name].get("tops", math.nan) for row in group]
            axes.plot(tokens, tops, marker="o", markersize=4, color=color, label=name)
        if ceiling := group[0]["ceiling_tops"]:
            axes.axhline(ceiling, color="black", linestyle=":", label="8-bit ceiling")
        axes.set_xscale("log", base=2)
        axes.set_xticks(tokens, map(str, tokens))
        axes.minorticks_off()
        axes.set(title=f"{heads} heads, head_dim {head_dim}", xlabel="tokens", ylabel="TOPS")
    axes.set_ylim(bottom=0)
    grid[0, -1].legend(
        *axes.get_legend_handles_labels(), loc="upper left", bbox_to_anchor=(1, 1), frameon=False
    )
