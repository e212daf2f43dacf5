"""dQ, dK and dV against float64."""

import math
from contextlib import nullcontext
from itertools import pairwise

import pytest
import torch
from gradient_support import (
    PEAKED,
    assert_gradients,
    check,
    every_backward,
    exact,
    falling_back,
    found,
    gradients,
)
from support import additive, assert_same_bits, coin, every_width, normal, qkv, shifted

from sageattn256 import sageattn, sageattn_varlen
from sageattn256.core.accuracy import exact_attention

pytestmark = every_backward


@pytest.fixture(autouse=True, params=["judged", "fallback"])
def way(request):
    with falling_back(True) if request.param == "fallback" else nullcontext():
        yield


@every_width
@pytest.mark.parametrize("is_causal", [False, True])
def test_every_width_with_ragged_tiles_and_grouped_heads(backend, head_dim, is_causal):
    check(backend, qkv(270, 333, head_dim, batch=2, heads=4, kv_heads=2), is_causal=is_causal)


@pytest.mark.parametrize("head_dim", [40, 160])
def test_padded_widths(backend, head_dim):
    check(backend, qkv(head_dim=head_dim))


@pytest.mark.parametrize(("queries", "keys"), [(1, 700), (128, 128), (900, 20), (129, 65)])
def test_lengths(backend, queries, keys):
    check(backend, qkv(queries, keys, heads=4))


def test_more_queries_than_keys_under_a_causal_mask(backend):
    check(backend, qkv(400, 150), is_causal=True)


@pytest.mark.parametrize("sm_scale", [0.05, -0.1, 0.0])
def test_scales(backend, sm_scale):
    inputs, grad = qkv(), normal(1, 2, 150, 64)
    if sm_scale:
        check(backend, inputs, grad, sm_scale=sm_scale)
    else:
        dq, dk, dv = found(backend, inputs, grad, sm_scale=0.0)
        assert max(dq.abs().max(), dk.abs().max()) < 1e-30
        torch.testing.assert_close(
            dv.double(), exact(inputs, grad, sm_scale=0.0)[2], atol=3e-3, rtol=0.02
        )


@pytest.mark.parametrize("pv_dtype", ["fp8", "fp16"])
def test_any_format_of_the_forward_pass(backend, pv_dtype):
    backend.require(backend.device, pv_dtype=pv_dtype)
    check(backend, qkv(), pv_dtype=pv_dtype)


def test_mixed_dtypes_and_an_odd_width_at_odd_addresses(backend):
    q, k, v = qkv(head_dim=37, dtype=torch.float32)
    check(backend, [shifted(q), shifted(k.half()), shifted(v)], shifted(torch.randn(q.shape)))


def test_gradients_keep_the_order_of_a_fused_projection(backend):
    inputs, grad = normal(2, 150, 3, 4, 64).unbind(2), normal(2, 4, 150, 64).transpose(1, 2)
    results = found(backend, inputs, grad, tensor_layout="NHD")
    expected = exact([x.transpose(1, 2) for x in inputs], grad.transpose(1, 2))
    assert_gradients([x.transpose(1, 2) for x in results], expected)
    assert all(x.is_contiguous() for x in results)


def test_the_gradient_of_a_sum(backend):
    q, k, v = qkv()
    check(backend, (q, k, v), torch.ones((), dtype=q.dtype).expand(q.shape))


@pytest.mark.parametrize("gain", [1e-12, 1e-22, 1e15])
def test_the_size_of_the_gradient_does_not_matter(backend, gain):
    check(backend, qkv(), normal(1, 2, 150, 64) * gain)


def test_float16_with_a_scaled_loss(backend):
    check(backend, qkv(dtype=torch.float16), normal(1, 2, 150, 64, dtype=torch.float16) * 4096)


def test_a_tiny_loss_on_rows_that_the_statistics_miss(backend):
    rows = (torch.arange(900)[:, None] == torch.tensor([1, 2, 3, 4])).any(1, keepdim=True)
    check(backend, qkv(900, 200), normal(1, 2, 900, 64) * rows * 1e-15)


