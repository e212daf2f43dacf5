"""Inputs on which rounding Q and K to 8 bits would move much weight, against float64."""

import math

import pytest
import torch
from gradient_support import assert_gradients, check, every_backward, exact, falling_back, found
from large_logits import LARGE_LOGITS, PEAKED_ROWS, SINK, huge_key, large_norms
from support import (
    HARD,
    additive,
    assert_close,
    assert_same_bits,
    coin,
    every_backend,
    every_width,
    exact_lse,
    normal,
    on_backends,
    qkv,
    shifted,
)

from sageattn256 import sageattn_varlen
from sageattn256.core.accuracy import relative_error
from sageattn256.core.recipe import Precision

# Of gradients that come from the inputs. Rounding them to bfloat16 alone gives 0.17%.
UNQUANTIZED = (0.004, 0.004, 0.004)
every_kind = pytest.mark.parametrize("make", LARGE_LOGITS.values(), ids=LARGE_LOGITS)
dense_and_single = pytest.mark.parametrize("make", [large_norms, huge_key], ids=["all", "one"])
with_sparsity = on_backends("reference", "hopper", "mma")


def inputs(make, *shape, dtype=torch.bfloat16, **options):
    return [x.to(dtype) for x in make(*qkv(*shape, dtype=torch.float32, **options))]


@every_backend
@every_width
@every_kind
def test_the_output_and_the_lse(backend, head_dim, make):
    q, k, v = inputs(make, 150, 333, head_dim)
    out, lse = backend.attend(q, k, v, return_lse=True)
    assert_close(out, backend.exact(q, k, v), HARD)
    assert (lse - exact_lse(q, k)).square().mean().sqrt() < 0.02


@on_backends("mma:sm_89", "mma:sm_120", "mma:sm_75")
@every_width
@dense_and_single
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_other_cards_configurations(backend, head_dim, make, dtype):
    backend.check(*inputs(make, 150, 333, head_dim, dtype=dtype), HARD)


MASKS = {
    "causal": lambda: {"is_causal": True},
    "keys": lambda: {"attn_mask": coin(2, 1, 1, 333) | (torch.arange(333) == SINK)},
    "bool": lambda: {"attn_mask": coin(2, 4, 270, 333)},
    "bias": lambda: {"attn_mask": normal(4, 270, 333) + additive(coin(270, 333))},
    "negative scale": lambda: {"sm_scale": -0.1},
}


@every_backend
@dense_and_single
@pytest.mark.parametrize("kind", MASKS)
def test_masks_and_grouped_heads(backend, make, kind):
    backend.check(*inputs(make, 270, 333, batch=2, heads=4, kv_heads=2), HARD, **MASKS[kind]())


@every_backend
@dense_and_single
@pytest.mark.parametrize(
    ("precision", "limit"),
    [
        (Precision("fp8", "int8", "fp32"), 0.05),
        (Precision("int8", "fp8", "fp32"), 0.045),
        (Precision("int8", "fp16", "fp16"), HARD),
    ],
    ids=str,
)
def test_other_precisions(backend, make, precision, limit):
    backend.require(backend.device, **precision.options())
    backend.check(*inputs(make), limit, **precision.options())


@every_backend
@dense_and_single
def test_mixed_dtypes_and_an_odd_width_at_odd_addresses(backend, make):
    q, k, v = inputs(make, 150, 333, 37, dtype=torch.float32)
    backend.check(shifted(q), shifted(k.half()), shifted(v), HARD)


@every_backend
@dense_and_single
def test_split_keys(backend, make):
    backend.check(*inputs(make, 5, 3000, heads=8), HARD)


@every_backend
@dense_and_single
def test_packed_sequences(backend, make):
    parts = [inputs(make, 70, 200), inputs(make, 150, 140)]
    packed = [torch.cat(x, 2)[0].transpose(0, 1) for x in zip(*parts, strict=True)]
    starts = torch.tensor([[0, 70, 220], [0, 200, 340]])
    out = backend.call(sageattn_varlen, *packed, *starts, 150, 200)
    assert_close(out.transpose(0, 1)[None], torch.cat([backend.exact(*x) for x in parts], 2), HARD)


@with_sparsity
@dense_and_single
def test_a_block_mask(backend, make):
    (q, k, v), blocks = inputs(make, 400, 500), coin(4, 4) | (torch.arange(4) == 0)
    keep = blocks.repeat_interleave(128, 0).repeat_interleave(128, 1)[:400, :500]
    out = backend.attend(q, k, v, block_mask=blocks)
    assert_close(out, backend.exact(q, k, v, attn_mask=keep), HARD)


