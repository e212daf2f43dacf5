"""The `hopper` and `mma` backends: the kernels in csrc/."""

from dataclasses import replace
from functools import partial

import torch

from ...core.architectures import ARCHITECTURES, BY_TARGET, TURING
from ...core.problem import Launch, Problem
from ...core.recipe import Precision
from ...errors import UnsupportedError
from ...runtime import nvrtc
from .. import selfcheck
from . import calibration
from .forward import plan, workspace_of
from .grouped import in_groups
from .variants import Variant, variant_for


def prepare(name: str, problem: Problem, precision: Precision) -> Launch:
    variant = variant_in_force(name, problem, precision)
    sms = torch.cuda.get_device_properties(problem.device).multi_processor_count
    workspace = partial(workspace_of, variant=variant, sms=sms)
    return in_groups((problem,), workspace, partial(checked_plan, variant=variant))


def variant_in_force(name: str, problem: Problem, precision: Precision) -> Variant:
    """The variant that runs a call here. "mma:sm_89" gives that card's configuration instead."""
    gpu = ARCHITECTURES[torch.cuda.get_device_capability(problem.device)]
    backend, _, card = name.partition(":")
    if gpu == TURING and card not in ("", gpu.target):
        raise UnsupportedError(f"a Turing GPU cannot run {name!r}", "unsupported device")
    variant = variant_for(problem, backend, precision, gpu, BY_TARGET.get(card))
    if card or not calibration.applies_to(backend, problem, precision):
        return variant
    found = calibration.stored(problem.device).get((variant.head_dim, precision.softmax))
    return replace(variant, config=found or variant.config)


def checked_plan(problem: Problem, variant: Variant, classified: bool = False) -> Launch:
    plan_of = partial(plan, variant=variant)
    # First, so that a compiler's error is not taken for a wrong result.
    launch = plan_of(problem, classified=classified)
    subject = selfcheck.Subject(str(variant), nvrtc.identity(), variant.precision, plan_of)
    selfcheck.require(subject, problem)
    return launch
