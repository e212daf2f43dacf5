"""Ordering, pooling and choosing, in torch and in CUDA."""

import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
from sparse_support import attend_selected, clustered
from support import Backend, coin

from sageattn256.backends.cuda.sparse import Selector, pooled_tiles
from sageattn256.backends.cuda.variants import variant_for
from sageattn256.backends.reference import sparse
from sageattn256.core.accuracy import exact_attention, relative_error
from sageattn256.core.architectures import ARCHITECTURES
from sageattn256.core.problem import Tensors
from sageattn256.core.recipe import Precision
from sageattn256.core.sparsity import LIFT_LIMIT, POOL, Sparsity
from sageattn256.ops import checks
from sageattn256.ops.arguments import Arguments

SCALE = 0.125
every_tile = pytest.mark.parametrize("tiles", [(128, 128), (128, 64), (128, 32), (64, 64)], ids=str)


@pytest.fixture(params=["reference", pytest.param("cuda", marks=pytest.mark.gpu)])
def select(request):
    return sparse.select if request.param == "reference" else select_by_kernels


def select_by_kernels(q, k, v, mask, scale, wanted):
    q, k, v, mask = map(Backend("mma").put, (q, k, v, mask))
    problem = checks.problem_of(Arguments(q, k, v, mask, sm_scale=scale))
    gpu = ARCHITECTURES[torch.cuda.get_device_capability(q.device)]
    variant = variant_for(problem, "mma", Precision(), gpu)
    config = replace(variant.config, cta_q=wanted.cta_q, cta_k=wanted.cta_k)
    found = torch.full((*q.shape[:2], 2), math.nan, device=q.device)
    selector = Selector(problem, wanted, replace(variant, config=config))
    x = selector(Tensors(q, k, v, q, mask=mask, found=found))
    x = x._make(tensor.cpu() for tensor in x)
    orders, found = (
        (x.order.long(), x.query_order.long()),
        found.cpu() if wanted.max_error else None,
    )
    return sparse.Selection(*orders, *x[2:5], listed_pools(x, wanted), found)


