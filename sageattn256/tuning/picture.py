"""A table of error by layer and precision, coloured by why each precision was chosen or not."""

import os
from collections.abc import Mapping

from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from ..profile import EXACT
from ..utils.files import replacing
from .layer import BUDGET_SHARE, PORTABLE, Choice, MeasuredLayer, Sparse, qualifies

CHOSEN, QUALIFIES, NO_ROOM, OVER, EMPTY = "#2166ac", "#d1e5f0", "#fee8a8", "#f4a582", "0.93"


def draw(
    layers: Mapping[str, MeasuredLayer],
    choices: Mapping[str, tuple[Choice | None, str]],
    max_error: float,
    path: str | os.PathLike[str],
) -> None:
    """Draw the errors. `choices` has each layer's precision, or None and why it stays exact."""
    columns = [*dict.fromkeys(p for layer in layers.values() for p in layer.candidates), None]
    timed = all(layer.times_count for layer in layers.values())
    sparse = any(isinstance(column, Sparse) for column in columns)
    legend = _legend(max_error, timed, sparse)
    figure = Figure(figsize=(0.55 * len(columns), (0.34 if timed else 0.25) * len(layers)))
    axes = figure.add_axes((0, 0, 1, 1))

    grid = []
    for row, (name, layer) in enumerate(layers.items()):
        choice, why_exact = choices[name]
        colours = [CHOSEN if p == choice else _colour(layer, p, max_error) for p in columns]
        grid.append([to_rgb(colour) for colour in colours])
        for column, precision in enumerate(columns):
            ink = "white" if precision == choice else "black"
            text = _cell(layer, precision, timed)
            axes.text(column, row, text, ha="center", va="center", size=8, color=ink)
        axes.text(len(columns) - 0.4, row, why_exact, va="center", size=8)
        axes.add_patch(Rectangle((-0.5, row - 0.5), len(columns), 1, fill=False, color="white"))
    axes.imshow(grid, aspect="auto", interpolation="nearest")

    axes.set_yticks(range(len(layers)), list(layers), size=8, parse_math=False)
    names = [str(precision or EXACT) for precision in columns]
    axes.set_xticks(range(len(columns)), names, size=8, rotation=40, ha="left")
    axes.tick_params(bottom=False, labelbottom=False, labeltop=True, length=0)
    axes.legend(
        handles=[Patch(color=c, label=text) for c, text in legend.items()],
        title="Largest error against float64 in per cent"
        + (", and the speed-up over exact attention" if timed else "")
        + ", by QK format / PV format / accumulator",
        loc="upper left",
        bbox_to_anchor=(0, 0),
        alignment="left",
        frameon=False,
        fontsize=9,
        title_fontsize=9,
    )
    with replacing(path) as draft, draft.open("wb") as file:
        figure.savefig(file, format=draft.suffix[1:] or "png", dpi=130, bbox_inches="tight")


def _colour(layer: MeasuredLayer, column: Choice | None, max_error: float) -> str:
    if column not in layer.candidates:
        return EMPTY
    error = layer.errors[column]
    if qualifies(error, max_error):
        return QUALIFIES
    return NO_ROOM if error <= max_error else OVER


def _cell(layer: MeasuredLayer, column: Choice | None, timed: bool) -> str:
    if column not in layer.candidates:
        return ""
    percent = 100 * layer.errors[column]
    text = f"{percent:.3g}" if percent > 10 else f"{percent:.2f}"
    return f"{text}\n{layer.ms(None) / layer.ms(column):.2f}x" if timed else text


def _legend(max_error: float, timed: bool, sparse: bool) -> dict[str, str]:
    budget, limit = f"{100 * max_error:g}%", f"{100 * BUDGET_SHARE * max_error:.3g}%"
    order = ["the lowest density"] * sparse + [str(precision) for precision in PORTABLE]
    untimed = f"without a GPU's times the choice is {', else '.join(order)}"
    return {
        CHOSEN: "Chosen",
        QUALIFIES: f"Accurate enough, but {'no faster than the choice' if timed else untimed}",
        NO_ROOM: f"Within the budget, but over {limit}: too little room for other inputs",
        OVER: f"Over the budget of {budget}",
    }
