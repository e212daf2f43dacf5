"""A heat map of error by layer and precision."""

import math
import os

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from ..files import replacing
from ..profile import EXACT, Profile

# The colours run from a tenth of the budget, through white at the budget, to ten times it.
COLOUR_RANGE = 10


def draw(
    profile: Profile,
    errors: dict[str, dict[str, float]],
    max_error: float,
    path: str | os.PathLike[str],
) -> None:
    layers = list(profile.layers)
    columns = [*dict.fromkeys(name for row in errors.values() for name in row), EXACT]
    grid = np.array([[errors[layer].get(name, math.nan) for name in columns] for layer in layers])
    low, high = max_error / COLOUR_RANGE, max_error * COLOUR_RANGE

    figure = Figure(figsize=(0.55 * len(columns), 0.25 * len(layers)))
    axes = figure.add_axes((0, 0, 1, 1))
    colours = colormaps["RdBu_r"].with_extremes(bad="0.9")
    axes.imshow(grid.clip(low, high), cmap=colours, norm=LogNorm(low, high), aspect="auto")
    for (row, column), error in np.ndenumerate(grid):
        if not math.isnan(error):
            ink = "black" if max_error / 4 < error < max_error * 4 else "white"
            text = f"{100 * error:.3g}" if error > 0.1 else f"{100 * error:.2f}"
            axes.text(column, row, text, ha="center", va="center", size=8, color=ink)
    for row, choice in enumerate(profile.layers.values()):
        corner = columns.index(str(choice or EXACT)) - 0.5, row - 0.5
        axes.add_patch(Rectangle(corner, 1, 1, fill=False, linewidth=2, clip_on=False))
    axes.set_yticks(range(len(layers)), layers, size=8, parse_math=False)
    axes.set_xticks(range(len(columns)), columns, size=8, rotation=40, ha="left")
    axes.tick_params(bottom=False, labelbottom=False, labeltop=True, length=0)
    axes.set_xlabel(
        "Largest error against float64, in per cent, by QK format / PV format / accumulator.\n"
        f"Blue is under the budget of {100 * max_error:g}% and red is over it."
        " A frame marks the choice.",
        size=9,
    )
    with replacing(path) as draft, draft.open("wb") as file:
        figure.savefig(file, format=draft.suffix[1:] or "png", dpi=130, bbox_inches="tight")
