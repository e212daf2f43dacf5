"""The suites that compare whole calls: with torch and the peers, and among our own variants."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from .. import backends
from ..backends.features import features_of
from ..core.architectures import ARCHITECTURES
from ..core.recipe import HEAD_DIMS, LINEAR, Precision
from .compare import SHORT_RUNS, compare
from .contenders import (
    OURS,
    OURS_IN_PLACE,
    OURS_LINEAR,
    TORCH,
    Contender,
    ours,
    ours_in_place,
    peers,
    torch_default,
    torch_flash,
)
from .settings import Row, Settings
from .shapes import AURAFLOW, WIDE, Shape

FLASH = f"{TORCH} FlashAttention-2"
# One card for each set of mma.sync kernels. RTX 30 has those of RTX 40, but for FP8.
CARDS = ((7, 5), (8, 0), (8, 9), (12, 0))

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
    backend = settings.backend
    contenders = {TORCH: torch_default, OURS: ours(backend=backend)}
    features = features_of(backends.select(settings.device, backend)[0])
    if features.linear_softmax and features.built_for_speed:
        contenders[OURS_LINEAR] = ours(backend=backend, **LINEAR.options())
    contenders |= {OURS_IN_PLACE: ours_in_place(backend=backend), **peers()}
    for case in settings.cases(shapes):
        yield compare(case, contenders, ceiling=settings.ceiling, runs=runs)


def each_backend(settings: Settings) -> Iterator[Row]:
    yield from each_card(settings)
    names = backends.available(settings.device)
    # The reference backend is not built for speed, so it runs only where it is the only one.
    names = [name for name in names if features_of(name).built_for_speed] or names
    contenders: dict[str, Contender] = {FLASH: torch_flash, TORCH: torch_default}
    for name in [settings.backend] if settings.backend else names:
        for precision in MAIN_PRECISIONS:
            if precision in backends.precisions(name, settings.device):
                contenders[f"{name} {precision}"] = ours(backend=name, **precision.options())
    for case in settings.cases([WIDE]):
        yield compare(case, contenders, ceiling=settings.ceiling)


def each_card(settings: Settings) -> Iterator[Row]:
    """The mma.sync kernel as other cards compile it, for those whose kernels run on this GPU."""
    if "mma" not in backends.available(settings.device):
        return
    own = torch.cuda.get_device_capability(settings.device)
    cards = [ARCHITECTURES[card] for card in CARDS]
    names = [f"mma:{card.target}" for card in cards if own >= (8, 0)]
    contenders = {
        name: ours(backend=name) for name in names if settings.backend in (None, "mma", name)
    }
    if contenders:
        for case in settings.cases(replace(WIDE, head_dim=width) for width in HEAD_DIMS[::-1]):
            yield compare(case, {FLASH: torch_flash, **contenders}, ceiling=settings.ceiling)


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
