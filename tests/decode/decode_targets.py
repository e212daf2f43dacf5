"""The three ways decode can run: plain torch, the kernels in Triton's interpreter, and a GPU."""

import functools
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import pytest
import torch
from paged import paged

from sageattn256.decode import attention, decode_attention, plan_decode


@dataclass
class Target:
    paged: Callable
    attend: Callable
    plan: Callable
    device: str


def _use_interpreter():
    os.environ["TRITON_INTERPRET"] = "1"
    import triton_interpreter

    from sageattn256.decode import launch

    triton_interpreter.mend()
    attention._implementation = lambda device: launch


@functools.cache
def _interpreter():
    """A process of its own: Triton chooses between compiling and interpreting at import."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _use_interpreter)


def _interpreted(function):
    return lambda *args, **kwargs: _interpreter().submit(function, *args, **kwargs).result()


@pytest.fixture(params=["torch", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def target(request):
    if request.param == "gpu":
        on_gpu = functools.partial(paged, device="cuda", dtype=torch.bfloat16)
        return Target(on_gpu, decode_attention, plan_decode, "cuda")
    if request.param == "torch":
        return Target(paged, decode_attention, plan_decode, "cpu")
    # The interpreter has no bfloat16 arithmetic, so it keeps `paged`'s float16.
    pytest.importorskip("triton")
    return Target(paged, _interpreted(decode_attention), _interpreted(plan_decode), "cpu")
