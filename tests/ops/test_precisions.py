"""Every format and accumulator, at every width."""

from dataclasses import replace

import pytest
import torch
from support import (
    CONSTANT,
    KERNELS,
    WIDTHS,
    Backend,
    assert_same_bits,
    coin,
    every_backend,
    marks_of,
    qkv,
)

from sageattn256.core.accuracy import relative_error
from sageattn256.core.recipe import ACCUMULATORS, LINEAR, PRECISIONS, Precision

# The largest relative error on Gaussian data, by the formats of QK and PV.
LIMITS = {
    ("int8", "int8"): 0.018,
    ("int8", "fp8"): 0.043,
    ("int8", "fp16"): 0.014,
    ("fp8", "int8"): 0.043,
    ("fp8", "fp8"): 0.058,
    ("fp8", "fp16"): 0.042,
}
LINEAR_LIMIT = 0.029


def options_on(backend, precision):
    backend.require(backend.device, **precision.options())
    return precision.options()


def one_step_from(precision):
    """The precisions that a backend would compute if it ignored one of this one's options."""
    if precision == LINEAR:
        return [Precision()]
    if precision.accum != "fp32":
        wider = ACCUMULATORS[: ACCUMULATORS.index(precision.accum)]
        return [replace(precision, accum=accum) for accum in wider]
    if precision.pv != "int8":
        return [replace(precision, pv="int8")]
    return [replace(precision, qk="fp8" if precision.qk == "int8" else "int8")]


# The class scope runs one kernel's tests together, so parallel workers seldom compile it twice.
@pytest.mark.parametrize(
    ("backend", "head_dim", "precision"),
    [
        pytest.param(Backend(name), width, p, id=f"{name}-d{width}-{p}", marks=marks_of(name))
        for name in ("reference", *KERNELS)
        for width in WIDTHS
        for p in PRECISIONS
    ],
    scope="class",
)
class TestEachPrecision:
    def test_is_close_to_float64(self, backend, head_dim, precision):
        q, k, v = qkv(200, 600, head_dim)
        limit = LINEAR_LIMIT if precision == LINEAR else LIMITS[precision.qk, precision.pv]
        backend.check(q, k + 2, v, limit, **options_on(backend, precision))

    def test_does_not_drift_on_a_biased_v(self, backend, head_dim, precision):
        q, k, v = qkv(16, 4096, head_dim, heads=1)
        backend.check(q, k, v + 3, CONSTANT, **options_on(backend, precision))

    def test_flat_attention_over_8192_keys_of_2000_gives_2000(self, backend, head_dim, precision):
        q, k, v = qkv(4, 8192, head_dim, heads=1)
        out = backend.attend(q * 0, k, v.fill_(2000), **options_on(backend, precision))
        assert (out == 2000).all()

    def test_saturated_p_and_v_do_not_overflow(self, backend, head_dim, precision):
        # Every P is at its limit, and so is every V, with one sign over many tiles on end. No
        # mean takes that out. A GPU gets enough heads that it does not split the keys.
        heads = 1 if backend.name == "reference" else 264
        q, k, v = qkv(4, 2048, head_dim, heads=1)
        v[:, :, :1536], v[:, :, 1536:] = 30_000, -30_000
        q = torch.zeros_like(q).repeat(1, heads, 1, 1)
        out = backend.attend(q, k, v, **options_on(backend, precision))
        torch.testing.assert_close(out, torch.full_like(out, 15_000), rtol=0.02, atol=0)

    def test_really_differs_from_its_neighbours(self, backend, head_dim, precision):
        tensors = qkv(64, 400, head_dim)
        out = backend.attend(*tensors, **options_on(backend, precision))
        for other in one_step_from(precision):
            assert not out.equal(backend.attend(*tensors, **options_on(backend, other))), other


@every_backend
def test_finer_formats_give_smaller_errors(backend):
    tensors = qkv(200, 600)
    expected = backend.exact(*tensors)
    errors = [
        relative_error(backend.attend(*tensors, **options_on(backend, Precision(pv=pv))), expected)
        for pv in ("fp16", "int8", "fp8")
    ]
    assert errors[0] < errors[1] < errors[2]


@every_backend
@pytest.mark.parametrize(
    "precision", [Precision(pv="fp8"), Precision("int8", "fp16", "fp16")], ids=str
)
def test_float_formats_take_masks_and_values_beyond_float16(backend, precision):
    q, k, v = qkv()
    keep = coin(150, 333) & coin(150, 1) & (torch.arange(333) >= 140)
    options = options_on(backend, precision) | {"attn_mask": keep}
    clean = backend.check(q, k, v * 1e9, LIMITS[precision.qk, precision.pv], **options)
    v[:, :, :140] = torch.nan
    assert_same_bits(backend.attend(q, k, v * 1e9, **options), clean)


@every_backend
@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({}, Precision("int8", "int8", "fp32")),
        ({"pv_accum_dtype": "fp32+fp32"}, Precision("int8", "int8", "fp32")),
        ({"pv_dtype": "fp8"}, Precision("int8", "fp8", "fp32")),
        ({"pv_accum_dtype": "fp32+fp16"}, Precision("int8", "fp8", "fp16+fp32")),
        ({"pv_accum_dtype": "fp16"}, Precision("int8", "fp8", "fp16")),
    ],
    ids=str,
)
def test_defaults_and_aliases_mean_these_precisions(backend, given, meant):
    tensors = qkv()
    expected = backend.attend(*tensors, **options_on(backend, meant))
    assert_same_bits(backend.attend(*tensors, **given), expected)
