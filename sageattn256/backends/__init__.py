"""Which backend and precision a device gets. Backends are imported on first use."""

import copy
import importlib
import importlib.util
import logging
from dataclasses import replace
from functools import cache

import torch

from ..core import architectures, recipe, sparsity
from ..core.problem import BackwardLaunch, Launch, Problem, Tensors
from ..core.recipe import Precision
from ..errors import KernelError, SetupError, UnsupportedError
from ..utils import hints
from .features import FEATURES, features_of


def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _triton_interprets() -> bool:
    return _has_triton() and importlib.import_module("triton").knobs.runtime.interpret


def _capability(device: torch.device) -> architectures.Capability | None:
    if device.type != "cuda" or torch.version.hip:
        return None
    return torch.cuda.get_device_capability(device)


@cache
def _why_unusable(name: str, device: torch.device) -> Exception | None:
    """The error that asking for this backend on this device raises, if any.

    Only copies are raised: a raised error holds its stack's frames, and they hold a model.
    """
    features = FEATURES[name]
    if features.oldest_gpu is None:
        return None
    if not features.uses_nvrtc and device.type == "cpu" and _triton_interprets():
        return None
    capability = _capability(device)
    if capability is None or capability < features.oldest_gpu:
        family = architectures.FAMILIES[features.oldest_gpu]
        found = f"{device}" if capability is None else f"compute capability {capability}"
        message = f"backend {name!r} needs an NVIDIA GPU from {family} on, got {found}"
        return UnsupportedError(message, "unsupported device")
    if features.uses_nvrtc:
        return _why_nvrtc_cannot(name, capability)
    if not _has_triton():
        return SetupError(f"backend {name!r} needs Triton. Run: {hints.install_triton()}")
    return None


def _why_nvrtc_cannot(name: str, capability: architectures.Capability) -> Exception | None:
    architecture = architectures.ARCHITECTURES.get(capability)
    if architecture is None or name not in architecture.backends:
        message = f"backend {name!r} has no kernel for compute capability {capability}"
        return UnsupportedError(message, "unsupported device")
    from ..runtime import driver

    try:
        driver.check_setup()
    except SetupError as error:
        return copy.copy(error)
    return None


def available(device: torch.device) -> list[str]:
    """The backends that run on a device, best first."""
    return [name for name in recipe.BACKENDS if _why_unusable(name, device) is None]


def precisions(name: str, device: torch.device) -> list[Precision]:
    """The precisions that a backend has on a device, and that the compiler here can build."""
    offered = _precisions_of_kernels(name, device)
    if not features_of(name).uses_nvrtc or _capability(device) is None:
        return offered
    from ..runtime import nvrtc
    from .cuda.variants import oldest_nvrtc

    return [p for p in offered if oldest_nvrtc(name, p) <= nvrtc.version()]


def _precisions_of_kernels(name: str, device: torch.device) -> list[Precision]:
    has_linear = features_of(name).linear_softmax
    return [p for p in _precisions_of_hardware(name, device) if has_linear or p != recipe.LINEAR]


def _precisions_of_hardware(name: str, device: torch.device) -> list[Precision]:
    capability = _capability(device)
    if capability is None or features_of(name).oldest_gpu is None:
        return list(recipe.PRECISIONS)
    for theirs, card in architectures.ARCHITECTURES.items():
        if card.target == name.partition(":")[2]:
            capability = min(capability, theirs)
    return architectures.precisions(capability)


