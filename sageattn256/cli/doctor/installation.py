"""The doctor's look at the machine and the installed packages."""

import importlib
import importlib.metadata
import platform
import shutil
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from ... import __version__
from ...bench.timing import error_text
from ...core import architectures
from ...errors import SetupError
from ...runtime import cache, driver, nvrtc
from ...utils import hints


class Finding(NamedTuple):
    subject: str
    text: str
    hint: str = ""
    is_problem: bool = False


def findings(device: torch.device) -> Iterator[Finding]:
    on_gpu = device.type == "cuda"
    system = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    yield Finding("sageattn256", f"{__version__}, {system}")
    yield _torch()
    yield _gpu(device) if on_gpu else _no_gpu()
    if on_gpu:
        yield _cuda_version("driver", driver.version, needed=True)
    yield _cuda_version("NVRTC", nvrtc.version, needed=on_gpu)
    yield _triton()
    yield _cache()
    yield Finding("packages", ", ".join(map(_package, ("diffusers", "sageattention"))))


def _torch() -> Finding:
    build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
    return Finding("torch", f"{torch.__version__}, {build}")


def _gpu(device: torch.device) -> Finding:
    gpu = torch.cuda.get_device_properties(device)
    text = (
        f"{gpu.name}, compute capability {gpu.major}.{gpu.minor},"
        f" {gpu.multi_processor_count} multiprocessors, {gpu.total_memory / 2**30:.0f} GiB"
    )
    if torch.version.hip or (gpu.major, gpu.minor) < architectures.OLDEST:
        hint = (
            "The kernels need an NVIDIA GPU from Turing on. Here every routed call goes to torch."
        )
        return Finding("GPU", text, hint, True)
    return Finding("GPU", text)


def _no_gpu() -> Finding:
    if torch.cuda.is_available():
        return Finding("GPU", "not checked, as --device is cpu")
    if not shutil.which("nvidia-smi"):
        return Finding("GPU", "none. The reference backend has the kernels' error, not their speed")
    if torch.version.cuda:
        hint = (
            f"Run nvidia-smi: it must list a GPU, and a CUDA version of {torch.version.cuda} or"
            " later. If not, update the driver. Also check CUDA_VISIBLE_DEVICES."
        )
    else:
        hint = f"To mend it, {hints.install_torch('a CUDA build of torch')}"
    return Finding("GPU", "an NVIDIA driver is installed, but torch sees no GPU", hint, True)


def _cuda_version(subject: str, version: Callable[[], tuple[int, int]], needed: bool) -> Finding:
    try:
        return Finding(subject, "CUDA {}.{}".format(*version()))
    except SetupError as error:
        text = "not usable" if needed else "not usable, but only a GPU or `compile` needs it"
        return Finding(subject, text, str(error), needed)


def _triton() -> Finding:
    try:
        return Finding("Triton", importlib.import_module("triton").__version__)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "triton":
            text = "not installed. Only the triton backend and decode_attention need it"
            return Finding("Triton", text, f"Run: {hints.install_triton()}")
        hint = f"Run: {hints.install_triton('--force-reinstall')}"
        return Finding("Triton", error_text(error), hint, True)


def _cache() -> Finding:
    if not cache.is_frozen() and (reason := cache.why_unwritable()):
        text = f"{reason}, so every process compiles again"
        return Finding("kernel cache", text, f"To mend it, {cache.hint()}.", True)
    folder = cache.directory()
    sizes = [path.stat().st_size for path in folder.glob("[!.]*")]  # drafts come and go
    text = f"{folder}, {len(sizes)} files, {sum(sizes) / 2**20:.1f} MiB"
    return Finding("kernel cache", text + f", frozen by {cache.FROZEN}=1" * cache.is_frozen())


def _package(name: str) -> str:
    try:
        return f"{name} {importlib.metadata.version(name)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {name}"
