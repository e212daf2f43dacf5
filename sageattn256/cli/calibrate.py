"""`calibrate`: times the mma.sync configurations that fit this GPU, and keeps the fastest."""

import argparse
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch
from tqdm import tqdm

from .. import __version__, backends
from ..backends import cuda, selfcheck
from ..backends.cuda import calibration
from ..backends.cuda.configuration import Configuration, candidates
from ..backends.cuda.variants import Variant, variant_for
from ..backends.features import features_of
from ..bench.compare import SHORT_RUNS, sampled_error
from ..bench.contenders import TORCH, torch_default
from ..bench.reports import number
from ..bench.shapes import AURAFLOW, Shape
from ..bench.timing import surviving
from ..capture import Capture
from ..core import recipe
from ..core.architectures import ARCHITECTURES
from ..core.problem import Problem, Tensors
from ..core.recipe import Precision
from ..errors import KernelError, SelfCheckError, UnsupportedError
from ..ops import checks
from ..ops.arguments import Arguments
from ..runtime import cache, fingerprint, nvrtc
from ..utils.table import render
from ..utils.timing import Timeable
from .compile import build_all
from .options import CommandError, add_device_argument, add_jobs_argument

SHAPES = {
    64: Shape(2, 24, 4429, 64, name="SD 3"),
    128: Shape(1, 24, 4608, 128, name="Flux"),
    256: AURAFLOW,
}
MARGIN = 1.02  # a smaller gain may be noise, and is not worth a change of results
_STATIC_SHARED_BYTES = 256  # a bound on a kernel's static shared memory


@dataclass
class Trial:
    config: Configuration
    spilled_bytes: int = 0
    error: float | None = None
    ms: float | None = None
    failure: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_argument(parser)
    parser.add_argument(
        "--head-dim",
        action="extend",
        nargs="+",
        type=int,
        choices=recipe.HEAD_DIMS,
        help="only these widths; a model's is padded to the next (default: all)",
    )
    parser.add_argument(
        "--softmax", choices=recipe.SOFTMAXES, help="only this softmax's kernels (default: both)"
    )
    parser.add_argument(
        "--reset", action="store_true", help="go back to the built-in configurations"
    )
    add_jobs_argument(parser)


def run(args: argparse.Namespace) -> int:
    device: torch.device = args.device
    widths = sorted(set(args.head_dim or recipe.HEAD_DIMS))
    kernels = list(product(widths, [args.softmax] if args.softmax else recipe.SOFTMAXES))
    try:
        backends.select(device, "mma")
    except UnsupportedError as error:
        raise CommandError(f"there is nothing to calibrate: {error}") from None
    if args.reset:
        for kernel in kernels:
            _keep(device, kernel, None)
        print(f"Built-in configurations are in force at {calibration.spell(kernels)}.")
        return 0

    if reason := cache.why_unwritable():
        raise CommandError(f"nothing could be kept, since {reason}; {cache.hint()}")
    versions = f"sageattn256 {__version__}, torch {torch.__version__}, {nvrtc.identity()}"
    print(f"{fingerprint.gpu(device)}, {versions}", flush=True)
    failed = False
    for width, softmax in kernels:
        case = SHAPES[width].inputs(device)
        try:
            trials, torch_ms = _try_all(case, softmax, args.jobs)
        except torch.OutOfMemoryError:
            raise CommandError("the GPU ran out of memory; close what else is using it") from None
        best = fastest(trials)
        _keep(device, (width, softmax), None if best is None else best.config)
        title = f"{case.layer}, {softmax} softmax"
        print(f"\n{report(title, trials, torch_ms, best)}", flush=True)
        failed |= any(trial.failure for trial in trials)

    print("\nPrograms started from now on use what was kept, in calls without a mask.")
    if not features_of(default := backends.select(device)[0]).calibrated:
        print(f"On this GPU that takes backend='mma', since the default is {default!r}.")
    if failed:
        print("A configuration failed. That is a bug: please report it with this output.")
    return int(failed)


