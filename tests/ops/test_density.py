"""`density`: attention that computes a share of its pairs in full, and pools the others' keys."""

import math
import statistics

import pytest
import torch
from sparse_support import clustered
from support import (
    CONSTANT,
    HARD,
    LSE_TOLERANCE,
    assert_close,
    assert_same_bits,
    coin,
    emptied,
    every_width,
    exact_lse,
    on_backends,
    qkv,
    shifted,
)

from sageattn256 import UnsupportedError, sageattn
from sageattn256.backends import head_groups
from sageattn256.core.accuracy import exact_attention, relative_error
from sageattn256.ops import forward

every_sparse_backend = on_backends("reference", "hopper", "mma")
every_sparse_kernel = on_backends("hopper", "mma")
both_ways = pytest.mark.parametrize("wanted", [{"density": 0.2}, {"max_error": 0.025}], ids=str)

TOKENS, DENSITY = 1500, 0.5
CLUSTERED = 0.03  # the largest error on `clustered` inputs there


def check(backend, q, k, v, limit=CLUSTERED, **options):
    """Pooling errs unevenly, so single rows are only held to be finite."""
    out = backend.attend(q, k, v, **{"density": DENSITY, **options})
    assert (out.shape, out.dtype) == (q.shape, q.dtype)
    assert relative_error(out, backend.exact(q, k, v, **options)) < limit
    return out


@every_sparse_backend
@every_width
def test_the_output_and_the_lse_are_near_the_dense_ones(backend, head_dim):
    q, k, v = clustered(TOKENS, head_dim, heads=2, kv_heads=1)
    out, lse = backend.attend(q, k, v, density=DENSITY, return_lse=True)
    assert relative_error(out, backend.exact(q, k, v)) < CLUSTERED
    assert (lse - exact_lse(q, k)).abs().mean() < LSE_TOLERANCE


@every_sparse_backend
def test_a_higher_density_errs_less_and_1_is_the_dense_call(backend):
    tensors = qkv(TOKENS, TOKENS, heads=1)
    exact = backend.exact(*tensors)
    outs = [backend.attend(*tensors, density=density) for density in (0.3, 0.6, 0.9, 1)]
    errors = [relative_error(out, exact) for out in outs]
    assert errors == sorted(set(errors), reverse=True)
    assert_same_bits(outs[-1], backend.attend(*tensors))


@every_sparse_backend
@pytest.mark.parametrize("tokens", [1, 31, 64, 129, 193, 385, 1025])
def test_pooled_keys_stand_for_all_others_at_any_length(backend, tokens):
    q, k, v = qkv(tokens, tokens, batch=2)
    q = q[:, :, :1].expand_as(q)  # pooling is exact for the mean query
    out, lse = backend.attend(q, k, v + 1, density=0.01, return_lse=True)
    assert_close(out, backend.exact(q, k, v + 1))
    assert (lse - exact_lse(q, k)).abs().max() < LSE_TOLERANCE


@every_sparse_backend
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_dtypes_widths_and_strides(backend, dtype):
    q, k, v = map(shifted, clustered(TOKENS, 44, heads=1, dtype=dtype))
    check(backend, q, k, v, sm_scale=0.2)


@every_sparse_backend
def test_the_layout_changes_nothing(backend):
    tensors = clustered(700, batch=2)
    nhd = (x.transpose(1, 2).contiguous() for x in tensors)
    out = backend.attend(*nhd, tensor_layout="NHD", density=DENSITY)
    assert_same_bits(out.transpose(1, 2), backend.attend(*tensors, density=DENSITY))


@every_sparse_backend
@pytest.mark.parametrize("text", [slice(77), slice(-77, None), slice(500, 577)], ids=str)
def test_dense_tokens_are_in_full_as_queries_and_as_keys(backend, text):
    q, k, v = qkv(1000, 1000, heads=1)
    out = backend.attend(q, k, v, density=0.01, dense_tokens=text)
    assert_close(out[:, :, text], backend.exact(q, k, v)[:, :, text])
    assert relative_error(out, backend.exact(q, k, v)) > 0.3

    q[..., 0], k[:, :, text, 0] = 10, 10  # all the weight lies on the text
    backend.check(q, k, v, HARD, density=0.01, dense_tokens=text)


