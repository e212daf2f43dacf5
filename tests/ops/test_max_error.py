"""`max_error`: each head takes the lowest density that keeps to a budget."""

import math

import pytest
import torch
from sparse_support import clustered
from support import assert_close, assert_same_bits, coin, emptied, every_width, on_backends, qkv

from sageattn256 import sageattn
from sageattn256.backends import head_groups
from sageattn256.core.accuracy import relative_error
from sageattn256.ops import forward
from sageattn256.ops.arguments import Arguments

every_sparse_backend = on_backends("reference", "hopper", "mma")

TOKENS, BUDGET = 2000, 0.04
OVERRUN = 1.25  # of a budget


def budgeted(backend, q, k, v, mask=None, max_error=BUDGET, **options):
    """The output, and each head's density and estimated error."""
    q, k, v, mask = map(backend.put, (q, k, v, mask))
    found = torch.full((*q.shape[:2], 2), math.nan, device=q.device)
    call = Arguments(q, k, v, mask, backend=backend.name, max_error=max_error, **options)
    return forward.run(call, found=found)[0].cpu(), *found.cpu().unbind(-1)


def head_errors(out, exact):
    return ((out - exact).norm(dim=(2, 3)) / exact.norm(dim=(2, 3))).float()


def check(backend, q, k, v, mask=None, max_error=BUDGET, **options):
    out, density, estimate = budgeted(backend, q, k, v, mask, max_error, **options)
    errors = head_errors(out, backend.exact(q, k, v, attn_mask=mask))
    assert (errors < OVERRUN * max_error).all(), errors
    return density, estimate, errors


@every_sparse_backend
@every_width
def test_heads_keep_to_the_budget_and_know_their_error(backend, head_dim):
    q, k, v = clustered(TOKENS, head_dim, heads=2, kv_heads=1)
    density, estimate, errors = check(backend, q / 3, k, v)
    assert (density < 0.6).all()
    assert (estimate <= BUDGET).all()
    assert ((errors / estimate).log2().abs() < 1).all()


@every_sparse_backend
def test_a_larger_budget_takes_less_work(backend):
    q, k, v = clustered(TOKENS, heads=1)
    k, v = (x + 3 * torch.randn_like(x) for x in (k, v))  # so that pools differ within
    densities = [float(check(backend, q / 10, k, v, max_error=x)[0]) for x in (0.015, 0.04, 0.1)]
    assert densities == sorted(set(densities), reverse=True)


@every_sparse_backend
def test_a_head_with_no_order_is_dense_beside_one_that_is_sparse(backend):
    heads = clustered(TOKENS, heads=1), qkv(TOKENS, TOKENS, heads=1)
    density, estimate, errors = check(backend, *(torch.cat(x, 1) for x in zip(*heads, strict=True)))
    assert density[0, 0] < 0.5
    assert density[0, 1] == 1
    assert float(estimate[0, 1]) == pytest.approx(float(errors[0, 1]), rel=0.2)


@every_sparse_backend
@pytest.mark.parametrize("options", [{}, {"pv_dtype": "fp16"}, {"qk_dtype": "fp8"}], ids=str)
def test_a_budget_below_the_rounding_error_is_dense_and_says_what_that_is(backend, options):
    backend.require(backend.device, **options)
    tensors = qkv(1000, 1000)
    out, density, estimate = budgeted(backend, *tensors, max_error=0.01, **options)
    assert (density == 1).all()
    torch.testing.assert_close(
        estimate, head_errors(out, backend.exact(*tensors)), atol=0, rtol=0.3
    )


@every_sparse_backend
def test_a_budget_that_no_data_could_meet_is_the_dense_call(backend):
    tensors = clustered(700)
    out, density, estimate = budgeted(backend, *tensors, max_error=0.001)
    assert_same_bits(out, backend.attend(*tensors))
    assert (density == 1).all() and (estimate > 0.001).all()


