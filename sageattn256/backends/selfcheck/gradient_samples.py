"""The self-check's problem for a backward pass."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ...core.problem import Operand, Problem, Tensors, batches
from ...core.recipe import Precision
from .. import reference
from .samples import CPU, Kind, Sample, copied, copies


def _rms(x: Tensor) -> Tensor:
    return x.square().mean().sqrt()


class GradientSample(Sample):
    """Its forward results are the reference backend's, so only the backward kernels are judged."""

    tolerance = 2  # a gradient passes through twice as many rounded products
    extremes = False  # where one key takes a row's weight, its gradient is all rounding error

    def __init__(self, kind: Kind) -> None:
        super().__init__(kind, 333, 301, kind.narrow_head_dim)
        x = self.tensors
        self.tensors = x = x._replace(lse=x.q.new_zeros(x.q.shape[:3], dtype=torch.float32))
        reference.prepare(self.problem(CPU), Precision())(x)
        dq, dk, dv = (
            self._as_hnd(like.new_full(shape, 0 if kind.packed else math.nan))
            for like, shape in zip(x[:3], self.shapes, strict=True)
        )
        d_out = self._as_hnd(self._normal(*self.shapes[0][1:3]).to(x.q.dtype))
        self.gradients = x._replace(q=dq, k=dk, v=dv, out=d_out, lse=None)

    def problems(self, device: torch.device) -> tuple[Problem, Problem]:
        q, k, v, out = map(Operand.of, self.gradients[:4])
        return self.problem(device), replace(self.problem(device), q=q, k=k, v=v, out=out)

    def on(self, device: torch.device) -> tuple[Tensors, Tensors]:
        return copies(self.tensors, device), copies(self.gradients, device)

    def row_errors(self, launch: Callable[..., None], *tensors: Tensors) -> Tensor:
        """Each token's error in dQ, dK and dV, relative to its size or to the typical one."""
        launch(*tensors)
        # The noise in a row of dQ grows with its output. A row that sees one key has the largest
        # output, and no dQ at all.
        outputs = (self.tensors.out.double() - self.v_mean).norm(dim=-1).flatten()
        floors = (outputs / _rms(outputs)).clamp(min=1), 1, 1
        errors = []
        each = zip(tensors[1][:3], self._expected_gradients(), floors, strict=True)
        for found, expected, floor in each:
            sizes = expected.norm(dim=-1).flatten()
            misses = (copied(found, CPU) - expected).norm(dim=-1).flatten()
            errors.append(misses / sizes.clamp(min=_rms(sizes) * floor))
        return torch.cat(errors)

    def _expected_gradients(self) -> list[Tensor]:
        dq, dk, dv = (torch.zeros_like(x, dtype=torch.float64) for x in self.gradients[:3])
        problem, gradient_problem = self.problems(CPU)
        gradients = self.gradients._replace(q=dq, k=dk, v=dv)
        both = zip(
            batches(problem, self.tensors), batches(gradient_problem, gradients), strict=True
        )
        for part, wanted in both:
            q, k, v = inputs = [x.double().requires_grad_() for x in part[:3]]
            exact = self._exact(part._replace(q=q, k=k, v=v))
            results = torch.autograd.grad(exact, inputs, wanted.out.double())
            for to, result in zip(wanted[:3], results, strict=True):
                to.copy_(result)
        return [dq, dk, dv]
