"""What the tests of gradients share: the backends that give them, and the float64 judge."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from support import emptied, on_backends

from sageattn256 import sageattn
from sageattn256.backends.cuda import backward as cuda_backward
from sageattn256.backends.reference import backward as reference_backward
from sageattn256.core.accuracy import exact_attention, relative_error
from sageattn256.ops import backward

every_backward = on_backends("reference", "hopper", "mma")

# The largest relative errors of dQ, dK and dV.
ORDINARY = (0.03, 0.03, 0.02)
PEAKED = (0.065, 0.04, 0.03)
# One token may be this many times further off than the whole: a query that sees a single key has no
# gradient, and keeps all of delta's error.
ROW_SLACK = 10


@contextmanager
def falling_back(always):
    """Every head takes the fallback, or none does, whatever the judge would find."""
    with (
        mock.patch.object(cuda_backward, "plan", partial(cuda_backward.plan, fallback=always)),
        mock.patch.object(reference_backward, "judge_heads", lambda *_: always),
        mock.patch.object(backward, "_prepared", emptied(backward._prepared)),
    ):
        yield


def gradients(attend, inputs, grad, **options):
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = attend(*inputs, **options)
    return torch.autograd.grad(out, inputs, grad.to(out))


def found(backend, inputs, grad, attend=sageattn, **options):
    """A backend's gradients, on the CPU."""
    options = {name: backend.put(x) for name, x in options.items()}
    inputs, grad = map(backend.put, inputs), backend.put(grad)
    return [x.cpu() for x in gradients(attend, inputs, grad, backend=backend.name, **options)]


def exact(inputs, grad, **options):
    meaning = {x: options[x] for x in ("is_causal", "sm_scale", "attn_mask") if x in options}
    if "attn_mask" in meaning and meaning["attn_mask"].is_floating_point():
        # As -inf added to a whole row, the mask would make float64's own gradients NaN.
        bias = meaning["attn_mask"].double()
        rows = (bias > -torch.inf).any(-1, keepdim=True)
        meaning["attn_mask"], grad = bias.where(rows, 0), grad * rows
    return gradients(exact_attention, [x.double() for x in inputs], grad, **meaning)


def assert_gradients(results, expected, limits=ORDINARY):
    for name, x, y, limit in zip(("dQ", "dK", "dV"), results, expected, limits, strict=True):
        assert x.shape == y.shape
        error = relative_error(x, y)
        assert error <= limit, f"{name}: error {error:.2%}, limit {limit:.2%}"
        sizes = y.norm(dim=-1)
        allowed = ROW_SLACK * limit * sizes.clamp(min=sizes.square().mean().sqrt())
        wrong = (x - y).norm(dim=-1) > allowed
        assert not wrong.any(), f"{name}: bad tokens {wrong.nonzero()[:4].tolist()}"


def check(backend, inputs, grad=None, limits=ORDINARY, **options):
    """Differentiate a call on HND tensors, judge it against float64, and return the gradients."""
    grad = torch.randn(inputs[0].shape).to(inputs[0].dtype) if grad is None else grad
    results = found(backend, inputs, grad, **options)
    assert [x.dtype for x in results] == [x.dtype for x in inputs]
    assert_gradients(results, exact(inputs, grad, **options), limits)
    return results
