"""From empty tensors to offsets beyond 32 bits, and the ways work is spread over a GPU."""

import math

import pytest
import torch
from support import (
    HARD,
    assert_close,
    every_backend,
    every_kernel,
    every_width,
    qkv,
)

from sageattn256 import UnsupportedError, sageattn
from sageattn256.core.accuracy import exact_attention
from sageattn256.ops.checks import MAX_TOKENS


@every_backend
@pytest.mark.parametrize("empty", ["batch", "heads", "queries", "head_dim"])
def test_empty_tensors_give_an_empty_output(backend, empty):
    q, k, v = qkv(**{empty: 0})
    out, lse = backend.attend(q, k, v, return_lse=True)
    assert (out.shape, out.dtype, lse.shape) == (q.shape, q.dtype, q.shape[:3])


@every_backend
def test_no_keys_give_zero(backend):
    out, lse = backend.attend(*qkv(keys=0), return_lse=True)
    assert out.shape == (1, 2, 150, 64)
    assert (out == 0).all()
    assert (lse == -math.inf).all()


@every_backend
@pytest.mark.parametrize(("batch", "heads"), [(255, 257), (65_536, 1), (1, 65_537)])
def test_batch_times_heads_may_exceed_a_grid_dimension(backend, batch, heads):
    backend.check(*qkv(1, 2, 8, batch=batch, heads=heads), HARD)
    torch.cuda.empty_cache()


@every_kernel
def test_masks_work_beyond_a_grid_dimension(backend):
    mask = torch.rand(7, 9_400, 2, 3) < 0.7
    backend.check(*qkv(2, 3, 8, batch=7, heads=9_400), HARD, attn_mask=mask)
    torch.cuda.empty_cache()


@every_backend
@every_width
def test_few_queries_against_many_keys(backend, head_dim):
    q, k, v = qkv(5, 9_001, head_dim, kv_heads=1)
    k[:, :, 8_000:] *= 1.25  # so that the parts of the keys differ in weight
    backend.check_lse(q, k, v, HARD)


@every_backend
def test_few_queries_merge_parts_of_the_keys_that_are_wholly_masked(backend):
    position = torch.arange(9_001)
    keep = torch.stack([position < 100, position > 8_500, position < 0, position % 4_000 < 300])
    for mask in (keep, keep[1]):
        backend.check_lse(*qkv(4, 9_001), HARD, attn_mask=mask)


@every_backend
def test_few_queries_merge_parts_of_the_keys_under_the_lowest_float(backend):
    mask = torch.full((2, 9_001), torch.finfo(torch.bfloat16).min, dtype=torch.bfloat16)
    mask[0, 5_000:5_300] = 0
    q, k, v = qkv(2, 9_001)
    v[:, :, 8_900:] += 10  # a short last part must count for no more than its keys
    backend.check(q, k, v, HARD, attn_mask=mask)


@every_kernel
@every_width
@pytest.mark.parametrize("pattern", ["plain", "causal", "segments"])
def test_more_query_blocks_than_multiprocessors_with_a_ragged_last_wave(backend, head_dim, pattern):
    # An H100 has 132. These are 140, 441 and 209 blocks of 128 queries, or 98, 294 and 143 of 192.
    for heads, queries, keys in [(7, 2_500, 2_100), (21, 2_650, 700), (11, 2_400, 2_100)]:
        mask = None
        if pattern == "segments":
            mask = (torch.arange(queries)[:, None] > 900) == (torch.arange(keys) > 400)
        tensors = qkv(queries, keys, head_dim, heads=heads)
        backend.check(*tensors, is_causal=pattern == "causal", attn_mask=mask)
    torch.cuda.empty_cache()


@every_kernel
def test_a_fused_projection_of_200_000_tokens_is_right_to_its_last_row(backend):
    device, tokens = backend.device, 200_000
    if torch.cuda.get_device_properties(device).total_memory < 20 << 30:
        pytest.skip("needs 20 GiB of GPU memory")
    fused = torch.randn(1, tokens, 3, 56, 128, dtype=torch.bfloat16, device=device)
    assert fused.numel() > 1 << 32
    q, k, v = fused.permute(2, 0, 3, 1, 4)
    # Causal halves the work, and its last rows still read every key.
    out = sageattn(q, k, v, is_causal=True, backend=backend.name)

    # The inputs' offsets pass 2^31 bytes after row 49,932, then 2^31 and 2^32 elements.
    rows = torch.tensor([300, 49_933, 99_865, 149_797, 199_729, tokens - 1], device=device)
    visible = torch.arange(tokens, device=device) <= rows[:, None]
    pairs = []
    for head in (slice(0, 1), slice(30, 31), slice(55, 56)):
        expected = exact_attention(q[:, head, rows], k[:, head], v[:, head], attn_mask=visible)
        pairs.append((out[:, head, rows].cpu(), expected.cpu()))
    del fused, q, k, v, out
    torch.cuda.empty_cache()
    found, expected = (torch.cat(each, 1) for each in zip(*pairs, strict=True))
    for row in range(len(rows)):
        assert_close(found[:, :, row], expected[:, :, row], HARD)


@every_backend
@pytest.mark.parametrize(
    ("heads", "queries", "keys"),
    [(1, MAX_TOKENS + 1, 1), (1, 1, MAX_TOKENS + 1), (1 << 20, 1 << 15, 1), (1 << 30, 1, 1)],
)
def test_sizes_beyond_the_limits_are_refused_before_anything_is_allocated(
    backend, heads, queries, keys
):
    one = backend.put(torch.zeros(256))
    q, k = one.expand(1, heads, queries, 256), one.expand(1, heads, keys, 256)
    with pytest.raises(UnsupportedError, match=f"too many tokens.*{max(heads, queries, keys)}"):
        sageattn(q, k, k, backend=backend.name)
