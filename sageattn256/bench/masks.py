"""What a mask costs: torch's masked call, ours, and ours without the mask."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ..capture import Capture
from ..utils.table import render
from .compare import compare
from .contenders import OURS, TORCH, ours, torch_default
from .reports import brief, number
from .settings import Row, Settings
from .shapes import Shape

IDEOGRAM = Shape(1, 18, 2048 + 16384, 256, name="Ideogram 4")
QWEN_IMAGE = Shape(1, 24, 512 + 4096, 128, name="Qwen-Image")
UNMASKED = f"{OURS} unmasked"


def two_segments(case: Capture) -> Capture:
    """Ideogram 4 pads its text on the left. Padding attends to padding, the rest to the rest."""

    def is_padding(tokens: int) -> torch.Tensor:
        return torch.arange(tokens, device=case.q.device) < tokens * 1900 // IDEOGRAM.tokens

    mask = is_padding(case.q.shape[2])[:, None] == is_padding(case.k.shape[2])
    return replace(case, attn_mask=mask[None, None], layer=f"{case.layer}, two segments")


def key_padding(case: Capture) -> Capture:
    """Qwen-Image pads its text on the right, which leaves a hole before the image's keys."""
    keys = case.k.shape[2]
    mask = torch.ones(1, 1, 1, keys, dtype=torch.bool, device=case.q.device)
    # The hole covers no whole tile of 128 keys, so skipping tiles does not flatter the result.
    mask[..., keys * 400 // QWEN_IMAGE.tokens : keys * 512 // QWEN_IMAGE.tokens] = False
    return replace(case, attn_mask=mask, layer=f"{case.layer}, key padding")


def measure(settings: Settings) -> Iterator[Row]:
    quantized = ours(backend=settings.backend)
    masked = {TORCH: torch_default, OURS: quantized}
    for shape, add_mask in ((IDEOGRAM, two_segments), (QWEN_IMAGE, key_padding)):
        for case in settings.cases([shape]):
            unmasked = {UNMASKED: (quantized, case), f"{TORCH} unmasked": (torch_default, case)}
            yield compare(add_mask(case), masked, elsewhere=unmasked)


def report(rows: list[Row]) -> str:
    def line(row: Row) -> list[str]:
        masked, unmasked = (row["results"][name].get("ms") for name in (OURS, UNMASKED))
        cost = number(masked and unmasked and masked / unmasked, ".2f", "x")
        return [row["case"], *map(brief, row["results"].values()), cost]

    return render(["Shape", *rows[0]["results"], "our masked / unmasked time"], map(line, rows))