def _default(device: torch.device) -> str:
    """The best backend that runs. If none does, the one whose error helps most."""
    if device.type != "cuda":
        return "reference"
    fast = (name for name in recipe.BACKENDS if FEATURES[name].built_for_speed)
    errors = {name: _why_unusable(name, device) for name in fast}
    usable = [name for name, error in errors.items() if error is None]
    mendable = [name for name, error in errors.items() if isinstance(error, SetupError)]
    if usable and mendable and not FEATURES[usable[0]].uses_nvrtc:
        _warn_of_triton(str(errors[mendable[0]]))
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
    softmax: str | None = None,
) -> tuple[str, Precision]:
    """The backend and precision that these options mean on a device."""
    recipe.check_options(
        backend=backend,
        qk_dtype=qk_dtype,
        pv_dtype=pv_dtype,
        pv_accum_dtype=pv_accum_dtype,
        softmax=softmax,
    )
    name = backend or _default(device)
    kernels, colon, card = name.partition(":")
    if colon and card not in architectures.TARGETS:
        raise ValueError(f"'mma:' must be followed by one of {architectures.TARGETS}, got {name!r}")
    if error := _why_unusable(kernels, device):
        raise copy.copy(error)
    offered = _precisions_of_kernels(name, device)  # an old compiler gives its own error
    has_fp8 = any(precision.pv == "fp8" for precision in offered)
    precision = recipe.resolve(qk_dtype, pv_dtype, pv_accum_dtype, softmax, has_fp8)
    if precision.softmax == "linear":
        _check_linear(name, precision)
    if precision not in offered:
        raise UnsupportedError(
            f"compute capability {_capability(device)} lacks {precision} "
            f"(qk_dtype/pv_dtype/pv_accum_dtype); it has {', '.join(map(str, offered))}",
            "precision that this GPU lacks",
        )
    return name, precision


def _check_linear(name: str, precision: Precision) -> None:
    if precision != recipe.LINEAR:
        raise UnsupportedError(
            "softmax='linear' needs qk_dtype='int8', pv_dtype='int8' and pv_accum_dtype='fp32', "
            f"got {precision.qk!r}, {precision.pv!r} and {precision.accum!r}",
            "linear softmax with float formats",
        )
    if not features_of(name).linear_softmax:
        able = (repr(other) for other, theirs in FEATURES.items() if theirs.linear_softmax)
        raise UnsupportedError(
            f"backend {name!r} has no softmax='linear'; these do: {', '.join(able)}",
            f"linear softmax in {name.title()}",
        )


def prepare(name: str, problem: Problem, precision: Precision) -> Launch:
    """Do all the work of a call that does not depend on its data, compiling included."""
    features = features_of(name)
    if (problem.block_mask or problem.selects) and not features.sparse:
        able = ", ".join(repr(other) for other, theirs in FEATURES.items() if theirs.sparse)
        raise UnsupportedError(
            f"backend {name!r} takes no block_mask, density or max_error; these do: {able}",
            f"sparse attention in {name.title()}",
        )
    if problem.may_be_linear and (problem.max_error or 0) >= sparsity.LINEAR_FROM:
        precision = recipe.LINEAR
    if problem.selects and sparsity.is_always_dense(problem):
        return _prepare_dense(name, problem, precision)
    if features.uses_nvrtc:
        from . import cuda

        return cuda.prepare(name, problem, precision)
    try:
        backend = importlib.import_module(f".{name}", __name__)
    except (ImportError, OSError) as error:  # such as a Triton that was built for another torch
        raise KernelError(f"backend {name!r} does not load: {error}") from error
    return backend.prepare(problem, precision)


def _prepare_dense(name: str, problem: Problem, precision: Precision) -> Launch:
    """The launch for a call that has nothing to select."""
    dense = replace(problem, density=None, max_error=None, dense_tokens=range(0))
    attend = prepare(name, dense, precision)

    def launch(tensors: Tensors) -> None:
        attend(tensors)
        if tensors.found is not None:
            tensors.found[..., 0], tensors.found[..., 1] = 1, sparsity.gaussian_error(precision)

    return launch


def check_backward(name: str, precision: Precision) -> None:
    """Raise UnsupportedError unless what `select` chose can give gradients."""
    hint = "call it under torch.no_grad(), or use sageattn256.scaled_dot_product_attention"
    if not features_of(name).gradients:
        message = f"backend {name!r} gives no gradients; {hint}"
        raise UnsupportedError(message, "gradients required")
    if precision.qk != "int8":
        message = f"qk_dtype={precision.qk!r} gives no gradients; use 'int8', or {hint}"
        raise UnsupportedError(message, "gradients required")
    if precision.softmax != "exact":
        message = f"softmax={precision.softmax!r} gives no gradients; use 'exact', or {hint}"
        raise UnsupportedError(message, "gradients required")


def prepare_backward(
    name: str, problem: Problem, gradient_problem: Problem, precision: Precision
) -> BackwardLaunch:
    """`prepare` for the backward pass of a call that `check_backward` has passed."""
    if features_of(name).uses_nvrtc:
        from .cuda import backward

        return backward.prepare(name, problem, gradient_problem, precision)
    return importlib.import_module(f".{name}.backward", __name__).prepare(problem, gradient_problem)
