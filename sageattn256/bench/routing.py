"""Whether `scaled_dot_product_attention` picks the faster way, and what picking costs."""

from collections.abc import Iterator
from functools import partial

from .. import scaled_dot_product_attention
from ..router import Router
from ..stats import Stats
from ..table import render
from .compare import compare
from .contenders import TORCH, Contender, like_torch, ours, torch_default
from .reports import failure, number
from .settings import Row, Settings
from .shapes import GRID, SMALL

ROUTER = "router"


def measure(settings: Settings) -> Iterator[Row]:
    contenders: dict[str, Contender] = {
        TORCH: torch_default,
        ROUTER: partial(like_torch, scaled_dot_product_attention),
        "sageattn": ours(),
    }
    for case in settings.cases([*GRID, *SMALL]):
        stats = Stats()
        like_torch(Router(stats=stats).attend, case)()
        route = "quantized" if stats.quantized else f"torch: {', '.join(stats.exact)}"
        yield {**compare(case, contenders), "route": route}


def report(rows: list[Row]) -> str:
    def cell(result: Row) -> str:
        if "failure" in result:
            return failure(result)
        return f"{1e3 * result['ms']:.1f} us, {number(result['ratio'], '.2f', 'x')}"

    def line(row: Row) -> list[str]:
        base, routed = (row["results"][name].get("ms") for name in (TORCH, ROUTER))
        extra = number(base and routed and 1e3 * (routed - base), "+.1f", " us")
        return [row["case"], *map(cell, row["results"].values()), extra, row["route"]]

    return render(["Shape", *rows[0]["results"], "router - torch", "went"], map(line, rows))