@every_sparse_backend
@pytest.mark.parametrize(("queries", "keys"), [(1300, 2600), (2600, 1300), (1, 700), (700, 1)])
def test_queries_and_keys_may_differ_in_number(backend, queries, keys):
    q, k, v = clustered(2600, heads=4, kv_heads=2)
    mask = coin(1, 1, 1, keys, chance=0.9) | (torch.arange(keys) == 0)
    check(backend, q[:, :, -queries:], k[:, :, :keys], v[:, :, :keys], attn_mask=mask)


@every_sparse_backend
def test_queries_count_as_the_last_tokens(backend):
    q, k, v = qkv(600, 1000, heads=1)
    out, exact = (
        backend.attend(q, k, v, density=0.01, dense_tokens=slice(380, 450)),
        backend.exact(q, k, v),
    )
    assert_close(out[:, :, :50], exact[:, :, :50])
    assert relative_error(out[:, :, 50:], exact[:, :, 50:]) > 0.3


@every_sparse_backend
def test_a_call_of_dense_tokens_alone_pools_nothing(backend):
    backend.check(*qkv(500, 500), density=0.01, dense_tokens=slice(None))


@every_sparse_backend
@pytest.mark.parametrize("garbage", [1e30, math.inf, math.nan])
def test_masked_keys_have_no_say_and_their_queries_are_answered(backend, garbage):
    q, k, v = clustered(TOKENS, batch=2, heads=1)
    mask = torch.stack([coin(TOKENS, chance=0.9), torch.arange(TOKENS) < 1300])[:, None, None]
    options = {"attn_mask": mask, "density": 0.6, "dense_tokens": slice(40)}
    out = check(backend, q, k, v, **options)
    k, v = (x.where(mask.mT, garbage) for x in (k, v))
    assert_same_bits(backend.attend(q, k, v, **options), out)


@every_sparse_backend
def test_a_sequence_without_keys_gives_zeros(backend):
    mask = torch.tensor([False, True]).view(2, 1, 1, 1).expand(2, 1, 1, 500)
    out, lse = backend.attend(*qkv(500, 500, batch=2), attn_mask=mask, density=0.5, return_lse=True)
    assert not out[0].any()
    assert (lse[0] == -math.inf).all()
    assert lse[1].isfinite().all()


@every_sparse_backend
@pytest.mark.parametrize("key", [0, 3])
def test_identical_keys_give_the_mean_value(backend, key):
    q, k, v = qkv(1000, 1000)
    backend.check(q, torch.full_like(k, key), v + 3, CONSTANT, density=0.2)


@every_sparse_backend
def test_zeros_give_zeros(backend):
    zeros = torch.zeros(1, 2, 1000, 64, dtype=torch.bfloat16)
    assert not backend.attend(zeros, zeros, zeros, density=0.2).any()


@every_sparse_backend
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("spoiled", range(3), ids="qkv".__getitem__)
def test_a_value_that_is_not_finite_shows_and_stays_in_its_head(backend, spoiled, value):
    tensors = clustered(700)
    clean = backend.attend(*tensors, density=0.3)
    tensors[spoiled][0, 0, 123, 5] = value
    out = backend.attend(*tensors, density=0.3)
    assert_same_bits(out[:, 1], clean[:, 1])
    broken = ~out[0, 0].isfinite().all(-1)
    assert torch.equal(broken, (torch.arange(700) == 123) | bool(spoiled))


@every_sparse_backend
def test_heads_in_groups_give_the_same_result(backend, monkeypatch):
    tensors = clustered(700, batch=2, heads=4, kv_heads=2)
    options = {"density": 0.4, "attn_mask": coin(2, 1, 1, 700, chance=0.9)}
    whole = backend.attend(*tensors, **options)
    monkeypatch.setattr(head_groups, "MAX_WORKSPACE", 1)
    monkeypatch.setattr(forward, "_prepared", emptied(forward._prepared))
    assert relative_error(backend.attend(*tensors, **options), whole) < 0.002


