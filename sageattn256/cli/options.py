"""Argument types that several commands share. Each refuses bad input before any long work."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

import torch


class CommandError(Exception):
    """Something the user can mend. It is printed as one message, without a traceback."""


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def output_file(text: str) -> Path:
    path = Path(text).expanduser()
    if path.exists() and not path.is_file():
        raise argparse.ArgumentTypeError(f"{text!r} exists and is not a regular file")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"the folder {str(path.parent)!r} does not exist")
    if not os.access(path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"the folder {str(path.parent)!r} is not writable")
    return path


def output_of_type(*suffixes: str) -> Callable[[str], Path]:
    def check(text: str) -> Path:
        if Path(text).suffix.lower() not in suffixes:
            raise argparse.ArgumentTypeError(f"{text!r} must end in {' or '.join(suffixes)}")
        return output_file(text)

    return check


picture_file = output_of_type(".png", ".svg", ".pdf")


def device(text: str) -> torch.device:
    kind, colon, index = text.partition(":")
    if text == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or (colon and not index.isdecimal()):
        raise argparse.ArgumentTypeError(f"expected cpu, cuda or cuda:N, got {text!r}")
    if int(index or 0) >= (count := torch.cuda.device_count()):
        raise argparse.ArgumentTypeError(f"no device {text!r}: torch sees {count} GPUs")
    return torch.device("cuda", int(index or 0))


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        type=device,
        default=default_device(),
        help="cpu, cuda or cuda:N (default: the first GPU, if there is one)",
    )


def add_jobs_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--jobs",
        type=positive,
        default=os.cpu_count() or 1,
        help="compilations at once (default: one a core)",
    )
