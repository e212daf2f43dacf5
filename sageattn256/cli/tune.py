"""`tune`: measure a model's generation, and write its profile and a picture of its errors."""

import argparse
import importlib
import math
from pathlib import Path

from .. import backends
from ..integrations.diffusers import tune
from ..tuning import DEFAULT_MAX_ERROR
from .options import CommandError, output_file, picture_file
from .pipelines import add_model_arguments, generate, load_pipeline


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a diffusers pipeline: its Hugging Face name or its folder")
    parser.add_argument(
        "--max-error",
        type=_fraction,
        default=DEFAULT_MAX_ERROR,
        help="the budget for each layer, as 2%% or 0.02 (default: %(default)s)",
    )
    parser.add_argument(
        "--always",
        action="store_true",
        help="quantize within the budget even where exact attention is faster, as on a CPU",
    )
    parser.add_argument(
        "--sparse", action="store_true", help="also choose a density for each layer, as for video"
    )
    parser.add_argument("--backend", help="as in sageattn (default: the best for the device)")
    parser.add_argument(
        "--out",
        type=output_file,
        default="profile.json",
        help="the profile to write (default: %(default)s)",
    )
    parser.add_argument(
        "--picture", type=picture_file, help="PNG, SVG or PDF (default: the profile's, as .png)"
    )
    parser.add_argument(
        "--capture", type=output_file, help="also save the worst call's Q, K and V, as safetensors"
    )
    parser.add_argument("--force", action="store_true", help="replace files that exist")
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    picture = args.picture or args.out.with_suffix(".png")
    _check_outputs([path for path in (args.out, picture, args.capture) if path], args.force)
    importlib.import_module("matplotlib")  # if it is missing, say so before the long work
    try:
        backends.select(args.device, args.backend)
    except ValueError as error:
        raise CommandError(str(error)) from error

    pipe = load_pipeline(args.model, args)
    pipe.set_progress_bar_config(leave=False)
    try:
        profile = tune(
            pipe,
            lambda: generate(pipe, args),
            args.max_error,
            always=args.always,
            sparse=args.sparse,
            backend=args.backend,
            capture=args.capture is not None,
        )
    except ValueError as error:  # how a pipeline refuses a size or a prompt, too
        raise CommandError(f"cannot tune {args.model}: {error}") from error

    profile.save(args.out)
    print(f"{profile}\n\nProfile: {args.out}")
    profile.save_picture(picture)
    print(f"Picture: {picture}")
    if args.capture is not None:
        if profile.worst is None:
            raise CommandError("there is no call to capture: none of them can be quantized")
        profile.worst.save(args.capture)
        print(f"Capture: {args.capture} ({profile.worst.layer})")
    return 0


def _fraction(text: str) -> float:
    try:
        value = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < 1:
        raise argparse.ArgumentTypeError(f"expected something like 2% or 0.02, got {text!r}")
    return value


def _check_outputs(paths: list[Path], force: bool) -> None:
    if len({path.resolve() for path in paths}) < len(paths):
        raise CommandError(f"the outputs need different names, got {', '.join(map(str, paths))}")
    for path in paths:
        if path.is_dir():
            raise CommandError(f"{path} is a folder, not a file")
        if path.exists() and not force:  # a profile may hold edits
            raise CommandError(f"{path} exists: choose another name, or replace it with --force")
