"""Values that break naive quantization, and how far a NaN spreads."""

import math

import pytest
import torch
from support import (
    CONSTANT,
    HARD,
    additive,
    assert_close,
    assert_same_bits,
    coin,
    every_backend,
    every_width,
    normal,
    qkv,
)

pytestmark = every_backend
narrow_and_wide = pytest.mark.parametrize("head_dim", [64, 256], ids="d{}".format)
non_finite = pytest.mark.parametrize("poison", [math.nan, math.inf])


def along(axis, x, indices, gain):
    """`x` with these heads (1), tokens (2) or channels (3) multiplied by `gain`."""
    x = x.clone()
    x.movedim(axis, 0)[indices] *= gain
    return x


OUTLIERS = [2, 9, 33, 58]
CASES = {
    "V far beyond float16": lambda q, k, v: (q, k, v * 1e30),
    "V far below float16": lambda q, k, v: (q, k, v * 1e-25),
    "huge Q and tiny K": lambda q, k, v: (q * 1e15, k * 1e-15, v),
    "tiny Q and huge K": lambda q, k, v: (q * 1e-15, k * 1e15, v),
    "tiny Q and K": lambda q, k, v: (q * 1e-25, k * 1e-25, v),
    "K with an offset": lambda q, k, v: (q, k - 40, v),
    "K with an offset a channel": lambda q, k, v: (q, k + 20 * k[:, :, :1], v),
    "outlier channels in K": lambda q, k, v: (
        along(3, q, OUTLIERS, 1 / 64),
        along(3, k, OUTLIERS, 64),
        v,
    ),
    "outlier channels in Q": lambda q, k, v: (
        along(3, q, OUTLIERS, 64),
        along(3, k, OUTLIERS, 1 / 64),
        v,
    ),
    "outlier channels in V": lambda q, k, v: (q, k, along(3, v, OUTLIERS, 1000)),
    "Q zero": lambda q, k, v: (q * 0, k, v),
    "K zero": lambda q, k, v: (q, k * 0, v),
    "a zero head": lambda *tensors: [along(1, x, 0, 0) for x in tensors],
    "zero channels": lambda *tensors: [along(3, x, OUTLIERS, 0) for x in tensors],
    "zero tokens": lambda *tensors: [along(2, x, slice(100, 290), 0) for x in tensors],
    "identical keys": lambda q, k, v: (q, k[:, :, :1].repeat(1, 1, k.shape[2], 1), v),
    "V growing along the keys": lambda q, k, v: (
        q,
        k,
        v * torch.logspace(-3, 3, v.shape[2]).bfloat16()[:, None],
    ),
}


@narrow_and_wide
@pytest.mark.parametrize("case", CASES)
def test_hostile_values_stay_close_to_float64(backend, case, head_dim):
    backend.check(*CASES[case](*qkv(140, 700, head_dim)), HARD)


def test_all_zero_tensors_give_zero(backend):
    zeros = [torch.zeros_like(x) for x in qkv()]
    out, lse = backend.attend(*zeros, return_lse=True)
    assert (out == 0).all()
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(333)), atol=1e-3, rtol=0)


def test_each_head_has_its_own_scales(backend):
    q, k, v = qkv()
    tensors = along(1, q, 0, 1e-9), along(1, k, 0, 1e9), along(1, v, 0, 1e12)
    out, expected = backend.attend(*tensors), backend.exact(*tensors)
    for head in range(2):
        assert_close(out[:, head], expected[:, head])


@narrow_and_wide
def test_an_outlier_query_costs_the_other_rows_nothing(backend, head_dim):
    q, k, v = qkv(head_dim=head_dim)
    out = backend.attend(along(2, q, 0, 1e4), k, v)
    assert out.isfinite().all()
    assert_close(out[:, :, 1:], backend.exact(q, k, v)[:, :, 1:])


@narrow_and_wide
@pytest.mark.parametrize("token", [0, 201, 699])
def test_an_outlier_value_that_nobody_attends_to_costs_nothing(backend, head_dim, token):
    q, k, v = qkv(140, 700, head_dim)
    q[..., 5], k[:, :, token, 5] = 3, -8 * head_dim**0.5
    backend.check(q, k, along(2, v, token, 100), HARD)


