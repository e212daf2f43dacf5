"""Unmasked attention over ordinary data: widths, lengths, causality, grouped heads, scale, LSE."""

import pytest
import torch
from support import (
    CONSTANT,
    HARD,
    ORDINARY,
    assert_close,
    assert_same_bits,
    every_backend,
    every_width,
    qkv,
)

from sageattn256.core.accuracy import relative_error

pytestmark = every_backend


@pytest.mark.parametrize("head_dim", [8, 40, 64, 72, 80, 128, 136, 160, 248, 256])
def test_any_head_dim_is_close_to_float64(backend, head_dim):
    backend.check(*qkv(head_dim=head_dim))


@pytest.mark.parametrize("head_dim", [3, 63, 255])
def test_odd_head_dims_work(backend, head_dim):
    backend.check(*qkv(head_dim=head_dim))


def test_a_single_channel_works(backend):
    # A row is one number here, and a head's rows all share one error, so it takes many heads to
    # measure it and single rows say nothing.
    q, k, v = qkv(head_dim=1, heads=96)
    assert relative_error(backend.attend(q, k, v), backend.exact(q, k, v)) <= ORDINARY


@every_width
def test_lengths_around_every_tile_edge(backend, head_dim):
    edges = [(1, 300), (7, 5), (63, 33), (64, 64), (65, 127), (128, 128), (129, 129), (191, 77)]
    for queries, keys in [*edges, (192, 256), (193, 257), (385, 31), (20, 1100)]:
        # A few rows would measure the error with too much noise of their own.
        backend.check(*qkv(queries, keys, head_dim, heads=2 + 62 // queries))


@every_width
def test_one_key_gives_its_value(backend, head_dim):
    backend.check(*qkv(70, 1, head_dim), CONSTANT)


def test_one_query_and_one_key(backend):
    backend.check(*qkv(1, 1, heads=1), CONSTANT)


@every_width
def test_causal_is_aligned_top_left(backend, head_dim):
    for queries, keys in [(1, 1), (450, 450), (256, 256), (70, 400), (400, 70), (1, 200)]:
        backend.check_lse(*qkv(queries, keys, head_dim), is_causal=True)


def test_causal_rows_ignore_keys_beyond_the_last_query(backend):
    q, k, v = qkv(100, 300)
    clean = backend.attend(q, k, v, is_causal=True)
    k[:, :, 100:] = v[:, :, 100:] = torch.nan
    assert_same_bits(backend.attend(q, k, v, is_causal=True), clean)


@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 3), (6, 2), (5, 1)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_query_heads_share_keys_in_groups(backend, heads, kv_heads, is_causal):
    tensors = qkv(140, 200, batch=2, heads=heads, kv_heads=kv_heads)
    backend.check_lse(*tensors, is_causal=is_causal)


@pytest.mark.parametrize("sm_scale", [0.02, 1e-12, 0.0, -0.0, -0.1])
def test_sm_scale_may_be_tiny_zero_or_negative(backend, sm_scale):
    backend.check_lse(*qkv(), sm_scale=sm_scale)


@pytest.mark.parametrize("sm_scale", [0.0, -0.1])
def test_causal_keys_stay_hidden_under_a_zero_or_negative_scale(backend, sm_scale):
    backend.check_lse(*qkv(200, 200), sm_scale=sm_scale, is_causal=True)


def test_the_default_scale_comes_from_the_unpadded_head_dim(backend):
    tensors = qkv(head_dim=40)
    assert_same_bits(backend.attend(*tensors), backend.attend(*tensors, sm_scale=40**-0.5))


def test_a_scale_held_in_a_tensor_is_read_on_every_call(backend):
    q, k, v = qkv()
    scale = backend.put(torch.tensor(0.125))
    backend.attend(q, k, v, sm_scale=scale)
    scale.fill_(0.0625)
    assert_close(backend.attend(q, k, v, sm_scale=scale), backend.exact(q, k, v, sm_scale=0.0625))


@every_width
def test_lse_is_of_the_original_logits(backend, head_dim):
    q, k, v = qkv(head_dim=head_dim, batch=2)
    backend.check_lse(q, k + 5, v)  # K's mean, which the recipe takes out, moves the LSE by ~5


def test_asking_for_the_lse_leaves_the_output_alone(backend):
    tensors = qkv()
    assert_same_bits(backend.attend(*tensors, return_lse=True)[0], backend.attend(*tensors))


def test_halves_of_the_keys_merge_by_their_lse(backend):
    q, k, v = qkv(keys=400)
    k[:, :, 200:] += 0.5
    halves = [
        backend.attend(q, *half, return_lse=True)
        for half in zip(k.chunk(2, 2), v.chunk(2, 2), strict=True)
    ]
    outs, lses = map(torch.stack, zip(*halves, strict=True))
    assert_close((outs * lses.softmax(0)[..., None]).sum(0), backend.exact(q, k, v), HARD)
