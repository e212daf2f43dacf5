"""What logits that are too coarse for 8 bits cost, in the forward and in the backward pass."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from ..capture import Capture
from ..core.recipe import HEAD_DIMS
from ..utils.table import render
from .compare import compare
from .contenders import OURS, TORCH, Contender, ours, torch_default
from .reports import brief, number
from .settings import Row, Settings
from .shapes import Shape
from .training import compare_backward

SHAPES = [Shape(2, 16, 4096, head_dim) for head_dim in HEAD_DIMS]
GAUSSIAN = f"{OURS} on Gaussian data"
_RUNS = (7, 10.0)  # rounds, and milliseconds a run


def huge_key(case: Capture) -> Capture:
    """The first key of each head times 200, which makes one tile of each row coarse."""
    k = case.k.clone()
    k[:, :, 0] *= 200
    return replace(case, k=k, layer=f"{case.layer}, one huge key")


def large_norms(case: Capture, what: str, heads: tuple[int, ...] = ()) -> Capture:
    """Q and K times 5, which makes every tile coarse: of all heads, or of (batch entry, head)."""
    q, k = case.q.clone(), case.k.clone()
    q[heads] *= 5
    k[heads] *= 5
    return replace(case, q=q, k=k, layer=f"{case.layer}, {what}")


def measure(settings: Settings) -> Iterator[Row]:
    contenders = {TORCH: torch_default, OURS: ours(backend=settings.backend)}
    for plain in settings.cases(SHAPES):
        forward = partial(_with_slowdown, partial(compare, runs=_RUNS), contenders, plain)
        backward = partial(_with_slowdown, compare_backward, contenders, plain)
        yield forward(huge_key(plain))
        yield forward(large_norms(plain, "every tile coarse"))
        yield backward(large_norms(plain, "backward, one head in the fallback", (0, 0)))
        yield backward(large_norms(plain, "backward, all heads in the fallback"))


def _with_slowdown(
    comparison: Callable[..., Row], contenders: dict[str, Contender], plain: Capture, case: Capture
) -> Row:
    """Our call on the plain case is timed in the same rounds."""
    row = comparison(case, contenders, elsewhere={GAUSSIAN: (contenders[OURS], plain)})
    changed, gaussian = (row["results"][name].get("ms") for name in (OURS, GAUSSIAN))
    return row | {"slowdown": changed and gaussian and changed / gaussian}


def report(rows: list[Row]) -> str:
    def line(row: Row) -> list[str]:
        cells = (brief(row["results"][name], ratio=name != TORCH) for name in names)
        return [row["case"], *cells, number(row["slowdown"], ".2f", "x")]

    names = TORCH, OURS, GAUSSIAN
    table = render(["Shape", *names, "our time / Gaussian"], map(line, rows))
    return (
        f"{table}\n\nRatios are speed-ups over {TORCH}. Errors are against float64: in the backward"
        " pass, the largest of the first head's dQ, dK and dV."
    )
