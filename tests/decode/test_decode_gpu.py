"""What only a GPU can show: the whole accuracy matrix, long caches and CUDA graphs."""

import functools
import itertools

import pytest
import torch
from paged import paged

from sageattn256 import decode_attention, plan_decode

pytestmark = pytest.mark.gpu
SCHEDULES = ("dynamic", "static")
on_gpu = functools.partial(paged, group=4, device="cuda", dtype=torch.bfloat16)


@pytest.mark.parametrize("group", [4, 8])
@pytest.mark.parametrize("head_dim", [128, 256])
@pytest.mark.parametrize("q_len", [1, 2, 3, 4, 5])
def test_the_whole_matrix(q_len, head_dim, group):
    lengths = [q_len, 9001, 0, 64, 65, 1, 31, 2048, 200]
    for layout, page_size in itertools.product(["NHD", "HND"], [16, 32, 64]):
        case = on_gpu(
            lengths, q_len=q_len, kv_heads=4, group=group, head_dim=head_dim,
            page_size=page_size, layout=layout,
        )  # fmt: skip
        for schedule in SCHEDULES:
            case.check(decode_attention(*case.tensors, tensor_layout=layout, schedule=schedule))


@pytest.mark.parametrize(("q_len", "head_dim"), [(1, 128), (5, 256)])
def test_float16(q_len, head_dim):
    case = on_gpu([5, 9001, 0, 65], q_len=q_len, head_dim=head_dim, dtype=torch.float16)
    for schedule in SCHEDULES:
        case.check(decode_attention(*case.tensors, schedule=schedule))


@pytest.mark.parametrize(
    "lengths", [[131072, 70], [n % 97 for n in range(600)]], ids=["long", "many"]
)
def test_extreme_batches(lengths):
    case = on_gpu(lengths, head_dim=256, page_size=64)
    for schedule in SCHEDULES:
        case.check(decode_attention(*case.tensors, schedule=schedule))


def test_pages_more_than_4_gib_into_the_cache():
    case = on_gpu([100], head_dim=256, page_size=64)
    first = 2**31 // case.k_cache[0].numel()
    count = len(case.k_cache)
    pool = case.k_cache.new_empty(first + 2 * count, *case.k_cache.shape[1:])
    pool[first:] = torch.cat([case.k_cache, case.v_cache])
    table = case.page_table + first
    case.check(decode_attention(case.q, pool[:-count], pool[count:], table, case.kv_lengths))


@pytest.mark.parametrize("how", ["static", "no plan", "plan captured", "plan rewritten"])
def test_a_graph_replays_with_new_lengths(how):
    case = on_gpu([6000] * 5, q_len=2, head_dim=256, page_size=64)
    case.kv_lengths.fill_(10)
    prebuilt = plan_decode(case.kv_lengths, 2)

    def step():
        plan = plan_decode(case.kv_lengths, 2) if how == "plan captured" else None
        plan = prebuilt if how == "plan rewritten" else plan
        schedule = "static" if how == "static" else "dynamic"
        # Two layers back to back: the second reuses the first one's scratch memory.
        return [
            decode_attention(*case.tensors, sm_scale=scale, schedule=schedule, plan=plan)
            for scale in (0.06, 0.2)
        ]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        first, second = step()
    for lengths in ([6000, 1, 0, 333, 64], [0] * 5, [2, 65, 5999, 4096, 6000]):
        case.kv_lengths.copy_(torch.tensor(lengths))
        plan_decode(case.kv_lengths, 2, out=prebuilt)
        graph.replay()
        case.check(first, sm_scale=0.06)
        case.check(second, sm_scale=0.2)


def test_repeated_calls_agree_to_the_bit():
    case = on_gpu([20000, 40, 3000, 7], head_dim=256, page_size=64)
    first, *others = (decode_attention(*case.tensors) for _ in range(20))
    assert all(torch.equal(first, other) for other in others)
