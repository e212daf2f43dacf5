"""The task map: equal shares that cover every tile once, the same from torch and from Triton."""

import dataclasses
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sageattn256 import plan_decode
from sageattn256.decode import reference


def int32(lengths, device="cpu"):
    return torch.tensor(lengths, dtype=torch.int32, device=device)


@settings(deadline=None, max_examples=60)
@given(
    st.lists(st.integers(-5, 3000), min_size=1, max_size=40), st.integers(1, 300), st.integers(0, 4)
)
def test_shares_are_equal_and_cover_every_tile_once(lengths, shares, cost):
    plan = plan_decode(int32(lengths), 1)
    share_map = plan.share_map.new_empty(shares, 3)
    plan = dataclasses.replace(plan, share_map=share_map, request_cost=cost)
    plan_decode(int32(lengths), 1, out=plan)
    tiles = [max(math.ceil(length / plan.tile), 1) for length in lengths]
    line = [(request, tile) for request, count in enumerate(tiles) for tile in range(-cost, count)]
    work = [(request, tile) for request, tile in line if tile >= 0]
    size = math.ceil(len(line) / shares)

    done, visitors = 0, [set() for _ in lengths]
    for share, (request, tile, count) in enumerate(plan.share_map.tolist()):
        assert count == sum(place >= 0 for _, place in line[share * size : (share + 1) * size])
        assert (request, tile) == work[min(done, len(work) - 1)]
        for visited, _ in work[done : done + count]:
            visitors[visited].add(share)
        done += count
    assert done == len(work)
    assert plan.request_map.tolist() == [
        [count, min(seen), len(seen)] for count, seen in zip(tiles, visitors, strict=True)
    ]


@pytest.mark.parametrize(
    "lengths",
    [[0], [1, -4, 0, 64, 65], [65536] + [4096] * 7, list(range(0, 1800, 3)), [2**31 - 1] * 70],
    ids=["empty", "short", "ragged", "many", "more tiles than int32 holds"],
)
def test_every_planner_agrees_with_torch_on_a_cpu(target, lengths):
    plan = target.plan(int32(lengths, target.device), 2)
    expected = dataclasses.replace(
        plan,
        share_map=torch.full(plan.share_map.shape, -1, dtype=torch.int32),
        request_map=torch.full(plan.request_map.shape, -1, dtype=torch.int32),
    )
    reference.fill_plan(expected, int32(lengths))
    assert torch.equal(plan.share_map.cpu(), expected.share_map)
    assert torch.equal(plan.request_map.cpu(), expected.request_map)


def test_out_is_rewritten_in_place():
    plan = plan_decode(int32([5, 900]), 2)
    address = plan.share_map.data_ptr()
    assert plan_decode(int32([900, 5]), 2, out=plan) is plan
    assert plan.share_map.data_ptr() == address
    assert torch.equal(plan.share_map, plan_decode(int32([900, 5]), 2).share_map)


def test_an_empty_batch_has_a_plan():
    assert len(plan_decode(int32([]), 2).request_map) == 0
