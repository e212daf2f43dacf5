"""Picks the command, and turns what a user can mend into a message."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from .. import __version__
from ..errors import KernelError, SelfCheckError, SetupError
from ..utils import hints
from .options import CommandError

COMMANDS = {
    "run": "Run a Python program, unedited, with its attention quantized where that is faster.",
    "demo": "Sample from a diffusion model with exact and with quantized attention.",
    "bench": "Measure speed and error beside torch and the peers that are installed.",
    "compile": "Build the CUDA kernels into the cache. Needs no GPU.",
    "calibrate": "Time the kernel configurations that fit this GPU, and keep the fastest.",
    "doctor": "Check the installation, and test every backend on this machine.",
    "tune": "Find the fastest precision that is accurate enough for each layer of a model.",
}
PACKAGES_OF_MODULE = {
    "diffusers": ("diffusers", "accelerate", "transformers"),
    "PIL": ("pillow",),
    "matplotlib": ("matplotlib",),
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if "run" in argv[:1]:  # the program's errors and its Ctrl-C stay its own
        args = _parser(argv).parse_args(argv)
        return args.run(args)
    try:
        args = _parser(argv).parse_args(argv)
        return args.run(args)
    except (CommandError, KernelError, SelfCheckError, SetupError, OSError) as error:
        message = str(error)
    except ModuleNotFoundError as error:
        if not (packages := PACKAGES_OF_MODULE.get(error.name or "")):
            raise
        message = f"this needs {error.name}. Run: {hints.pip('install', *packages)}"
    except KeyboardInterrupt:
        return 130
    print(f"error: {message}", file=sys.stderr)
    return 1


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m sageattn256",
        description="Quantized attention for diffusion models, up to head_dim 256.",
    )
    parser.add_argument("--version", action="version", version=f"sageattn256 {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        # Only the chosen command is imported, so `doctor` runs without what the others need.
        if name in argv[:1]:
            module = importlib.import_module(f".{name}", __package__)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser
