"""The rule that picks a precision, on made-up measurements."""

import math

import pytest

from sageattn256.core.recipe import Precision
from sageattn256.tuning.layer import MeasuredLayer

INT8, FP8, FP16 = Precision(), Precision(pv="fp8"), Precision(pv="fp16")
ERRORS = {INT8: 0.015, FP8: 0.038, FP16: 0.011}


def times(int8=1.0, fp8=0.9, fp16=1.3, exact=1.6):
    return {str(INT8): int8, str(FP8): fp8, str(FP16): fp16, "exact": exact}


def layer(ms, backend="hopper"):
    measured = MeasuredLayer()
    measured.add(backend, ERRORS, ms, calls=1)
    return measured


@pytest.mark.parametrize(
    ("max_error", "expected"), [(0.06, FP8), (0.03, INT8), (0.02, FP16), (0.012, None)]
)
def test_the_fastest_that_leaves_room_in_the_budget_wins(max_error, expected):
    assert layer(times()).choose(max_error, always=False)[0] == expected


def test_exact_wins_where_it_is_as_fast_unless_always():
    measured = layer(times(exact=1.01))
    assert measured.choose(0.03, always=False) == (None, "exact is as fast")
    assert measured.choose(0.03, always=True) == (INT8, "")
    assert measured.choose(0.001, always=True) == (None, "over the budget")


def test_a_tie_goes_to_the_more_accurate():
    assert layer(times(fp8=0.99)).choose(0.06, always=False)[0] == INT8


def test_the_reference_backends_times_do_not_rank_precisions():
    measured = layer(times(int8=9, fp8=1, fp16=2), "reference")
    assert [measured.choose(budget, always=True)[0] for budget in (0.06, 0.02)] == [INT8, FP16]


def test_the_worst_step_counts_and_times_are_weighted_by_calls():
    measured = layer(times())
    measured.add("hopper", {INT8: math.inf, FP8: 0.001, FP16: 0.001}, times(fp16=0.1), calls=3)
    assert measured.errors == {INT8: math.inf, FP8: 0.038, FP16: 0.011}
    assert measured.ms(FP16) == pytest.approx((1.3 + 3 * 0.1) / 4)
    assert measured.choose(0.03, always=False)[0] == FP16