@every_sparse_backend
def test_a_compiled_call_gives_the_eager_bits_at_any_length(backend):
    def attend(q, k, v, backend):
        return sageattn(q, k, v, density=0.4, dense_tokens=slice(-20, None), backend=backend)

    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (500, 650):
        tensors = clustered(tokens)
        assert_same_bits(backend.call(compiled, *tensors), backend.call(attend, *tensors))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"density": 0}, ValueError, "got 0"),
        ({"density": 1.5}, ValueError, "got 1.5"),
        ({"density": math.nan}, ValueError, "got nan"),
        ({"density": "0.2"}, TypeError, "got '0.2'"),
        ({"density": None, "dense_tokens": slice(9)}, ValueError, "needs a density"),
        ({"dense_tokens": slice(0, 9, 2)}, ValueError, "without a step"),
        ({"block_mask": torch.ones(2, 2, dtype=torch.bool)}, ValueError, "no block_mask"),
        ({"dense_tokens": slice(0.5)}, TypeError, "slice of integers"),
        ({"is_causal": True}, UnsupportedError, "causal"),
        ({"attn_mask": torch.ones(200, 200, dtype=torch.bool)}, UnsupportedError, "mask"),
        ({"attn_mask": torch.zeros(1, 200)}, UnsupportedError, "mask"),
    ],
)
def test_what_it_cannot_do_raises(options, error, message):
    with pytest.raises(error, match=message):
        sageattn(*qkv(200, 200), **{"density": 0.5, **options})


def test_gradients_raise():
    q, k, v = qkv(200, 200)
    with pytest.raises(UnsupportedError, match="gradient"):
        sageattn(q.requires_grad_(), k, v, density=0.5)


def on_the_gpu(backend, *shape, **options):
    tensors = [backend.put(x) for x in clustered(*shape, **options)]
    if not tensors[0].is_cuda:
        pytest.skip("needs CUDA tensors")
    return tensors


@every_sparse_kernel
@both_ways
def test_calls_repeat_bit_for_bit_and_never_wait_for_the_gpu(backend, wanted):
    tensors = on_the_gpu(backend, 20_000, 128, heads=8)
    first = sageattn(*tensors, **wanted, backend=backend.name)
    torch.cuda.set_sync_debug_mode("error")
    try:
        outs = [sageattn(*tensors, **wanted, backend=backend.name) for _ in range(10)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(out, first) for out in outs)


@every_sparse_kernel
@both_ways
def test_a_cuda_graph_selects_anew_for_new_inputs(backend, wanted):
    def inputs(padding):
        return *on_the_gpu(backend, 3000), backend.put(torch.arange(3000)[None] >= padding)

    def attend(q, k, v, mask):
        return sageattn(q, k, v, attn_mask=mask, **wanted, backend=backend.name)

    static, graph = inputs(0), torch.cuda.CUDAGraph()
    attend(*static)
    with torch.cuda.graph(graph):
        out = attend(*static)
    for padding in (700, 5):
        fresh = inputs(padding)
        torch._foreach_copy_(static, fresh)
        graph.replay()
        assert_same_bits(out, attend(*fresh))


@every_sparse_kernel
@both_ways
def test_300_000_tokens_stay_within_the_workspace(backend, wanted):
    q, k, v = (x.expand(1, 6, -1, -1) for x in on_the_gpu(backend, 300_000, 128, heads=1))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = sageattn(q, k, v, **wanted, backend=backend.name)
    assert torch.cuda.max_memory_allocated() - before - out.nbytes <= head_groups.MAX_WORKSPACE
    exact = backend.exact(q[:, 5:, ::1000], k[:, 5:], v[:, 5:])
    assert relative_error(out[:, 5:, ::1000].cpu(), exact) < CLUSTERED


@pytest.fixture(scope="module")
def layers():
    from dinov2 import activations

    return activations()


@pytest.mark.hub
@pytest.mark.gpu  # the reference too, which would take a CPU minutes
@every_sparse_backend
@pytest.mark.parametrize(("density", "limit"), [(0.1, 0.068), (0.2, 0.042)])
def test_the_error_on_real_activations(backend, layers, density, limit):
    backend.require(torch.device("cuda", 0))

    def error(layer):
        q, k, v = (x.cuda() for x in layer)
        out = sageattn(q, k, v, density=density, backend=backend.name)
        return relative_error(out[:, :, ::15], exact_attention(q[:, :, ::15], k, v))

    assert statistics.mean(map(error, layers)) < limit