def listed_pools(x, wanted):
    """The pools on each block's list, which must be all that its pooled keys do not stand for."""
    first = pooled_tiles(wanted) * wanted.tile_pools
    lists = x.lists.long()
    assert (lists[..., :first] == torch.arange(first) + lists.shape[-1] - first).all()
    lists = lists[..., first:]
    listed = torch.arange(lists.shape[-1]) < x.list_ranges[..., 1:] * wanted.tile_pools - first
    counts = torch.zeros_like(lists).scatter_add(-1, lists.where(listed, 0), listed.long())
    assert counts.max() <= 1
    chosen = counts[..., : wanted.pools].bool()
    stand_ins = (x.stand_ins[..., None] >> torch.arange(32) & 1).flatten(-2).bool()
    exist = (x.pooled_bias != -math.inf).repeat_interleave(chosen.shape[1] // x.order.shape[1], 1)
    assert torch.equal(stand_ins[..., : wanted.pools], ~chosen & exist[:, :, None])
    assert not stand_ins[..., wanted.pools :].any()
    assert torch.equal(x.list_ranges[..., 0] == 0, stand_ins.any(-1))
    return chosen


def assert_permutation(order):
    assert (order.sort().values == torch.arange(order.shape[-1])).all()


def assert_same(found, expected):
    for name, a, b in zip(found._fields, found, expected, strict=True):
        assert a is b is None or torch.equal(a, b), name


def error_of(select, q, k, v, wanted, mask=None, scale=SCALE):
    out = attend_selected(q, k, v, mask, scale, wanted, select(q, k, v, mask, scale, wanted))
    return relative_error(out, exact_attention(q, k, v, attn_mask=mask, sm_scale=scale))


@pytest.mark.parametrize("tokens", [1, 31, 33, 385, 1000])
def test_any_length_gets_a_whole_selection(select, tokens):
    q, k, v = clustered(tokens, 40, batch=2, heads=4, kv_heads=2)
    wanted = Sparsity(tokens, tokens, 128, 128, 0.5)
    found = select(q, k, v.half(), None, SCALE, wanted)
    assert_permutation(found.order)
    assert found.pooled_k.shape == found.pooled_v.shape == (2, 2, wanted.pools, 40)
    assert (found.pooled_k.dtype, found.pooled_v.dtype) == (torch.bfloat16, torch.float16)
    assert found.chosen.shape == (2, 4, wanted.query_blocks, wanted.pools)
    assert all(x.isfinite().all() for x in found[:-1])
    assert found.pooled_bias.min() >= -1e-4
    assert found.pooled_bias.max() <= math.log(POOL) + LIFT_LIMIT + 1e-4


@every_tile
def test_neighbours_are_found_wherever_they_lie(select, tiles):
    q, k, v = clustered(2304, heads=1)
    assert error_of(select, q, k, v, Sparsity(2304, 2304, *tiles, 0.4)) < 0.02


@every_tile
def test_density_is_the_share_of_pools_beside_the_dense_tokens(select, tiles):
    wanted = Sparsity(3000, 3000, *tiles, 0.3, dense_tokens=range(2500, 2700))
    found = select(*clustered(3000), None, SCALE, wanted)
    assert (found.order[..., :200] == torch.arange(2500, 2700)).all()
    rows, columns = (math.ceil(200 / size) for size in (wanted.cta_q, POOL))
    assert found.chosen[:, :, :rows].all()
    assert found.chosen[..., :columns].all()
    position = torch.arange(3000)
    assert found.chosen[:, :, position // wanted.cta_q, position // POOL].all()
    others = found.chosen[:, :, rows:, columns:]
    assert ((others.float().mean((2, 3)) - 0.3).abs() < 0.01).all()


def test_pools_are_exact_for_the_mean_query(select):
    q, k, v = clustered(1000, dtype=torch.float32)
    q = q[:, :, :1].expand_as(q)
    assert error_of(select, q, k, v, Sparsity(1000, 1000, 128, 64, 0.01)) < 1e-3


@pytest.mark.parametrize("garbage", [1e30, math.inf, math.nan])
def test_masked_tokens_come_last_and_have_no_say(select, garbage):
    q, k, v = clustered(1000, batch=2)
    mask = coin(2, 1, 1, 1000)
    mask[1] = False
    wanted = Sparsity(1000, 1000, 128, 64, 0.4)
    found = select(q, k, v, mask, SCALE, wanted)
    assert_permutation(found.order)
    unmasked = int(mask.sum())
    assert mask[0, 0, 0, found.order[0, :, :unmasked]].all()
    empty = torch.arange(wanted.pools) * POOL >= torch.tensor([unmasked, 0])[:, None, None]
    empty = empty.expand(2, 2, -1)
    assert torch.equal(found.pooled_bias == -math.inf, empty)
    assert not found.pooled_k[empty].any()
    assert not found.pooled_v[empty].any()
    q, k, v = (x.where(mask.mT, garbage) for x in (q, k, v))
    assert_same(select(q, k, v, mask, SCALE, wanted), found)


def test_masked_tokens_attend_in_full_and_the_density_is_a_share_of_the_others(select):
    mask = (torch.arange(3000) >= 1000).view(1, 1, 1, -1)
    chosen = select(*clustered(3000), mask, SCALE, Sparsity(3000, 3000, 128, 64, 0.3)).chosen
    rows, columns = 2000 // 128, math.ceil(2000 / POOL)
    assert chosen[:, :, rows:, :columns].all()
    assert not chosen[:, :, :, columns + 1 :].any()  # one may fill a tile
    assert ((chosen[:, :, :rows, :columns].float().mean((2, 3)) - 0.3).abs() < 0.02).all()


@pytest.mark.parametrize("key", [0.0, 3.0])
def test_identical_keys_are_pooled_exactly(select, key):
    q, k, v = clustered(1000, dtype=torch.float32)
    assert (
        error_of(select, q, torch.full_like(k, key), v, Sparsity(1000, 1000, 128, 64, 0.3)) < 1e-3
    )


@pytest.mark.parametrize("size", [2.0**-60, 2.0**60])
def test_sizes_that_cancel_in_the_logits_change_nothing(select, size):
    q, k, v = clustered(1000)
    wanted = Sparsity(1000, 1000, 128, 64, 0.4)
    assert error_of(select, q / size, k * size, v, wanted) < 1.5 * error_of(select, q, k, v, wanted)


def test_outlier_keys_do_not_spoil_the_order(select):
    q, k, v = clustered(1000, heads=8)  # one head's error varies tenfold with the seed
    q[..., 0], k[..., 0] = 1, 0
    wanted = Sparsity(1000, 1000, 128, 64, 0.4)
    plain = error_of(select, q, k, v, wanted)
    k[:, :, ::50, 0] = -1e5
    assert error_of(select, q, k, v, wanted) < 2 * plain


def test_an_attention_sink_does_not_hide_the_keys_in_its_pool(select):
    q, k, v = clustered(1500, heads=1)
    q[..., 0], k[..., 0], k[:, :, 900, 0] = 4, 0, 100
    found = select(q, k, v, None, SCALE, Sparsity(1500, 1500, 128, 64, 0.5))
    assert found.chosen[..., found.order[0, 0].tolist().index(900) // POOL].float().mean() > 0.8


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("spoiled", range(3), ids="qkv".__getitem__)
def test_a_value_that_is_not_finite_stays_in_its_head(select, spoiled, value):
    inputs, wanted = clustered(700), Sparsity(700, 700, 128, 64, 0.5)
    clean = select(*inputs, None, SCALE, wanted)
    inputs[spoiled][:, 0, ::3, 5] = value
    found = select(*inputs, None, SCALE, wanted)
    assert_permutation(found.order)
    assert all(torch.equal(a[:, 1], b[:, 1]) for a, b in zip(found[:-1], clean[:-1], strict=True))
    if spoiled:
        assert found[1 + spoiled][:, 0].isnan().any()
    else:
        assert all(x.isfinite().all() for x in found[:-1])


@pytest.mark.gpu
@pytest.mark.parametrize("wanted", [{"density": 0.4}, {"max_error": 0.03}], ids=str)
@pytest.mark.parametrize(
    ("queries", "head_dim", "tiles"),
    [(2100, 100, (128, 64)), (900, 64, (128, 128)), (2100, 256, (64, 64))],
    ids=str,
)
def test_given_their_order_the_kernels_pool_and_choose_as_torch_does(
    queries, head_dim, tiles, wanted
):
    inputs = clustered(2100, head_dim, heads=2, kv_heads=1)
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs)
    wanted = Sparsity(queries, 2100, *tiles, dense_tokens=range(5, 30), **wanted)
    call = q[:, :, :queries], k, v, coin(1, 1, 1, 2100, chance=0.9), 0.07, wanted
    found = select_by_kernels(*call)

    with mock.patch.object(sparse, "order_by", side_effect=found[:2]):
        expected = sparse.select(*call)
    for x, y in zip(found[2:5], expected[2:5], strict=True):  # features may round another way
        assert relative_error(x.nan_to_num(neginf=0), y.nan_to_num(neginf=0)) < 0.01
    assert (found.chosen != expected.chosen).float().mean() < 0.03
    torch.testing.assert_close(found.found, expected.found, atol=0, rtol=0.15)
