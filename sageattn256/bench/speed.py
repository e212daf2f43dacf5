"""The suites that compare whole calls: with torch and the peers, and among our own variants."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from .. import backends
from ..recipe import Precision
from .compare import SHORT_RUNS, compare
from .contenders import OURS, TORCH, Contender, ours, peers, torch_default, torch_flash
from .settings import Row, Settings
from .shapes import AURAFLOW, WIDE, Shape

# Each format that a tensor core has, with the default accumulator, and one with a narrow one.
MAIN_PRECISIONS = [
    Precision("int8", "int8", "fp32"),
    Precision("int8", "fp8", "fp32"),
    Precision("int8", "fp8", "fp16"),  # Triton's fastest
    Precision("fp8", "fp8", "fp32"),
    Precision("int8", "fp16", "fp32"),
]


def against_peers(
    shapes: Iterable[Shape], settings: Settings, runs: tuple[int, float] = SHORT_RUNS
) -> Iterator[Row]:
    contenders = {TORCH: torch_default, OURS: ours(backend=settings.backend), **peers()}
    for case in settings.cases(shapes):
        yield compare(case, contenders, ceiling=settings.ceiling, runs=runs)


def each_backend(settings: Settings) -> Iterator[Row]:
    names = backends.available(settings.device)
    # The reference backend is not built for speed, so it runs only where it is the only one.
    names = [name for name in names if name != "reference"] or names
    contenders: dict[str, Contender] = {"torch FlashAttention-2": torch_flash, TORCH: torch_default}
    for name in [settings.backend] if settings.backend else names:
        for precision in MAIN_PRECISIONS:
            if precision in backends.precisions(name, settings.device):
                contenders[f"{name} {precision}"] = ours(backend=name, **precision.options())
    for case in settings.cases([WIDE]):
        yield compare(case, contenders, ceiling=settings.ceiling)


def each_precision(settings: Settings) -> Iterator[Row]:
    name, _ = backends.select(settings.device, settings.backend)
    contenders: dict[str, Contender] = {TORCH: torch_default}
    for precision in backends.precisions(name, settings.device):
        contenders[f"{name} {precision}"] = ours(backend=name, **precision.options())
    for case in settings.cases([AURAFLOW]):
        yield compare(case, contenders, ceiling=settings.ceiling)
        if settings.replay is None:  # an accumulator's drift hides in zero-mean data
            biased = replace(case, v=case.v + 3, layer=f"{case.layer}, V + 3")
            yield compare(biased, contenders, ceiling=settings.ceiling)