@narrow_and_wide
def test_an_attention_sink_leaves_the_other_keys_their_weight(backend, head_dim):
    q, k, v = qkv(140, 700, head_dim)
    q[..., 0], k[:, :, 0, 0], v[:, :, 0] = 4, 2 * head_dim**0.5, 0  # a logit of 8, a value of 0
    backend.check(q, k, v, 2 * HARD)


def with_sinks(tokens, queries, keys, head_dim):
    """These keys take nearly all the weight and have almost no value, where the rest has a mean."""
    q, k, v = qkv(queries, keys, head_dim)
    v += normal(1, 2, 1, head_dim) / 2
    q[..., 0] += 8
    k[:, :, tokens] = (torch.arange(head_dim) == 0).to(k) * 1.5 * head_dim**0.5
    return q, k, along(2, v, tokens, 0.01)


@every_width
@pytest.mark.parametrize(
    ("tokens", "queries", "keys"),
    [([0], 140, 700), ([5, 333, 699], 140, 700), ([1, 4000], 30, 4100)],
    ids=["first", "several", "KV splits"],
)
def test_a_sinks_empty_value_is_not_given_the_means_size(backend, head_dim, tokens, queries, keys):
    backend.check(*with_sinks(tokens, queries, keys, head_dim), 0.035)


@pytest.mark.parametrize("masking", ["causal", "bool", "additive"])
def test_a_sink_counts_only_for_the_rows_that_see_it(backend, masking):
    keep = coin(300, 300)
    options = {"bool": {"attn_mask": keep}, "additive": {"attn_mask": additive(keep)}}
    q, k, v = with_sinks([0, 130], 300, 300, 64)
    backend.check(q, k, v, HARD, **options.get(masking, {"is_causal": True}))


@every_width
@pytest.mark.parametrize("mean", [0, 1])
@pytest.mark.parametrize("is_causal", [False, True])
def test_values_of_uneven_size(backend, head_dim, mean, is_causal):
    q, k, v = qkv(300, 700, head_dim)
    backend.check_lse(q, k, (v + mean) * normal(1, 2, 700, 1).exp(), HARD, is_causal=is_causal)


@narrow_and_wide
@pytest.mark.parametrize("bias", [-100, -1e3, -1e4, -1e9])
def test_padding_behind_any_large_bias_shapes_no_mean(backend, head_dim, bias):
    q, k, v = qkv(140, 700, head_dim)
    keep = torch.arange(700) < 150
    k, v = (x.where(keep[:, None], x / 10 + 5 * normal(head_dim)) for x in (k, v))
    backend.check(q, k, v, attn_mask=additive(keep, hidden=bias))


def test_one_large_bias_on_every_key_changes_nothing(backend):
    q, k, v = qkv()
    backend.check(q, k + 30, v, attn_mask=torch.full((333,), -100.0).bfloat16())


def test_a_key_behind_a_finite_bias_wins_with_a_larger_logit(backend):
    q, k, v = qkv(140, 700)
    q[..., 0], k[:, :, 500, 0] = 8, 20_000
    backend.check(q, k, v, attn_mask=additive(torch.arange(700) < 128, hidden=-1e4))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("sign", [1, -1])
def test_v_at_the_end_of_its_range_stays_finite(backend, dtype, sign):
    q, k, v = qkv(dtype=dtype)
    top = sign * torch.finfo(dtype).max
    backend.check(q, k, torch.full_like(v, top), CONSTANT)
    backend.check(q, k, (top * (1 - v.double().abs() / 50)).to(dtype), CONSTANT)


def test_float16_logits_may_exceed_float16(backend):
    q, k, v = qkv(dtype=torch.float16)
    backend.check(q * 1000, k * 1000, v, sm_scale=1e-7)