@with_sparsity
@dense_and_single
def test_a_density_that_keeps_every_tile(backend, make):
    q, k, v = inputs(make, 700, 700)
    assert_close(backend.attend(q, k, v, density=0.999), backend.exact(q, k, v), HARD)


@with_sparsity
def test_pooled_keys_with_large_logits(backend):
    """Two keys in many copies, so that pooling loses nothing. Their logits are large and close."""
    q, k, v = huge_key(*qkv(2048, 2048, heads=1, dtype=torch.float32))
    half = (torch.arange(2048) < 1024)[:, None]
    q, k, v = (x.bfloat16() for x in (q / 4, k[:, :, SINK, None] * half, v[:, :, :1] * half + 0.5))
    assert relative_error(backend.attend(q, k, v, density=0.2), backend.exact(q, k, v)) < HARD


@every_backend
def test_a_huge_masked_key_changes_no_bit(backend):
    (q, k, v), keep = qkv(), coin(150, 333) & (torch.arange(333) != SINK)
    clean = backend.attend(q, k, v, attn_mask=keep)
    k[:, :, SINK] *= 3000
    assert_same_bits(backend.attend(q, k, v, attn_mask=keep), clean)


@every_backend
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_a_query_that_is_not_finite_spoils_its_own_row(backend, value):
    q, k, v = inputs(large_norms)
    expected, others = backend.exact(q, k, v), torch.arange(150) != 7
    q[:, :, 7, 0] = value
    out = backend.attend(q, k, v)
    assert out[:, :, 7].isnan().all()
    assert_close(out[:, :, others], expected[:, :, others], HARD)


@every_backward
@every_width
@pytest.mark.parametrize("kind", LARGE_LOGITS | PEAKED_ROWS)
def test_gradients(backend, head_dim, kind):
    make = (LARGE_LOGITS | PEAKED_ROWS)[kind]
    check(backend, inputs(make, 300, 300, head_dim), limits=UNQUANTIZED)


@every_backward
@every_width
@pytest.mark.parametrize("is_causal", [False, True])
def test_gaussian_gradients_stay_in_8_bits(backend, head_dim, is_causal):
    tensors, grad = qkv(300, 300, head_dim), normal(1, 2, 300, head_dim)
    judged = found(backend, tensors, grad, is_causal=is_causal)
    with falling_back(False):
        for x, y in zip(found(backend, tensors, grad, is_causal=is_causal), judged, strict=True):
            assert_same_bits(x, y)


@on_backends("mma:sm_89", "mma:sm_75")
@every_width
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_gradients_in_other_cards_configurations(backend, head_dim, dtype):
    check(backend, inputs(large_norms, 150, 333, head_dim, dtype=dtype), limits=UNQUANTIZED)


@every_backward
def test_only_the_heads_that_need_it_leave_8_bits(backend):
    ordinary, grad = qkv(batch=2, heads=4, kv_heads=2), normal(2, 4, 150, 64)
    q, k, v = (x.clone() for x in ordinary)
    k[1, 0] *= 30
    mixed, before = check(backend, (q, k, v), grad), found(backend, ordinary, grad)
    for x, y, expected in zip(mixed, before, exact((q, k, v), grad), strict=True):
        own = x.shape[1] // 2
        assert relative_error(x[1, :own], expected[1, :own]) < UNQUANTIZED[0]
        assert_same_bits(x[0], y[0])
        assert_same_bits(x[1, own:], y[1, own:])


@every_backward
@pytest.mark.parametrize("gain", [1, 64])
@pytest.mark.parametrize("block_size", [(64, 128), (192, 128)], ids=str)
def test_blocks_of_fewer_rows_than_keys(backend, block_size, gain):
    (q, k, v), grad = qkv(384, 384), normal(1, 2, 384, 64)
    options = {"block_mask": torch.ones(1, 1, dtype=torch.bool), "block_size": block_size}
    results = found(backend, (q * gain, k, v), grad, **options)
    assert_gradients(results, exact((q * gain, k, v), grad))


@every_backward
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_a_row_behind_the_lowest_float_has_the_gradient_of_its_output(backend, dtype):
    keep = coin(150, 333) & coin(150, 1)
    mask = additive(keep, dtype, torch.finfo(dtype).min)
    check(backend, qkv(dtype=dtype), attn_mask=mask)


@every_backward
@pytest.mark.parametrize("gain", [1e-28, 1e-33, 1e30])
def test_gradients_at_the_ends_of_the_range(backend, gain):
    check(backend, qkv(), normal(1, 2, 150, 64) * gain)
