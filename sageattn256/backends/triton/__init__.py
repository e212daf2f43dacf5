"""The Triton backend: the reference's steps, under the same names, as five small kernels and one
large one. `plan.py` launches them and `tiles.py` sizes them."""

import torch

from ...problem import Launch, Problem
from ...recipe import Precision, padded_head_dim
from .plan import Plan
from .tiles import choose_tiles

_INTERPRETED_AS = (9, 0)


def prepare(problem: Problem, precision: Precision) -> Launch:
    on_gpu = problem.device.type == "cuda"
    capability = torch.cuda.get_device_capability(problem.device) if on_gpu else _INTERPRETED_AS
    tiles = choose_tiles(capability, padded_head_dim(problem.head_dim), precision)
    return Plan(problem, precision, tiles)
