"""The reference backend's steps as Triton kernels. `plan.py` launches them in order."""

from dataclasses import replace
from functools import partial

import torch
import triton
from torch.torch_version import TorchVersion

from ...core.problem import Launch, Problem, Tensors
from ...core.recipe import Precision, padded_head_dim
from ...errors import KernelError, SetupError
from .. import selfcheck
from ..head_groups import bounded
from .layout import has_vectors
from .plan import Plan
from .tiles import choose_tiles
from .workspace import workspace_bytes

_INTERPRETED_AS = (9, 0)


def prepare(problem: Problem, precision: Precision) -> Launch:
    if not all(map(has_vectors, (problem.q, problem.k, problem.v, problem.out))):
        problem = replace(problem, aligned_pointers=False)
    plan = partial(_unchecked_plan, precision=precision)
    title = f"triton d{padded_head_dim(problem.head_dim)} {precision}"
    subject = selfcheck.Subject(title, f"Triton {triton.__version__}", precision, plan)
    selfcheck.require(subject, problem)
    return plan(problem)


def _unchecked_plan(problem: Problem, precision: Precision) -> Launch:
    on_gpu = problem.device.type == "cuda"
    capability = torch.cuda.get_device_capability(problem.device) if on_gpu else _INTERPRETED_AS
    half_sums_of_fp8 = precision.pv == "fp8" and precision.accum != "fp32"
    if capability == (8, 9) and half_sums_of_fp8 and TorchVersion(triton.__version__) < "3.5":
        raise SetupError(
            f"Triton {triton.__version__} cannot compile {precision} for this GPU."
            " Upgrade to torch 2.9 or later, which brings Triton 3.5, or use backend 'mma'"
        )
    width, masked = padded_head_dim(problem.head_dim), problem.mask is not None
    tiles = choose_tiles(capability, width, precision, masked)
    launch = bounded(
        problem,
        lambda group: workspace_bytes(group, precision, tiles),
        lambda group: Plan(group, precision, tiles),
    )
    return partial(_launch, launch)


def _launch(launch: Launch, tensors: Tensors) -> None:
    """Triton compiles at a kernel's first launch, also a C file, and raises errors of any type."""
    try:
        launch(tensors)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise KernelError(f"Triton failed with {type(error).__name__}: {error}") from error
