"""Compares a compiled kernel with float64 before it first serves a call on a machine."""

import json
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from ...core.problem import Problem
from ...core.recipe import Precision
from ...errors import KernelError, SelfCheckError, SetupError
from ...runtime import cache as disk
from ...runtime import driver, fingerprint
from ...utils import environment, hints
from .gradient_samples import GradientSample
from .samples import Kind

SWITCH = "SAGEATTN256_SELF_CHECK"
# The error that rounding to each format explains on Gaussian data, with a margin.
_QK_ERROR = {"int8": 0.015, "fp8": 0.05}
_PV_ERROR = {"int8": 0.015, "fp8": 0.045, "fp16": 0.01}
_SOFTMAX_ERROR = {"exact": 0.0, "linear": 0.018}
# Factors on that error, for a whole output and for one row. They are generous: a false alarm would
# take the kernels from a user, and a broken kernel is far beyond both.
_SLACK, _ROW_SLACK = 1.5, 5
_CRASHED = "That crashed the GPU's context, so later processes do without it until you delete"


class Subject(NamedTuple):
    """A kernel to check. With our sources, its name and compiler determine the machine code."""

    name: str
    compiler: str
    precision: Precision
    prepare: Callable[..., Callable[..., None]]  # a launch, for any problem of the same `Kind`
    backward: bool = False  # `prepare` then takes the gradients' problem too


class Verdict(NamedTuple):
    kernel: str
    fault: str | None  # None for a pass
    ran: bool = True  # False if it could not be compiled, loaded or launched
    crashed: bool = False  # it left the GPU unusable for the rest of the process


_verdicts: dict[tuple[str, Kind, torch.device], Verdict] = {}


def enabled() -> bool:
    return environment.is_on(SWITCH)


def expected_error(precision: Precision) -> float:
    """The relative error that a precision explains. Its parts' errors add in squares."""
    return math.hypot(
        _QK_ERROR[precision.qk], _PV_ERROR[precision.pv], _SOFTMAX_ERROR[precision.softmax]
    )


def require(subject: Subject, problem: Problem) -> None:
    """Raise KernelError or SelfCheckError unless the kernel is right on calls of this kind.

    A pass and a crash hold for good. Other failures hold for this process, as causes may go away.
    """
    if not (_is_compiled(problem.device) and enabled()):
        return
    kind, device = Kind.of(problem), problem.device
    verdict = _verdicts.get((subject.name, kind, device))
    if verdict is None:
        verdict = _verdicts[subject.name, kind, device] = _verdict(subject, kind, device)
    if not verdict.ran:
        raise KernelError(f"the kernel '{verdict.kernel}' cannot be used: {verdict.fault}")
    if verdict.fault is not None:
        raise SelfCheckError(
            f"the kernel '{verdict.kernel}' failed its self-check against float64: {verdict.fault}."
            f" This is on {_machine(device)}, {subject.compiler} and torch {torch.__version__}."
            " Please report it, with this message and the output of:"
            f" {hints.command('doctor')}"
        )


def stored(device: torch.device) -> list[Verdict]:
    """The latest verdicts on this machine's kernels."""
    return _stored(f"{_prefix(device)}*")


def find_fault(subject: Subject, kind: Kind, device: torch.device) -> str | None:
    """Run the check itself, and say what is wrong."""
    for sample in [GradientSample(kind)] if subject.backward else kind.samples():
        explained = sample.tolerance * expected_error(subject.precision)
        limit, row_limit = _SLACK * explained, _ROW_SLACK * explained
        tensors = sample.on(device)
        try:
            errors = sample.row_errors(subject.prepare(*sample.problems(device)), *tensors)
        except RuntimeError as error:
            if "out of memory" in _words(error):  # CUDA's own error for it has another type
                raise torch.OutOfMemoryError(str(error)) from None
            if isinstance(error, SetupError | KernelError):
                raise
            return f"it did not run on {sample} ({error})"
        if broken := int((~errors.isfinite()).sum()):
            return f"{broken} of {errors.numel()} rows are not finite on {sample}"
        whole, worst = float(errors.square().mean().sqrt()), float(errors.max())
        if whole > limit or worst > row_limit:
            return (
                f"its error is {whole:.1%} (limit {limit:.1%}), and {worst:.1%} in the worst row"
                f" (limit {row_limit:.1%}), on {sample}"
            )
    return None


def _words(error: Exception) -> str:
    return str(error).lower().replace("_", " ")


def _is_compiled(device: torch.device) -> bool:
    return device.type == "cuda"


def _machine(device: torch.device) -> str:
    return f"{fingerprint.gpu(device)} with a driver for CUDA {_driver()}"


def _driver() -> str:
    return "{}.{}".format(*driver.version())


def _prefix(device: torch.device) -> str:
    code = fingerprint.sources(), fingerprint.code("backends/selfcheck")
    return f"check-{fingerprint.digest(fingerprint.gpu(device), *code)}-"


def _stored(pattern: str) -> list[Verdict]:
    """The verdicts under this driver. In a frozen cache those under any count, so that the same
    kernels run on every machine with this GPU."""
    paths = disk.directory().glob(f"{pattern}-{'*' if disk.is_frozen() else _driver()}")
    return sorted(filter(None, (_read(path.name) for path in paths)), key=str)


def _read(key: str) -> Verdict | None:
    content = disk.read(key)
    return None if content is None else Verdict(*json.loads(content))


def _verdict(subject: Subject, kind: Kind, device: torch.device) -> Verdict:
    name = subject.name + " causal" * kind.causal + " packed" * kind.packed
    stem = _prefix(device) + fingerprint.digest(subject.name, subject.compiler, kind)
    if verdicts := _stored(stem):
        worst = max(verdicts, key=lambda verdict: verdict.fault is not None)
        if worst.fault is None or worst.crashed or disk.is_frozen():
            return worst
    disk.refuse_if_frozen(f"self-check of the kernel '{name}'")
    key = f"{stem}-{_driver()}"
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def check() -> Verdict:
        if stream is not None:
            _work_beside_captures(stream)
        try:
            verdict = Verdict(name, find_fault(subject, kind, device))
        except KernelError as error:
            verdict = Verdict(name, str(error), ran=False)
        if verdict.fault is None or _still_works(device):
            return verdict
        return Verdict(name, f"{verdict.fault}. {_CRASHED} {disk.directory() / key}", crashed=True)

    # A new thread has none of the caller's autocast, default device, modes or graph memory pool.
    with ThreadPoolExecutor(1) as thread:
        verdict = thread.submit(check).result()
    disk.write(key, json.dumps(verdict).encode())
    return verdict


def _still_works(device: torch.device) -> bool:
    """After an illegal address or instruction, all further CUDA work in the process fails."""
    try:
        torch.zeros(1, device=device).item()
    except RuntimeError as error:
        return "out of memory" in _words(error)
    return True


def _work_beside_captures(stream: torch.cuda.Stream) -> None:
    """Take the caller's stream, whose cached memory then serves, unless it is being captured."""
    driver.ignore_graph_captures()
    torch.cuda.set_stream(stream)
    while torch.cuda.is_current_stream_capturing():  # torch's streams come from a small pool
        torch.cuda.set_stream(torch.cuda.Stream(stream.device))
