"""Whatever keeps Triton from running a kernel is one kind of error."""

import subprocess
import sys
from unittest import mock

import pytest
import torch

from sageattn256 import KernelError, backends
from sageattn256.core.problem import Tensors
from sageattn256.core.recipe import Precision
from sageattn256.ops import checks
from sageattn256.ops.arguments import Arguments

pytest.importorskip("triton")


def launch():
    x = torch.randn(1, 1, 64, 64, dtype=torch.float16)
    problem = checks.problem_of(Arguments(x, x, x))
    backends.prepare("triton", problem, Precision())(Tensors(x, x, x, torch.empty_like(x)))


def test_a_real_launch_that_triton_refuses():
    """Outside its interpreter, Triton has no driver for these CPU tensors."""
    with pytest.raises(KernelError, match="Triton failed with"):
        launch()


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (subprocess.CalledProcessError(1, "gcc"), KernelError),
        (FileNotFoundError("cl.exe"), KernelError),
        (torch.OutOfMemoryError("the workspace"), torch.OutOfMemoryError),
    ],
)
def test_errors_of_any_type(error, raised):
    with (
        mock.patch("sageattn256.backends.triton.plan.Plan.__call__", side_effect=error),
        pytest.raises(raised, match=r"gcc|cl\.exe|workspace"),
    ):
        launch()


def test_a_triton_that_does_not_import(monkeypatch):
    monkeypatch.delitem(sys.modules, "sageattn256.backends.triton", raising=False)
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(KernelError, match="'triton' does not load"):
        launch()
