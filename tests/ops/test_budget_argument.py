"""How `max_error` is checked, and what a backend is told about it."""

import math

import pytest
import torch

from sageattn256 import UnsupportedError, sageattn
from sageattn256.ops.arguments import Arguments
from sageattn256.ops.checks import problem_of

X = torch.zeros(1, 2, 256, 64)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        *(({"max_error": x}, ValueError, f"got {x}") for x in (0, 1, 3, -0.1, math.nan)),
        *(({"max_error": x}, TypeError, f"got {x!r}") for x in ("3%", True)),
        ({"density": 0.2}, ValueError, "max_error=0.03 .* density=0.2"),
        ({"density": 1}, ValueError, "max_error=0.03 .* density=1"),
        ({"block_mask": torch.ones(2, 2, dtype=torch.bool)}, ValueError, "0.03 .* block_mask"),
        ({"is_causal": True}, UnsupportedError, "max_error=0.03 .* is_causal"),
        ({"attn_mask": torch.zeros(256, 256)}, UnsupportedError, "max_error=0.03 .* attn_mask"),
    ],
)
def test_a_budget_that_cannot_be_kept_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        sageattn(X, X, X, **{"max_error": 0.03} | options)


def test_a_budget_gives_no_gradients():
    with pytest.raises(UnsupportedError, match=r"gradient through max_error=0\.03"):
        sageattn(X.clone().requires_grad_(), X, X, max_error=0.03)


@pytest.mark.parametrize(
    ("options", "is_open"),
    [
        ({}, True),
        ({"pv_dtype": "int8", "pv_accum_dtype": "fp32"}, True),
        ({"softmax": "exact"}, False),
        ({"softmax": "linear"}, False),
        ({"pv_accum_dtype": "fp16"}, False),
        ({"qk_dtype": "fp8"}, False),
    ],
)
def test_a_budget_chooses_the_softmax_unless_the_caller_has(options, is_open):
    problem = problem_of(Arguments(X, X, X, max_error=0.03, **options))
    assert (problem.selects, problem.max_error, problem.may_be_linear) == (True, 0.03, is_open)
    assert not problem_of(Arguments(X, X, X, density=0.2, **options)).may_be_linear