def test_rows_of_unlike_gradients(backend):
    check(backend, qkv(), (normal(1, 2, 150, 64) * torch.randn(150, 1).exp()).bfloat16())


def test_keys_and_values_far_from_the_origin(backend):
    q, k, v = qkv()
    check(backend, (q, k + 8, v + 1))


def test_outlier_channels(backend):
    q, k, v = qkv()
    gain = torch.ones(64, dtype=q.dtype).index_fill(0, torch.tensor([3, 40]), 16)
    check(backend, (q * gain, k / gain, v / gain), normal(1, 2, 150, 64) * gain, PEAKED)


def test_peaked_attention(backend):
    q, k, v = qkv(300, 600)
    check(backend, (q * 4, k, v), limits=PEAKED)
    with falling_back(False):
        check(backend, (q * 4, k, v), limits=PEAKED)


@pytest.mark.parametrize("of_output", [True, False])
def test_the_gradient_of_the_lse(backend, of_output):
    q, k, v = qkv()
    inputs, grad = (q, k + 1, v), normal(1, 2, 150, 65)

    def ours(*inputs, backend):
        out, lse = sageattn(*inputs, return_lse=True, backend=backend)
        return torch.cat([out if of_output else out.detach(), lse[..., None]], -1)

    def theirs(q, k, v):
        lse = (q @ k.mT / 8).logsumexp(-1, keepdim=True)
        return torch.cat([exact_attention(q, k, v) * of_output, lse], -1)

    expected = gradients(theirs, [x.double() for x in inputs], grad)
    results = found(backend, inputs, grad, ours)
    assert of_output or results[2].abs().max() < 1e-30
    assert_gradients([*results[:2], results[2] * of_output], expected)


MASKS = {
    "keys": lambda: coin(2, 1, 1, 333),
    "keys of each head": lambda: coin(2, 4, 1, 333),
    "random": lambda: coin(2, 4, 270, 333),
    "segments": lambda: (torch.arange(270)[:, None] >= 140) == (torch.arange(333) >= 128),
    "rows": lambda: coin(270, 1),
    "bias": lambda: normal(1, 4, 270, 333) / 2,
    "-inf": lambda: additive(coin(270, 333) & coin(270, 1) & (torch.arange(333) >= 130)),
}


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("kind", MASKS)
def test_masks(backend, kind, is_causal):
    inputs, mask = qkv(270, 333, batch=2, heads=4, kv_heads=2), MASKS[kind]()
    if is_causal and kind == "-inf":  # as a whole, so that the judge knows the fully masked rows
        mask = mask + additive(torch.ones(270, 333, dtype=torch.bool).tril())
    check(backend, inputs, attn_mask=mask, is_causal=is_causal)