@every_sparse_backend
@pytest.mark.parametrize(("max_error", "softmax"), [(0.02, "exact"), (0.03, "linear")])
def test_the_softmax_is_linear_where_the_budget_has_room(backend, max_error, softmax):
    tensors = qkv(512, 512)
    outs = {
        x: backend.attend(*tensors, max_error=max_error, softmax=x) for x in ("exact", "linear")
    }
    assert not torch.equal(outs["exact"], outs["linear"])
    assert_same_bits(backend.attend(*tensors, max_error=max_error), outs[softmax])


@every_sparse_backend
@pytest.mark.parametrize(("queries", "keys"), [(700, TOKENS), (TOKENS, 700), (3, TOKENS)])
def test_queries_and_keys_may_differ_in_number(backend, queries, keys):
    q, k, v = clustered(TOKENS)
    density, *_ = check(backend, q[:, :, -queries:] / 2, k[:, :, :keys], v[:, :, :keys])
    assert (density < 0.9).all()


@every_sparse_backend
@pytest.mark.parametrize("size", [2.0**-40, 2.0**40])
def test_the_size_of_the_values_changes_no_density(backend, size):
    q, k, v = clustered(1000)
    torch.testing.assert_close(
        check(backend, q, k, v * size)[0], check(backend, q, k, v)[0], atol=0.03, rtol=0
    )


@every_sparse_backend
def test_the_budget_is_of_the_output_where_a_sink_makes_that_small(backend):
    q, k, v = qkv(1000, 1000)
    q[..., 0], k[..., 0], k[:, :, 5, 0], v[:, :, 5] = 8, 0, 10, 0
    assert (check(backend, q, k, v)[0] == 1).all()


@every_sparse_backend
@pytest.mark.parametrize("garbage", [1e30, math.nan])
def test_masked_keys_have_no_say(backend, garbage):
    (q, k, v), mask = clustered(1000, batch=2, heads=1), coin(2, 1, 1, 1000, chance=0.9)
    mask[1] = False
    clean = budgeted(backend, q, k, v, mask, dense_stop=40)
    assert relative_error(clean[0], backend.exact(q, k, v, attn_mask=mask)) < OVERRUN * BUDGET
    spoiled = budgeted(
        backend, q, *(x.where(mask.mT, garbage) for x in (k, v)), mask, dense_stop=40
    )
    for a, b in zip(clean, spoiled, strict=True):
        assert_same_bits(a, b)


@every_sparse_backend
def test_a_call_of_dense_tokens_alone_is_dense(backend):
    tensors = clustered(500)
    out, density, estimate = budgeted(backend, *tensors, dense_stop=None)
    assert_close(out, backend.exact(*tensors))
    assert (density == 1).all() and (estimate < BUDGET).all()


@every_sparse_backend
@pytest.mark.parametrize("spoiled", range(3), ids="qkv".__getitem__)
def test_nan_shows_and_stays_in_its_head(backend, spoiled):
    tensors = clustered(700)
    clean = backend.attend(*tensors, max_error=BUDGET)
    tensors[spoiled][0, 0, 123, 5] = math.nan
    out = backend.attend(*tensors, max_error=BUDGET)
    assert_same_bits(out[:, 1], clean[:, 1])
    assert torch.equal(out[0, 0].isnan().any(-1), (torch.arange(700) == 123) | bool(spoiled))


@every_sparse_backend
def test_heads_in_groups_find_the_same(backend, monkeypatch):
    tensors = clustered(700, batch=2, heads=4, kv_heads=2)
    whole = budgeted(backend, *tensors)
    monkeypatch.setattr(head_groups, "MAX_WORKSPACE", 1)
    monkeypatch.setattr(forward, "_prepared", emptied(forward._prepared))
    out, *found = budgeted(backend, *tensors)
    assert relative_error(out, whole[0]) < 0.002
    assert all(map(torch.equal, found, whole[1:]))


@every_sparse_backend
def test_a_compiled_call_gives_the_eager_bits(backend):
    def attend(q, k, v, backend):
        return sageattn(q, k, v, max_error=BUDGET, backend=backend)

    torch.compiler.reset()
    compiled, tensors = torch.compile(attend, backend="aot_eager", fullgraph=True), clustered(500)
    assert_same_bits(backend.call(compiled, *tensors), backend.call(attend, *tensors))
