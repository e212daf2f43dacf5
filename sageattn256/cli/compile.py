"""`compile`: builds kernel variants into the disk cache, on every core."""

import argparse
import multiprocessing
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple, Protocol

import torch
from tqdm import tqdm

from ..backends.cuda.backward_variants import backward_variants
from ..backends.cuda.selection_variants import selection_variants
from ..backends.cuda.variants import variants
from ..core.architectures import ARCHITECTURES, TARGETS
from ..runtime import cache, nvrtc
from .options import CommandError, add_jobs_argument

MOST_JOBS = 61  # the most workers that a process pool may have on Windows


class Buildable(Protocol):
    """A variant of any kernel. Its `str` is its name."""

    @property
    def default(self) -> bool: ...

    def build(self) -> nvrtc.Binary: ...


class BuildResult(NamedTuple):
    spilled_bytes: int = 0
    error: str | None = None
    too_new: str | None = None  # why this NVRTC cannot build it


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch",
        action="extend",
        nargs="+",
        choices=[*TARGETS, "all"],
        metavar="ARCH",
        help="any of %(choices)s (default: those of this machine's GPUs)",
    )
    part = parser.add_mutually_exclusive_group()
    part.add_argument(
        "--default-only",
        action="store_true",
        help="only the variants of the default precision, and the plain ones of the linear softmax",
    )
    part.add_argument("--skip-default", action="store_true", help="only the other variants")
    parser.add_argument(
        "--match", default="", metavar="TEXT", help="only the variants with this in their name"
    )
    parser.add_argument(
        "--fail-on-spills", action="store_true", help="if a default variant spills registers"
    )
    add_jobs_argument(parser)


def run(args: argparse.Namespace) -> int:
    # Several GPUs may share a target's variants.
    every = dict.fromkeys(
        variant for target in _targets(args.arch) for variant in of_target(target)
    )
    chosen = [
        variant
        for variant in every
        if args.match in str(variant)
        and not (args.skip_default if variant.default else args.default_only)
    ]
    if not chosen:
        raise CommandError(f"no variant has {args.match!r} in its name")
    print(f"{nvrtc.identity()}, cache {cache.directory()}", flush=True)

    start, failed, skipped = time.perf_counter(), [], []
    outcomes = tqdm(build_all(chosen, args.jobs), total=len(chosen), leave=False, disable=None)
    for variant, (spilled, error, too_new) in zip(chosen, outcomes, strict=True):
        spills = f": spills {spilled} bytes" if spilled else ""
        if too_new is not None:
            tqdm.write(f"skip {variant}")
            skipped.append(too_new)
        elif error is not None:
            tqdm.write(f"FAIL {variant}\n{error}")
            failed.append(f"{variant}: does not compile")
        elif spilled and variant.default and args.fail_on_spills:
            tqdm.write(f"FAIL {variant}{spills}")
            failed.append(f"{variant}{spills}")
        else:
            tqdm.write(f"ok   {variant}{spills}")
    seconds = time.perf_counter() - start
    if len(skipped) == len(chosen):
        raise CommandError(skipped[0])
    for reason, count in Counter(skipped).items():
        print(f"Skipped {count}: {reason}")
    counts = f"{len(chosen) - len(failed) - len(skipped)} built and {len(failed)} failed"
    # The failures are printed again, since the end of a long log is what gets read.
    print(f"Kernel variants: {counts} in {seconds:.0f} s", *failed, sep="\n  ")
    return 1 if failed else 0


def of_target(target: str) -> list[Buildable]:
    attention = variants(target)
    return [*attention, *selection_variants(attention), *backward_variants(target)]


def _targets(asked: list[str] | None) -> list[str]:
    if asked is None:
        capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
        asked = [ARCHITECTURES[found].target for found in capabilities if found in ARCHITECTURES]
    if not asked:
        raise CommandError(
            f"no GPU here has CUDA kernels of ours. Give --arch: {', '.join(TARGETS)} or all"
        )
    return [target for target in TARGETS if target in asked or "all" in asked]


def build_all(chosen: list[Buildable], jobs: int) -> Iterator[BuildResult]:
    jobs = min(jobs, len(chosen), MOST_JOBS)
    if jobs == 1:
        yield from map(_build, chosen)
        return
    # NVRTC serialises parts of its work among threads, and a forked process cannot use CUDA.
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(_build, chosen)


def _build(variant: Buildable) -> BuildResult:
    try:
        return BuildResult(variant.build().spilled_bytes)
    except nvrtc.OldCompilerError as error:
        return BuildResult(too_new=str(error))
    except nvrtc.CompileError as error:
        return BuildResult(error=str(error))