@pytest.mark.parametrize("block_size", [(128, 128), (64, 64), (64, 256), (192, 64)], ids=str)
@pytest.mark.parametrize("also", ["alone", "causal", "masked"])
def test_block_masks(backend, block_size, also):
    (rows, keys), inputs = block_size, qkv(400, 530, heads=4, kv_heads=2)
    blocks, grad = coin(4, -(-400 // rows), -(-530 // keys), chance=0.5), normal(1, 4, 400, 64)
    keep = blocks.repeat_interleave(rows, 1).repeat_interleave(keys, 2)[:, :400, :530]
    mask, is_causal = coin(400, 530) if also == "masked" else None, also == "causal"
    options = {"block_mask": blocks, "block_size": block_size, "attn_mask": mask}
    results = found(backend, inputs, grad, is_causal=is_causal, **options)
    keep = keep if mask is None else keep & mask
    assert_gradients(results, exact(inputs, grad, attn_mask=keep, is_causal=is_causal))


@pytest.mark.parametrize("garbage", [1e4, math.inf, math.nan])
@pytest.mark.parametrize("kind", ["keys", "bool", "-inf", "lowest"])
def test_masked_keys_and_fully_masked_rows_get_zeros_whatever_they_hold(backend, kind, garbage):
    if kind == "lowest" and garbage != 1e4:
        garbage = 0  # a finite bias hides nothing that is not finite, as in torch
    (q, k, v), grad = qkv(), normal(1, 2, 150, 64)
    keys, rows = coin(333), coin(150) | (kind == "keys")
    keep = keys if kind == "keys" else keys & rows[:, None]
    hidden = {"-inf": -math.inf, "lowest": torch.finfo(torch.bfloat16).min}.get(kind)
    mask = keep if hidden is None else additive(keep, hidden=hidden)
    expected = exact((q, k, v), grad, attn_mask=keep)
    k[:, :, ~keys] = v[:, :, ~keys] = garbage
    grad[:, :, ~rows] = 0 if kind == "lowest" else garbage  # such rows have an output, as in torch
    dq, dk, dv = found(backend, (q, k, v), grad, attn_mask=mask)
    assert_gradients((dq, dk, dv), expected)
    for x, used in ((dq, rows), (dk, keys), (dv, keys)):
        assert not x[:, :, ~used].any()


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_a_gradient_that_is_not_finite_stays_visible(backend, value):
    grad = normal(1, 2, 150, 64)
    grad[0, 1, 77, 5] = value
    dq, dk, dv = found(backend, qkv(), grad)
    for x in (dq[0, 1, 77], dk[0, 1], dv[0, 1]):
        assert not x.isfinite().all(-1).any()
    assert all(x[0, 0].isfinite().all() for x in (dq, dk, dv))


@pytest.mark.parametrize("which", range(3))
def test_an_input_that_is_not_finite_shows_in_the_gradients(backend, which):
    inputs = qkv()
    inputs[which][0, 1, 77, 5] = math.inf
    dq, dk, _ = found(backend, inputs, normal(1, 2, 150, 64))
    assert not dq[0, 1].isfinite().all()
    assert not dk[0, 1].isfinite().all()


def test_a_float16_gradient_that_overflows_is_not_clamped(backend):
    inputs = qkv(300, 3, dtype=torch.float16)
    dv = found(backend, inputs, torch.full((1, 2, 300, 64), 3e4, dtype=torch.float16))[2]
    assert not dv.isfinite().any()


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_packed_sequences(backend, is_causal, masked):
    # An empty sequence, one with no keys, one with no queries, and tokens beyond the last.
    cuts = torch.tensor([[0, 140, 140, 150, 150, 420], [0, 200, 200, 200, 230, 360]])
    inputs, grad = (normal(430, 4, 64), normal(370, 2, 64), normal(370, 2, 64)), normal(430, 4, 64)
    mask = coin(5, 1, 270, 200) if masked else None

    def ours(*inputs, backend, **options):
        return sageattn_varlen(*inputs, *cuts, 270, 200, is_causal, backend=backend, **options)

    def theirs(q, k, v):
        out = torch.zeros_like(q)
        for i, (rows, keys) in enumerate(zip(*map(pairwise, cuts.tolist()), strict=True)):
            own = [
                x[slice(*at)].transpose(0, 1)[None] for x, at in ((q, rows), (k, keys), (v, keys))
            ]
            part = mask[i, :, : own[0].shape[2], : own[1].shape[2]] if masked else None
            result = exact_attention(*own, is_causal=is_causal, attn_mask=part)
            out[slice(*rows)] = result[0].transpose(0, 1)
        return out

    results = found(backend, inputs, grad, ours, attn_mask=mask)
    assert_gradients(results, gradients(theirs, [x.double() for x in inputs], grad))
    assert not results[0][140:150].any()
    assert not any(x[200:230].any() or x[360:].any() for x in results[1:])


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_nothing_to_attend_over(backend, queries, keys):
    inputs = qkv(queries, keys)
    results = found(backend, inputs, torch.ones_like(inputs[0]))
    for result, x in zip(results, inputs, strict=True):
        assert_same_bits(result, torch.zeros_like(x))


def test_every_run_gives_the_same_bits(backend):
    inputs, grad = qkv(300, 400, heads=4, kv_heads=1), normal(1, 4, 300, 64)
    first = found(backend, inputs, grad)
    for _ in range(2):
        for x, y in zip(found(backend, inputs, grad), first, strict=True):
            assert_same_bits(x, y)
