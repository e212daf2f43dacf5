"""Working through a call's heads in groups, to bound its workspace."""

from unittest import mock

import pytest
import torch
from support import assert_close, coin, emptied, every_kernel, qkv

from sageattn256 import sageattn_varlen
from sageattn256.backends import head_groups
from sageattn256.core.accuracy import exact_attention
from sageattn256.core.problem import Tensors, views
from sageattn256.ops import checks, forward
from sageattn256.ops.arguments import Arguments


def bytes_for(heads_that_fit):
    return lambda part: part.batch * part.kv_heads * (head_groups.MAX_WORKSPACE // heads_that_fit)


def described(q, k, v, mask=None):
    return checks.problem_of(Arguments(q, k, v, mask))


@pytest.mark.parametrize(
    ("fit", "sizes"),
    [(15, [15]), (14, [10, 5]), (5, [5] * 3), (4, [3, 2] * 3), (2, [2, 2, 1] * 3), (0.5, [1] * 15)],
)
def test_groups_are_few_even_and_cover_each_head_once(fit, sizes):
    problem = described(*qkv(batch=3, heads=10, kv_heads=5))
    groups = head_groups.groups(problem, bytes_for(fit))
    parts = [group.of_problem(problem) for group in groups]
    assert [part.batch * part.kv_heads for part in parts] == sizes
    covered = torch.zeros(3, 10)
    for group in groups:
        covered[group.part_of("q")] += 1
    assert (covered == 1).all()


def in_float64(problem):
    """Not the reference: torch orders its sums by the shape, which tips some roundings to INT8."""

    def launch(tensors):
        q, k, v, out, lse, mask, *_ = views(problem, tensors)
        out.copy_(exact_attention(q, k, v, attn_mask=mask))
        lse.copy_(out[..., 0])  # any value that tells the rows apart

    return launch


@pytest.mark.parametrize("fit", [1, 2, 3])
@pytest.mark.parametrize("mask_shape", [(333,), (2, 1, 150, 333), (6, 1, 333)], ids=str)
def test_groups_give_the_whole_calls_result(fit, mask_shape):
    q, k, v = (
        x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv(batch=2, heads=6, kv_heads=3)
    )
    mask = coin(*mask_shape)
    results = []
    for heads_that_fit in (fit, 6):
        problem = described(q, k, v, mask)
        launch = head_groups.bounded(problem, bytes_for(heads_that_fit), in_float64)
        results.append((torch.zeros_like(q), torch.zeros(q.shape[:3])))
        launch(Tensors(q, k, v, *results[-1], mask))
    torch.testing.assert_close(*results)


@pytest.fixture
def one_head_at_a_time():
    with (
        mock.patch.object(head_groups, "MAX_WORKSPACE", 1),
        mock.patch.object(forward, "_prepared", emptied(forward._prepared)),
    ):
        yield


@every_kernel
@pytest.mark.parametrize("mask_shape", [None, (2, 1, 1, 333), (4, 150, 333)], ids=str)
def test_kernels_one_head_at_a_time(backend, one_head_at_a_time, mask_shape):
    tensors = qkv(batch=2, heads=4, kv_heads=2)
    backend.check_lse(*tensors, attn_mask=mask_shape and coin(*mask_shape))


@every_kernel
def test_packed_sequences_one_head_at_a_time(backend, one_head_at_a_time):
    tensors, starts = qkv(300, 300, heads=4, kv_heads=2), torch.tensor([0, 130, 300])
    packed = [x[0].transpose(0, 1) for x in tensors]
    out = backend.call(sageattn_varlen, *packed, starts, starts, 170, 170)
    second = torch.arange(300) >= 130
    expected = backend.exact(*tensors, attn_mask=second[:, None] == second)
    assert_close(out.transpose(0, 1)[None], expected)
