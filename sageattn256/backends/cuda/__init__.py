"""The `hopper` and `mma` backends: the kernels in csrc/."""

import torch

from ...architectures import ARCHITECTURES, BY_TARGET
from ...problem import Launch, Problem
from ...recipe import Precision
from .plan import Plan
from .variants import variant_for


def prepare(name: str, problem: Problem, precision: Precision) -> Launch:
    """A name such as "mma:sm_89" compiles that card's configuration for the GPU that is here."""
    gpu = ARCHITECTURES[torch.cuda.get_device_capability(problem.device)]
    backend, _, card = name.partition(":")
    return Plan(problem, variant_for(problem, backend, precision, gpu, BY_TARGET.get(card)))
