"""`bench`: runs suites, prints their tables, and writes JSON and a plot."""

import argparse
import importlib
import platform
import sys
import traceback
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch
from tqdm import tqdm

from .. import backends, capture
from ..bench import models
from ..bench.results import Results
from ..bench.settings import Settings
from ..bench.shapes import Shape
from ..bench.suites import EVERY_FLAG, SUITES
from ..bench.timing import error_text
from .options import (
    CommandError,
    add_device_argument,
    default_device,
    device,
    output_file,
    picture_file,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--suite",
        action="extend",
        nargs="+",
        choices=[name for name in SUITES if name != "split"],
        metavar="SUITE",
        help="any of %(choices)s (default: shapes)",
    )
    inputs = parser.add_mutually_exclusive_group()
    inputs.add_argument(
        "--shape",
        action="extend",
        nargs="+",
        type=_shape,
        help="BATCH,HEADS,TOKENS,HEAD_DIM[,KEYS][,causal], in place of the suites' own shapes",
    )
    inputs.add_argument(
        "--replay", type=Path, metavar="FILE", help="a capture from `tune`, in place of them"
    )
    inputs.add_argument(
        "--load", type=Path, metavar="JSON", help="print or plot saved results; measure nothing"
    )
    parser.add_argument(
        "--model",
        action="extend",
        nargs="+",
        type=_model,
        metavar="PATTERN",
        help="only these rows of the models suite, such as 'Flux*' or '*compiled'",
    )
    parser.add_argument("--backend", help="of sageattn (default: the best for the device)")
    add_device_argument(parser)
    parser.set_defaults(device=None)  # so that --load can refuse it
    parser.add_argument("--json", type=output_file, metavar="FILE", help="write every figure")
    parser.add_argument(
        "--plot", type=picture_file, metavar="FILE", help="draw the results as PNG, SVG or PDF"
    )


def run(args: argparse.Namespace) -> int:
    files = [path.resolve() for path in (args.replay, args.load, args.json, args.plot) if path]
    if len(set(files)) < len(files):
        raise CommandError(
            f"{max(files, key=files.count)} is given twice, and would be overwritten"
        )
    # Imported now, so that a missing matplotlib is found before the measuring and not after it.
    plot = importlib.import_module("..bench.plot", __package__) if args.plot else None
    try:
        results = _show_saved(args) if args.load else _measure(args)
        if plot:
            plot.draw(results, args.plot)
    except ValueError as error:
        raise CommandError(error) from error
    failed = results.failed_cells()
    for cell in failed:
        print(f"error: {cell}", file=sys.stderr)
    return 1 if results.failures or failed else 0


def _shape(text: str) -> Shape:
    try:
        return Shape.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def _model(pattern: str) -> str:
    try:
        models.matching([pattern])
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None
    return pattern


def _show_saved(args: argparse.Namespace) -> Results:
    for flag in ("backend", "device", "json", "model"):
        if getattr(args, flag):
            raise CommandError(f"--load measures nothing, so it takes no --{flag}")
    results = Results.load(args.load)
    if missing := [name for name in args.suite or [] if name not in results.suites]:
        raise CommandError(f"{args.load} has no suite {missing[0]}: {', '.join(results.suites)}")
    names = _in_order(args.suite) if args.suite else list(results.suites)
    results.suites = {name: rows for name, rows in results.suites.items() if name in names}
    results.failures = {name: why for name, why in results.failures.items() if name in names}
    print(results.heading(), *map(results.report, results.suites), sep="\n\n")
    return results


def _measure(args: argparse.Namespace) -> Results:
    args.device = args.device or device(default_device())
    names = _chosen_suites(args)
    backend, precision = backends.select(args.device, args.backend)
    replay = None
    if args.replay:
        replay = capture.load(args.replay)
        replay = replace(
            replay, layer=f"{replay.layer or args.replay.name} {tuple(replay.q.shape)}"
        )
    settings = Settings(args.device, args.shape or (), replay, args.backend, args.model or ())
    on_gpu = args.device.type == "cuda"
    machine = torch.cuda.get_device_name(args.device) if on_gpu else f"{platform.machine()} CPU"
    results = Results(
        {"device": machine, "torch": torch.__version__, "backend": f"{backend} {precision}"}
    )
    print(results.heading(), flush=True)
    with torch.cuda.device(args.device) if on_gpu else nullcontext(), torch.no_grad():
        for name in names:
            _run_suite(name, settings, results, args.json)
            print(f"\n{results.report(name)}", flush=True)
    return results


def _in_order(names: list[str]) -> list[str]:
    """The chosen suites in running order. `shapes` brings `split`, which profiles its calls."""
    return [name for name in SUITES if ("shapes" if name == "split" else name) in names]


def _chosen_suites(args: argparse.Namespace) -> list[str]:
    names = _in_order(args.suite or ["shapes"])
    on_cpu = args.device.type == "cpu"
    for name in names:
        for flag in EVERY_FLAG:
            if getattr(args, flag) and flag not in SUITES[name].flags:
                raise CommandError(f"the {name} suite takes no --{flag}: run it on its own")
        if on_cpu and "shape" not in SUITES[name].flags:
            raise CommandError(f"the {name} suite needs a GPU")
        if on_cpu and not (args.shape or args.replay):
            raise CommandError(
                f"the {name} suite's shapes are too large for a CPU."
                " Give a small one, such as --shape 1,2,512,256"
            )
    if args.plot and not any(SUITES[name].plotted for name in names):
        raise CommandError(f"there is nothing to plot in {', '.join(names)}")
    return [name for name in names if not (on_cpu and name == "split")]


def _run_suite(name: str, settings: Settings, results: Results, path: Path | None) -> None:
    """Run a suite, and save after every row: a peer's C++ can end the process without raising."""
    rows = results.suites[name] = []
    try:
        measured = SUITES[name].measure(settings)
        for row in tqdm(measured, desc=name, unit=" rows", leave=False, disable=None):
            rows.append(row)
            if path:
                results.save(path)
    except Exception as error:  # the remaining suites still run
        traceback.print_exc(file=sys.stderr)
        results.failures[name] = error_text(error)
    if path:
        results.save(path)
