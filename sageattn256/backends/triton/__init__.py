"""The reference's steps, under the same names, in Triton. `plan.py` launches them in order."""

import torch

from ...problem import Launch, Problem
from ...recipe import Precision, padded_head_dim
from .plan import Plan
from .tiles import choose_tiles

_INTERPRETED_AS = (9, 0)


def prepare(problem: Problem, precision: Precision) -> Launch:
    on_gpu = problem.device.type == "cuda"
    capability = torch.cuda.get_device_capability(problem.device) if on_gpu else _INTERPRETED_AS
    width, masked = padded_head_dim(problem.head_dim), problem.mask is not None
    return Plan(problem, precision, choose_tiles(capability, width, precision, masked))