@narrow_and_wide
@pytest.mark.parametrize("gain", [30, 1e4, 1e15])
def test_huge_logits_pick_the_best_key(backend, head_dim, gain):
    _, k, v = qkv(head_dim=head_dim)
    q = k[:, :, torch.randperm(333)[:150]]  # each query has one clear match
    backend.check(q * gain, k * gain, v)


@pytest.mark.parametrize("is_causal", [False, True])
def test_huge_logits_without_a_clear_winner_stay_within_v(backend, is_causal):
    q, k, v = qkv(300, 300)
    out, lse = backend.attend(q * 1e12, k * 1e12, v, is_causal=is_causal, return_lse=True)
    assert lse.isfinite().all()
    assert out.abs().max() <= 1.02 * v.abs().max()
    assert out.float().norm(dim=-1).min() > 0.5 * v.float().norm(dim=-1).min()


@narrow_and_wide
@pytest.mark.parametrize("slope", [0.5, -0.5], ids=["rising", "falling"])
def test_logits_may_drift_by_hundreds_along_the_keys(backend, head_dim, slope):
    q, k, v = qkv(140, 1000, head_dim)
    level = (torch.arange(1000) // 200 * 200 * slope).bfloat16()
    backend.check(q, k, v, HARD, attn_mask=level)


def test_a_biased_v_does_not_drift_over_200_000_keys(backend):
    q, k, v = qkv(16, 200_000, heads=1)
    backend.check(q, k, v + 3, CONSTANT)


@narrow_and_wide
@non_finite
def test_a_non_finite_query_spoils_its_own_row_alone(backend, head_dim, poison):
    q, k, v = qkv(head_dim=head_dim, kv_heads=1)
    expected = backend.exact(q, k, v)
    bad = torch.zeros(1, 2, 150, dtype=torch.bool)
    bad[0, 0, [0, 77]] = bad[0, 1, 149] = True
    q[..., 3][bad] = poison
    out = backend.attend(q, k, v)
    assert out[bad].isnan().all()
    assert_close(out[~bad], expected[~bad])


@non_finite
@pytest.mark.parametrize("which", range(3), ids=list("qkv"))
@pytest.mark.parametrize("where", [(1,), (0, 1), (1, 0, 99, 7)], ids=["entry", "head", "element"])
def test_non_finite_values_stay_in_their_head_and_batch_entry(backend, poison, which, where):
    tensors = qkv(batch=2)
    clean = backend.attend(*tensors)
    tensors[which][where] = poison
    out = backend.attend(*tensors)
    assert not out[where[:2]].isfinite().all()
    out[where[:2]] = clean[where[:2]]
    assert_same_bits(out, clean)


@pytest.mark.parametrize("which", [1, 2], ids=list("kv"))
@pytest.mark.parametrize("masked_by", ["causal", "mask"])
def test_a_nan_key_spoils_only_the_rows_that_see_it(backend, which, masked_by):
    tensors = qkv(300, 300)
    causal = masked_by == "causal"
    keep = torch.ones(300, 300, dtype=torch.bool).tril() if causal else coin(300, 300)
    expected = backend.exact(*tensors, attn_mask=keep)
    tensors[which][:, :, 170] = math.nan
    out = backend.attend(*tensors, is_causal=causal, attn_mask=None if causal else keep)
    sees = keep[:, 170]
    assert out[:, :, sees].isnan().all()
    assert_close(out[:, :, ~sees], expected[:, :, ~sees])


def test_nan_in_a_mask_spoils_its_own_row_alone(backend):
    q, k, v = qkv()
    bias = normal(150, 333)
    expected = backend.exact(q, k, v, attn_mask=bias)
    bias[0, 200] = math.nan
    out = backend.attend(q, k, v, attn_mask=bias)
    assert out[:, :, 0].isnan().all()
    assert_close(out[:, :, 1:], expected[:, :, 1:], HARD)


@pytest.mark.parametrize("seed", range(8))
def test_the_largest_sampled_tokens_do_not_set_the_channels_spreads(backend, seed):
    torch.manual_seed(seed)
    # Whole groups of keys, which share their scales and so have no bits to spare.
    backend.check(*CASES["V growing along the keys"](*qkv(140, 704, 256)), HARD)