def fastest(trials: list[Trial]) -> Trial | None:
    """The fastest trial that passed. The first is the built-in one, and wins a near tie."""

    def cost(trial: Trial) -> float:
        return (trial.ms or 0) * (1 if trial is trials[0] else MARGIN)

    return min((trial for trial in trials if trial.failure is None), key=cost, default=None)


def report(title: str, trials: list[Trial], torch_ms: float | None, best: Trial | None) -> str:
    def line(trial: Trial) -> list[object]:
        notes = {"built-in": trial is trials[0], "kept": trial is best}
        speed = (number(ms and trial.ms and ms / trial.ms, ".2f", "x") for ms in baselines)
        measures = [number(trial.ms, ".3f"), *speed, number(trial.error, ".2%")]
        note = ", ".join(filter(notes.get, notes))
        return [trial.config, *measures, trial.spilled_bytes, f"{note} {trial.failure or ''}"]

    baselines = trials[0].ms, torch_ms
    headers = [title, "ms", "over built-in", "over torch", "error", "spilled bytes", "note"]
    return render(headers, map(line, trials))


def _keep(device: torch.device, kernel: calibration.Kernel, config: Configuration | None) -> None:
    others = {key: kept for key, kept in calibration.stored(device).items() if key != kernel}
    calibration.store(device, others if config is None else others | {kernel: config})


def _try_all(case: Capture, softmax: str, jobs: int) -> tuple[list[Trial], float | None]:
    """A trial of each configuration that fits, and torch's time."""
    problem = checks.problem_of(Arguments(case.q, case.k, case.v))
    assert problem is not None
    variants = _that_fit(problem, softmax)
    out = torch.empty_like(case.q)
    trials: list[Trial] = []
    calls: dict[str, Timeable] = {TORCH: torch_default(case)}
    built = zip(variants, build_all([*variants], jobs), strict=True)
    title = f"Compiling and checking head_dim {problem.head_dim}, {softmax} softmax"
    for variant, outcome in tqdm(built, title, len(variants), leave=False):
        trial = Trial(variant.config, outcome.spilled_bytes)
        trials.append(trial)
        if outcome.too_new is not None:
            raise CommandError(outcome.too_new)
        if outcome.error is not None:
            trial.failure = f"FAILED: does not compile: {outcome.error[-200:]}"
        elif call := _checked(trial, variant, problem, case, out):
            calls[str(trial.config)] = call

    times, failures = surviving(calls, problem.device, *SHORT_RUNS)
    for trial in trials:
        trial.ms = times.get(str(trial.config))
        if failure := failures.get(str(trial.config)):
            trial.failure = f"FAILED: {failure}"
    return trials, times.get(TORCH)


def _that_fit(problem: Problem, softmax: str) -> list[Variant]:
    gpu = ARCHITECTURES[torch.cuda.get_device_capability(problem.device)]
    own = variant_for(problem, "mma", Precision(softmax=softmax), gpu)
    every = (replace(own, config=config) for config in candidates(gpu, own.head_dim, softmax))
    return [v for v in every if v.shared_bytes + _STATIC_SHARED_BYTES <= gpu.shared_memory]


def _checked(
    trial: Trial, variant: Variant, problem: Problem, case: Capture, out: torch.Tensor
) -> Timeable | None:
    """The call to time, if it passes the self-check and is right at this size too."""
    try:
        call = partial(cuda.checked_plan(problem, variant), Tensors(case.q, case.k, case.v, out))
    except (SelfCheckError, KernelError) as error:
        trial.failure = f"FAILED: {error}"
        return None
    out.fill_(torch.nan)
    call()
    trial.error = sampled_error(out, case)
    if trial.error is None or trial.error > selfcheck.expected_error(variant.precision):
        trial.failure = "FAILED: wrong result"
        return None
    return call
