"""What decode_attention promises, on each of the three ways it can run."""

import dataclasses
import math

import pytest
import torch

from sageattn256.decode.config import CONFIG

SCHEDULES = pytest.mark.parametrize("schedule", ["dynamic", "static"])


@SCHEDULES
@pytest.mark.parametrize(
    ("q_len", "kv_heads", "group", "head_dim", "page_size", "layout"),
    [
        (1, 2, 8, 256, 64, "NHD"),
        (2, 2, 2, 128, 16, "HND"),
        (3, 1, 1, 256, 32, "HND"),
        (4, 1, 4, 128, 32, "NHD"),
        (5, 1, 4, 256, 16, "NHD"),
    ],
)
def test_matches_float64(target, schedule, q_len, kv_heads, group, head_dim, page_size, layout):
    case = target.paged(
        [3, 257, 32], q_len=q_len, kv_heads=kv_heads, group=group, head_dim=head_dim,
        page_size=page_size, layout=layout,
    )  # fmt: skip
    case.check(target.attend(*case.tensors, tensor_layout=layout, schedule=schedule))


@pytest.mark.parametrize(
    ("kv_heads", "group", "q_len"), [(2, 7, 5), (9, 1, 1), (1, 35, 1), (1, 1, 40)]
)
def test_any_grouping_and_query_length(target, kv_heads, group, q_len):
    case = target.paged([70], kv_heads=kv_heads, group=group, q_len=q_len)
    case.check(target.attend(*case.tensors))


@SCHEDULES
def test_offset_keys_and_values(target, schedule):
    case = target.paged([300, 20], offset=2.0)
    case.check(target.attend(*case.tensors, schedule=schedule))


@pytest.mark.parametrize("sm_scale", [0.0, -0.05, 30.0])
def test_sm_scale(target, sm_scale):
    case = target.paged([150, 20])
    case.check(target.attend(*case.tensors, sm_scale=sm_scale), sm_scale=sm_scale)


@SCHEDULES
def test_queries_that_see_no_key_give_zeros(target, schedule):
    case = target.paged([0, 2, 40], q_len=4)
    case.kv_lengths[2] = -7
    out = target.attend(*case.tensors, schedule=schedule)
    case.check(out)
    assert not out[0].any() and not out[1, :2].any() and not out[2].any()
    assert torch.equal(out[1, 2], case.values[1][0])


@SCHEDULES
def test_unused_slots_have_no_effect(target, schedule):
    case = target.paged([3, 50, 0, 32], q_len=2)
    assert case.k_cache.isnan().any() and case.v_cache.isnan().any()
    with_nan = target.attend(*case.tensors, schedule=schedule)
    case.k_cache.nan_to_num_(1000.0)
    case.v_cache.nan_to_num_(1000.0)
    case.page_table[:, -1] = -(2**31)
    assert torch.equal(target.attend(*case.tensors, schedule=schedule), with_nan)


@SCHEDULES
@pytest.mark.parametrize("page", [-1, "one past the end", 2**31 - 1, -(2**31)])
def test_pages_outside_the_cache_are_left_out(target, schedule, page):
    case = target.paged([100, 16, 40])
    # NaN on both sides of each cache gives away a read that strays by one page.
    case.k_cache, case.v_cache = (
        torch.nn.functional.pad(cache, (0, 0, 0, 0, 0, 0, 1, 1), value=math.nan)[1:-1]
        for cache in (case.k_cache, case.v_cache)
    )
    page = len(case.k_cache) if isinstance(page, str) else page
    case.page_table[0, 3] = case.page_table[1, 0] = page
    out = target.attend(*case.tensors, schedule=schedule)
    case.check(out, left_out={0: slice(48, 64), 1: slice(0, 16)})


@SCHEDULES
def test_tokens_past_the_page_table_are_left_out(target, schedule):
    case = target.paged([100, 20])
    case.page_table = case.page_table[:, :3]
    case.check(target.attend(*case.tensors, schedule=schedule), left_out={0: slice(48, None)})


@SCHEDULES
def test_nan_in_one_request_spoils_no_other(target, schedule):
    case = target.paged([5, 5, 5, 5, 5, 5])
    clean = target.attend(*case.tensors, schedule=schedule)
    case.q[0] = case.v_cache[case.page_table[2, 0]] = math.nan
    out = target.attend(*case.tensors, schedule=schedule)
    assert out[[0, 2]].isnan().all()
    assert torch.equal(out[[1, 3, 4, 5]], clean[[1, 3, 4, 5]])


def test_views_need_no_preparation(target):
    case = target.paged([70, 9, 33], q_len=2)
    case.q = torch.cat([case.q, case.q], 2)[:, :, :2]  # a slice of a fused projection
    case.k_cache = torch.stack([case.k_cache, case.v_cache], 1)[:, 0]
    case.v_cache = case.v_cache.transpose(1, 2).contiguous().transpose(1, 2)
    case.page_table = case.page_table.T.contiguous().T
    case.kv_lengths = case.kv_lengths.repeat_interleave(2)[1::2]
    out = target.attend(*case.tensors)
    case.check(out)
    assert out.is_contiguous()


def test_one_plan_serves_layers_of_other_shapes(target):
    first = target.paged([130, 7])
    second = target.paged([130, 7], q_len=2, group=2, head_dim=256, page_size=64)
    plan = target.plan(first.kv_lengths, 2)
    for case in (first, second):
        out = target.attend(*case.tensors, plan=plan)
        case.check(out)
        assert torch.equal(out, target.attend(*case.tensors))


def test_a_plan_for_longer_requests_still_holds(target):
    case = target.paged([130, 7, 0])
    case.check(target.attend(*case.tensors, plan=target.plan(case.kv_lengths + 100, 2)))


def test_a_request_that_outgrew_its_plan_gives_nan(target):
    case = target.paged([40, 200, 7])
    plan = target.plan(case.kv_lengths.clamp(max=100), 2)
    out = target.attend(*case.tensors, plan=plan)
    assert out[1].isnan().all()
    torch.testing.assert_close(out[::2].double(), case.expected()[::2], atol=0.016, rtol=0)


def test_a_request_in_many_kv_splits(target):
    shares = CONFIG.merged_splits + 3
    case = target.paged([shares * CONFIG.tile], kv_heads=1)
    # More shares than `plan_decode` gives a CPU, so that the merge needs several passes.
    plan = target.plan(case.kv_lengths, 1)
    plan = dataclasses.replace(plan, share_map=plan.share_map.new_empty(shares, 3), request_cost=0)
    plan = target.plan(case.kv_lengths, 1, out=plan)
    assert plan.request_map[0, 2] == shares
    case.check(target.attend(*case.tensors, sm_scale=0.3, plan=plan), sm_scale=0.3)


@SCHEDULES
def test_nothing_to_do(target, schedule):
    case = target.paged([5])
    q, k_cache, v_cache, table, lengths = case.tensors
    out = target.attend(q[:0], k_cache, v_cache, table[:0], lengths[:0], schedule=schedule)
    assert out.shape == (0, 1, 2, 128)
    assert not target.attend(q, k_cache, v_cache, table[:, :0], lengths, schedule=schedule).any()
    assert not target.attend(q, k_cache[:0], v_cache[:0], table, lengths, schedule=schedule).any()
