"""Commands that messages suggest, written for the running Python and its system.

A bare `pip` often belongs to another Python: ComfyUI's portable one is not on the path.
"""

import re
import shlex
import sys
from pathlib import Path

import torch

# The Triton that each torch is built with. Another one can break torch.compile.
_TRITON_OF_TORCH = {
    "2.8": "3.4",
    "2.9": "3.5",
    "2.10": "3.6",
    "2.11": "3.6",
    "2.12": "3.7",
    "2.13": "3.7",
    "2.14": "3.8",
    "2.15": "3.9",
    "2.16": "3.9",
}


def python(*arguments: str) -> str:
    """A command line that runs this Python."""
    words = [sys.executable or "python", *arguments]
    if sys.platform != "win32":
        return shlex.join(words)
    # subprocess.list2cmdline would leave & and < bare, which the Command Prompt acts on.
    return " ".join(word if re.fullmatch(r"[\w.:\\/*=-]+", word) else f'"{word}"' for word in words)


def command(*arguments: str) -> str:
    """One of our commands. `-m` does not find a clone, such as one in ComfyUI's custom_nodes."""
    package = Path(__file__).absolute().parents[1]
    installed = (package / "csrc").is_dir()
    return python(*(["-m", package.name] if installed else [str(package.parent)]), *arguments)


def pip(*arguments: str) -> str:
    return python("-m", "pip", *arguments)


def install_triton(*flags: str) -> str:
    name = "triton-windows" if sys.platform == "win32" else "triton"
    release = _TRITON_OF_TORCH.get(".".join(torch.__version__.split(".")[:2]))
    return pip("install", *flags, f"{name}=={release}.*" if release else name)


def install_torch(build: str) -> str:
    """PyPI's torch for Windows has no CUDA, and unless forced pip keeps the installed build."""
    return (
        f"install {build}: take the arguments from https://pytorch.org/get-started/locally/ "
        f"and add them to: {pip('install', '--force-reinstall')}"
    )
