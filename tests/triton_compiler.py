"""Compile the Triton backend's launches for a GPU that is not there."""

import re
import subprocess
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from sageattn256.backends.triton.plan import Plan
from sageattn256.backends.triton.tiles import choose_tiles
from sageattn256.core import recipe
from sageattn256.core.problem import Tensors
from sageattn256.ops import checks
from sageattn256.ops.arguments import PACKED, Arguments


def steps(
    capability,
    precision,
    head_dim=256,
    tokens=256,
    mask=None,
    packed=False,
    tiles=None,
    dtype=torch.bfloat16,
):
    """The launches of a call with two heads."""
    shape = (tokens, 2, head_dim) if packed else (1, 2, tokens, head_dim)
    x = torch.empty(shape, dtype=dtype)
    starts = torch.tensor([0, tokens], dtype=torch.int32) if packed else None
    problem = checks.problem_of(
        Arguments(x, x, x, mask, starts, starts, tokens, tokens, PACKED if packed else "HND")
    )
    width = recipe.padded_head_dim(head_dim)
    tiles = tiles or choose_tiles(capability, width, precision, mask is not None)
    return list(
        Plan(problem, precision, tiles).kernel_calls(
            Tensors(x, x, x, x, None, mask, starts, starts)
        )
    )


def build(capability, step):
    """A stand-in for the driver lets Triton specialise the launch just as it would on the GPU."""
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 10 * capability[0] + capability[1], 32),
    )
    with mock.patch("triton.runtime.jit.driver", SimpleNamespace(active=driver)):
        return step.kernel.warmup(*step.arguments, grid=step.grid, **step.options)


def resources(kernel):
    """Registers a thread, and bytes of them spilled."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", text).groups()))
