"""The doctor's look at what this machine has chosen, measured and checked."""

from collections.abc import Iterator

import torch

from ... import backends, router
from ...backends import cuda, selfcheck
from ...backends.cuda import calibration
from ...backends.features import features_of
from ...core import recipe
from ...errors import SetupError, UnsupportedError
from ...ops import checks
from ...ops.arguments import Arguments
from ...runtime import cache
from ...utils import hints
from .installation import Finding


def findings(device: torch.device) -> Iterator[Finding]:
    try:
        backend, precision = backends.select(device)
    except (SetupError, UnsupportedError):  # the other sections say why
        yield Finding("backend", "none, so every routed call goes to torch")
        return
    yield Finding("backend", f"{backend} {precision}")
    if not features_of(backend).built_for_speed:
        return
    if features_of(backend).uses_nvrtc:
        yield Finding("configurations", _configurations(backend, precision, device))
        yield Finding("linear softmax", _configurations(backend, recipe.LINEAR, device))
        yield _calibration(backend, device)
    try:
        yield Finding("routing", router.status())
        yield from _self_checks(device)
    except ValueError as error:
        yield Finding("environment", str(error), is_problem=True)


def _configurations(backend: str, precision: recipe.Precision, device: torch.device) -> str:
    def at(width: int) -> str:
        x = torch.empty((1, 1, 1, width), dtype=torch.float16, device=device)
        problem = checks.problem_of(Arguments(x, x, x))
        assert problem is not None
        return f"{cuda.variant_in_force(backend, problem, precision).config} at head_dim {width}"

    return ", ".join(map(at, recipe.HEAD_DIMS))


def _calibration(backend: str, device: torch.device) -> Finding:
    if stored := calibration.stored(device):
        return Finding("calibration", f"stored for the mma backend at {calibration.spell(stored)}")
    hint = f"To look for faster ones, run: {hints.command('calibrate')}"
    text = "none, so the configurations are the built-in ones"
    return Finding("calibration", text, hint if features_of(backend).calibrated else "")


def _self_checks(device: torch.device) -> Iterator[Finding]:
    if not selfcheck.enabled():
        yield Finding("self-checks", f"off, by {selfcheck.SWITCH}=0")
        return
    verdicts = selfcheck.stored(device)
    passed = sum(verdict.fault is None for verdict in verdicts)
    if cache.is_frozen() and not passed:
        hint = f"Fill it on this model of GPU, with this installation and without {cache.FROZEN}."
        yield Finding("self-checks", "none in the frozen cache, so no kernel can run", hint, True)
    else:
        yield Finding("self-checks", f"{passed} passed")
    for kernel, fault, *_ in verdicts:
        if fault is not None:
            yield Finding(kernel, fault, "This is a bug: please report it with this output.", True)
