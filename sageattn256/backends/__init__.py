"""Which backend and precision a device gets. Backends are imported on first use."""

import copy
import importlib
import importlib.util
import logging
from functools import cache, partial

import torch

from ..core import architectures, recipe
from ..core.problem import BackwardLaunch, Launch, Problem
from ..core.recipe import Precision
from ..errors import SetupError, UnsupportedError
from ..utils import hints
from . import selfcheck


def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _triton_interprets() -> bool:
    return _has_triton() and importlib.import_module("triton").knobs.runtime.interpret


def _capability(device: torch.device) -> architectures.Capability | None:
    if device.type != "cuda" or torch.version.hip:
        return None
    return torch.cuda.get_device_capability(device)


@cache
def _obstacle(name: str, device: torch.device) -> Exception | None:
    """The error that asking for this backend on this device raises, if any.

    Only copies are raised: a raised error holds its stack's frames, and they hold a model.
    """
    if name == "reference":
        return None
    if name == "triton" and device.type == "cpu" and _triton_interprets():
        return None
    capability = _capability(device)
    oldest = architectures.OLDEST_FOR_TRITON if name == "triton" else architectures.OLDEST
    if capability is None or capability < oldest:
        family = "Ampere" if name == "triton" else "Turing"
        found = f"{device}" if capability is None else f"compute capability {capability}"
        message = f"backend {name!r} needs an NVIDIA GPU from {family} on, got {found}"
        return UnsupportedError(message, "unsupported device")
    if name == "triton":
        return (
            None
            if _has_triton()
            else SetupError(f"backend 'triton' needs Triton. Run: {hints.install_triton()}")
        )
    architecture = architectures.ARCHITECTURES.get(capability)
    if architecture is None or name not in architecture.backends:
        message = f"backend {name!r} has no kernel for compute capability {capability}"
        return UnsupportedError(message, "unsupported device")
    from ..runtime import driver

    try:
        driver.check_setup()
    except SetupError as problem:
        return copy.copy(problem)
    return None


def available(device: torch.device) -> list[str]:
    """The backends that run on a device, best first."""
    return [name for name in recipe.BACKENDS if _obstacle(name, device) is None]


def precisions(name: str, device: torch.device) -> list[Precision]:
    """The precisions that a backend has on a device, and that the compiler here can build."""
    offered = _precisions_of_hardware(name, device)
    if not name.startswith("mma") or _capability(device) is None:
        return offered
    from ..runtime import nvrtc
    from .cuda.variants import oldest_nvrtc

    return [p for p in offered if oldest_nvrtc("mma", p) <= nvrtc.version()]


def _precisions_of_hardware(name: str, device: torch.device) -> list[Precision]:
    capability = _capability(device)
    if name == "reference" or capability is None:
        return list(recipe.PRECISIONS)
    for theirs, card in architectures.ARCHITECTURES.items():
        if name == f"mma:{card.target}":
            capability = min(capability, theirs)
    return architectures.precisions(capability)


def _default(device: torch.device) -> str:
    """The best backend that runs. If none does, the one whose error helps most."""
    if device.type != "cuda":
        return "reference"
    # The reference would be far slower than torch's attention, so a GPU never gets it unasked.
    obstacles = {name: _obstacle(name, device) for name in recipe.BACKENDS if name != "reference"}
    usable = [name for name, problem in obstacles.items() if problem is None]
    mendable = [name for name, problem in obstacles.items() if isinstance(problem, SetupError)]
    if usable == ["triton"] and mendable:
        _warn_of_triton(str(obstacles[mendable[0]]))
    return [*usable, *mendable, "mma"][0]


@cache
def _warn_of_triton(cause: str) -> None:
    logging.getLogger("sageattn256").warning("using Triton in place of the CUDA kernels: %s", cause)


@cache
def select(
    device: torch.device,
    backend: str | None = None,
    qk_dtype: str | None = None,
    pv_dtype: str | None = None,
    pv_accum_dtype: str | None = None,
) -> tuple[str, Precision]:
    """The backend and precision that these options mean on a device."""
    recipe.check_options(
        backend=backend, qk_dtype=qk_dtype, pv_dtype=pv_dtype, pv_accum_dtype=pv_accum_dtype
    )
    name = backend or _default(device)
    kernels, colon, card = name.partition(":")
    if colon and card not in architectures.TARGETS:
        raise ValueError(f"'mma:' must be followed by one of {architectures.TARGETS}, got {name!r}")
    if problem := _obstacle(kernels, device):
        raise copy.copy(problem)
    offered = _precisions_of_hardware(name, device)  # an old compiler gives its own error
    has_fp8 = any(precision.pv == "fp8" for precision in offered)
    precision = recipe.resolve(qk_dtype, pv_dtype, pv_accum_dtype, has_fp8)
    if precision not in offered:
        raise UnsupportedError(
            f"compute capability {_capability(device)} lacks {precision} "
            f"(qk_dtype/pv_dtype/pv_accum_dtype); it has {', '.join(map(str, offered))}",
            "precision that this GPU lacks",
        )
    return name, precision


def prepare(name: str, problem: Problem, precision: Precision) -> Launch:
    """Do all the work of a call that does not depend on its data, compiling included."""
    if name == "triton" and (problem.block_mask or problem.density):
        raise UnsupportedError(
            "backend 'triton' takes no block_mask or density; 'hopper', 'mma' and 'reference' do",
            "sparse attention in Triton",
        )
    if name in ("triton", "reference"):
        module = importlib.import_module(f".{name}", __name__)
        plan = partial(module.prepare, precision=precision)
        if name == "triton":
            title = f"triton d{recipe.padded_head_dim(problem.head_dim)} {precision}"
            compiler = f"Triton {module.triton.__version__}"
            selfcheck.require(selfcheck.Subject(title, compiler, precision, plan), problem)
        return plan(problem)
    from . import cuda

    return cuda.prepare(name, problem, precision)


def check_backward(name: str, precision: Precision) -> None:
    """Raise UnsupportedError unless what `select` chose can give gradients."""
    cure = "call it under torch.no_grad(), or use sageattn256.scaled_dot_product_attention"
    if name == "triton":
        message = f"backend {name!r} gives no gradients; {cure}"
        raise UnsupportedError(message, "gradients required")
    if precision.qk != "int8":
        message = f"qk_dtype={precision.qk!r} gives no gradients; use 'int8', or {cure}"
        raise UnsupportedError(message, "gradients required")


def prepare_backward(
    name: str, problem: Problem, gradient_problem: Problem, precision: Precision
) -> BackwardLaunch:
    """`prepare` for the backward pass of a call that `check_backward` has passed."""
    if name == "reference":
        from .reference import backward as reference_backward

        return reference_backward.prepare(problem, gradient_problem)
    from .cuda import backward

    return backward.prepare(name, problem, gradient_problem, precision)
