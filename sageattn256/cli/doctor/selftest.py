"""The doctor's test of each backend: error against float64, and speed against torch."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ... import backends
from ...backends.features import features_of
from ...backends.selfcheck import expected_error
from ...bench.contenders import ours, torch_default
from ...bench.masks import key_padding, two_segments
from ...bench.shapes import Shape
from ...bench.timing import error_text, interleaved
from ...capture import Capture
from ...core.accuracy import exact_attention, relative_error
from ...core.recipe import BACKENDS, LINEAR, Precision
from ...errors import SetupError, UnsupportedError
from .installation import Finding

LARGE = Shape(1, 16, 4096, 256)
SMALL = Shape(1, 2, 512, 256)


def findings(device: torch.device, all_precisions: bool) -> Iterator[Finding]:
    for backend in BACKENDS:
        try:
            _, default = backends.select(device, backend)
        except UnsupportedError:
            yield Finding(backend, "not for this device")
            continue
        except SetupError as error:
            yield Finding(backend, "not usable", str(error), not features_of(backend).optional)
            continue
        for precision in backends.precisions(backend, device):
            if all_precisions or precision in (default, LINEAR):
                yield _test(backend, precision, device)


def _cases(device: torch.device) -> Iterator[Capture]:
    """Every head_dim and kind of mask, at lengths that end inside a tile."""
    yield Shape(2, 2, 333, 256, keys=777).inputs(device)
    yield Shape(1, 2, 700, 128, causal=True).inputs(device)
    yield key_padding(Shape(1, 2, 300, 64, keys=1001).inputs(device))
    yield two_segments(Shape(1, 2, 601, 256).inputs(device))
    case = Shape(1, 4, 100, 256, keys=5000, name="grouped heads, K + 8, V + 3").inputs(device)
    yield replace(case, k=case.k[:, :2] + 8, v=case.v[:, :2] + 3)


def _test(backend: str, precision: Precision, device: torch.device) -> Finding:
    subject = f"{backend} {precision}"
    hint = "This is a bug: please report it with this output. Until then, pass another backend=."
    limit = expected_error(precision)
    contender = ours(backend=backend, **precision.options())
    try:
        errors = {case.layer: _error(contender(case)(), case) for case in _cases(device)}
        wrong = [f"{error:.2%} at {name}" for name, error in errors.items() if not error <= limit]
        if wrong:
            return Finding(subject, f"error over {limit:.1%}: {'; '.join(wrong)}", hint, True)
        fast = device.type == "cuda" and features_of(backend).built_for_speed
        case = (LARGE if fast else SMALL).inputs(device)
        ms = interleaved({"torch": torch_default(case), "ours": contender(case)}, device, rounds=3)
    except Exception as error:  # the other backends are still tested
        mendable = isinstance(error, SetupError | torch.OutOfMemoryError)
        return Finding(subject, error_text(error), "" if mendable else hint, True)
    return Finding(
        subject,
        f"worst error {max(errors.values()):.2%} (limit {limit:.1%}),"
        f" {ms['torch'] / ms['ours']:.2f}x torch's speed at {case.layer}",
    )


def _error(out: torch.Tensor, case: Capture) -> float:
    expected = exact_attention(
        case.q, case.k, case.v, is_causal=case.is_causal, attn_mask=case.attn_mask
    )
    return relative_error(out, expected)
