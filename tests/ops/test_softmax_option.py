"""Which calls take `softmax`, and which are refused."""

import pytest
import torch
from support import assert_same_bits, qkv

from sageattn256 import (
    UnsupportedError,
    backends,
    sageattn,
    sageattn_qk_int8_pv_fp8_cuda,
    sageattn_varlen,
)
from sageattn256.core.recipe import LINEAR, Precision
from sageattn256.ops import forward


def packed(q, k, v, **options):
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    starts = (torch.tensor([0, len(x)]) for x in (q, k))
    return sageattn_varlen(q, k, v, *starts, len(q), len(k), **options)


def compiled(q, k, v, **options):
    torch.compiler.reset()
    return torch.compile(sageattn, backend="aot_eager", fullgraph=True)(q, k, v, **options)


both_functions = pytest.mark.parametrize("attend", [sageattn, packed])


@pytest.mark.parametrize("attend", [sageattn, packed, compiled])
def test_the_backend_gets_the_softmax_that_was_asked_for(monkeypatch, attend):
    prepare, prepared = backends.prepare, []
    monkeypatch.setattr(backends, "prepare", lambda *x: prepared.append(x[2]) or prepare(*x))
    forward._prepared.cache_clear()
    for softmax in (None, "linear", "exact"):
        attend(*qkv(), softmax=softmax)
    forward._prepared.cache_clear()
    assert prepared == [Precision(), LINEAR, Precision()]


def test_the_default_is_exact():
    tensors = qkv()
    assert_same_bits(sageattn(*tensors), sageattn(*tensors, softmax="exact"))


@both_functions
@pytest.mark.parametrize("softmax", ["fast", "Linear", "", True])
def test_an_unknown_softmax_is_refused(attend, softmax):
    with pytest.raises(ValueError, match=f"softmax must be .*, got {softmax!r}"):
        attend(*qkv(), softmax=softmax)


@both_functions
@pytest.mark.parametrize(
    ("name", "value"),
    [("qk_dtype", "fp8"), ("pv_dtype", "fp8"), ("pv_dtype", "fp16"), ("pv_accum_dtype", "fp16")],
)
def test_linear_is_refused_beside_a_float_format(attend, name, value):
    with pytest.raises(UnsupportedError, match=f"softmax='linear' needs .* got .*'{value}'"):
        attend(*qkv(), softmax="linear", **{name: value})


def test_linear_is_refused_by_a_name_that_means_a_float_format():
    with pytest.raises(UnsupportedError, match="softmax='linear' needs"):
        sageattn_qk_int8_pv_fp8_cuda(*qkv(), softmax="linear")


@both_functions
def test_linear_is_refused_only_where_a_gradient_is_needed(attend):
    q, k, v = qkv()
    expected = attend(q, k, v, softmax="linear")
    v.requires_grad_()
    with pytest.raises(UnsupportedError, match="softmax='linear' gives no gradients"):
        attend(q, k, v, softmax="linear")
    with torch.no_grad():
        assert_same_bits(attend(q, k, v, softmax="linear"), expected)
