"""softmax="linear" against float64, and the tiles that must not take it."""

import math

import pytest
import torch
from large_logits import LARGE_LOGITS
from support import (
    additive,
    assert_close,
    assert_same_bits,
    coin,
    every_width,
    exact_lse,
    normal,
    on_backends,
    qkv,
)

from sageattn256 import sageattn, sageattn_varlen
from sageattn256.core.accuracy import relative_error

LIMIT = 0.026
LINEAR = {"softmax": "linear"}
with_linear = on_backends("reference", "hopper", "mma")


@on_backends("reference", "hopper", "mma", "mma:sm_89", "mma:sm_75")
@every_width
def test_gaussian_data_take_it_and_err_no_more_than_the_reference(backend, head_dim):
    q, k, v = qkv(200, 640, head_dim)
    out, lse = backend.attend(q, k, v, return_lse=True, **LINEAR)
    expected = backend.exact(q, k, v)
    assert_close(out, expected, LIMIT)
    assert (lse - exact_lse(q, k)).abs().max() < 0.05
    error = relative_error(out, expected)
    assert error > 1.2 * relative_error(backend.attend(q, k, v), expected)
    model = sageattn(q, k, v, backend="reference", **LINEAR)
    assert error < 1.1 * relative_error(model, expected)


MASKS = {
    "ragged": dict,
    "causal": lambda: {"is_causal": True},
    "keys": lambda: {"attn_mask": torch.arange(555) < 400},
    "segments": lambda: {
        "attn_mask": (torch.arange(520)[:, None] < 200) == (torch.arange(555) < 260)
    },
    "bias": lambda: {"attn_mask": normal(520, 555) * (torch.arange(555) > 300)},
    "negative scale": lambda: {"sm_scale": -0.1},
}


@with_linear
@pytest.mark.parametrize("kind", MASKS)
def test_masks_and_grouped_heads(backend, kind):
    backend.check(*qkv(520, 555, heads=4, kv_heads=2), LIMIT, **MASKS[kind](), **LINEAR)


@with_linear
def test_packed_sequences_and_split_keys(backend):
    parts = [qkv(3, 2000), qkv(150, 300)]
    packed = [torch.cat(x, 2)[0].transpose(0, 1) for x in zip(*parts, strict=True)]
    starts = torch.tensor([[0, 3, 153], [0, 2000, 2300]])
    out = backend.call(sageattn_varlen, *packed, *starts, 150, 2000, **LINEAR)
    assert_close(out.transpose(0, 1)[None], torch.cat([backend.exact(*x) for x in parts], 2), LIMIT)
    backend.check(*parts[0], LIMIT, **LINEAR)


@with_linear
def test_sparse_calls(backend):
    (q, k, v), blocks = qkv(1024, 1024), coin(8, 8) | torch.eye(8, dtype=torch.bool)
    keep = blocks.repeat_interleave(128, 0).repeat_interleave(128, 1)
    out = backend.attend(q, k, v, block_mask=blocks, **LINEAR)
    assert_close(out, backend.exact(q, k, v, attn_mask=keep), LIMIT)
    linear, exact = (backend.attend(q, k, v, density=0.5, **x) for x in (LINEAR, {}))
    assert 0.002 < relative_error(linear, exact) < LIMIT


@with_linear
def test_flat_attention_weighs_linear_and_other_tiles_alike(backend):
    q, k, _ = qkv(keys=255)
    v = (torch.arange(255) < 128)[:, None] * 2.0 - 1 + torch.zeros(k.shape)
    out = backend.attend(q * 0, k, v.bfloat16(), **LINEAR)
    assert (out.float() - 1 / 255).abs().max() < 0.004


@with_linear
@every_width
@pytest.mark.parametrize("octaves", [60, 130, 140, 250, 300])
def test_logits_far_below_the_largest_do_not_wrap(backend, head_dim, octaves):
    """Keys along or against the queries. They are flat after the rotation, and so not coarse."""
    signs = (torch.arange(256) % 2 * 2 - 1)[:, None]
    size = (octaves * math.log(2) / 2 * head_dim**0.5 / (head_dim // 32)) ** 0.5
    direction = size * (torch.arange(head_dim) % 32 == 0)
    q, k, v = qkv(40, 256, head_dim)
    q, k = (direction + q / 8).bfloat16(), (signs * direction + k / 8).bfloat16()
    error = relative_error(backend.attend(q, k, v), backend.exact(q, k, v))
    backend.check(q, k, v, error + LIMIT, **LINEAR)


@with_linear
@pytest.mark.parametrize("gain", [1e-15, 1e15])
def test_groups_of_values_far_apart_in_size(backend, gain):
    q, k, v = qkv(40, 256, 256)
    v[:, :, 32:64] *= gain
    backend.check(q, k, v, 0.035, **LINEAR)


@with_linear
@pytest.mark.parametrize("gain", [1e-25, 1e25])
def test_norms_beyond_the_range_of_their_squares(backend, gain):
    q, k, v = qkv(40, 256)
    backend.check(q * gain, k / gain, v, LIMIT, **LINEAR)


@with_linear
@pytest.mark.parametrize("make", LARGE_LOGITS.values(), ids=LARGE_LOGITS)
def test_large_logits(backend, make):
    inputs = make(*qkv(150, 512, dtype=torch.float32))
    backend.check(*(x.bfloat16() for x in inputs), 0.03, **LINEAR)


@with_linear
@pytest.mark.parametrize("garbage", [1e4, math.inf, math.nan])
@pytest.mark.parametrize("hidden", [False, True], ids=["bool", "-inf"])
def test_what_masked_keys_hold_changes_no_bit(backend, garbage, hidden):
    (q, k, v), keep = qkv(150, 512), torch.arange(512) < 300
    mask = additive(keep) if hidden else keep
    clean = backend.attend(q, k, v, attn_mask=mask, **LINEAR)
    k[:, :, ~keep] = v[:, :, ~keep] = garbage
    assert_same_bits(backend.attend(q, k, v, attn_mask=mask, **LINEAR), clean)


@with_linear
@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_a_token_that_is_not_finite_spoils_the_rows_that_see_it(backend, which, value):
    inputs = qkv(150, 256)
    inputs[which][0, 1, 77, 5] = value
    spoiled = backend.attend(*inputs, **LINEAR)[0].isnan().any(-1)
    assert not spoiled[0].any()
    assert spoiled[1].tolist() == [which > 0 or row == 77 for row in range(150)]
