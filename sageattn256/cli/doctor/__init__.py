"""`doctor`: what is installed and in force, whether every backend is right, and how fast it is."""

import argparse
from collections.abc import Iterable

import torch

from ...runtime import cache
from ..options import add_device_argument
from . import in_force, installation, selftest
from .installation import Finding


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_argument(parser)
    parser.add_argument(
        "--all-precisions",
        action="store_true",
        help="test every precision, not only the default and the linear softmax; this compiles"
        " for some minutes",
    )


def run(args: argparse.Namespace) -> int:
    device: torch.device = args.device
    problems = _show("Installation", installation.findings(device))
    if not cache.is_frozen() or args.all_precisions:  # a frozen cache lacks the test's kernels
        title = "Self-test against float64 (on a GPU, a first run compiles for a minute or more)"
        problems += _show(title, selftest.findings(device, args.all_precisions))
    problems += _show("In force", in_force.findings(device))
    print(f"Problems found: {problems}" if problems else "No problems found.")
    return 1 if problems else 0


def _show(title: str, findings: Iterable[Finding]) -> int:
    """Print each finding as it comes, so that a crash leaves a useful report. Counts problems."""
    print(title, flush=True)
    problems = 0
    for subject, text, hint, is_problem in findings:
        problems += is_problem
        print(f"  {'FAIL' if is_problem else 'ok  '} {subject}: {text}", flush=True)
        if hint:
            print(f"       {hint}", flush=True)
    print()
    return problems
