import pytest
import torch

from sageattn256.bench import contenders, masks, reports, speed
from sageattn256.bench.compare import compare, operations, sampled_error
from sageattn256.bench.memory import extra_bytes, peak_bytes
from sageattn256.bench.settings import Settings
from sageattn256.bench.shapes import Shape
from sageattn256.bench.split import TracedKernel, divide, report
from sageattn256.capture import Capture
from sageattn256.core.accuracy import exact_attention
from sageattn256.utils import timing
from sageattn256.utils.table import render

CPU = torch.device("cpu")


def test_rounds_change_their_order_and_the_median_ignores_one_slow_round(monkeypatch):
    now, order = [0.0], []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])

    def taking(name, seconds):
        def call():
            order.append(name)
            now[0] += 100 if len(order) == 8 else seconds

        return call

    times = timing.interleaved({n: taking(n, s) for s, n in enumerate("abc", 1)}, CPU, rounds=15)
    rounds = ["".join(order[first : first + 3]) for first in range(6, len(order), 3)]
    assert [sorted(each) for each in rounds] == 15 * [list("abc")]
    neighbours = {each[first : first + 2] for each in rounds for first in range(2)}
    assert neighbours == {"ab", "ac", "ba", "bc", "ca", "cb"}
    assert times == {"a": 1000, "b": 2000, "c": 3000}


@pytest.mark.parametrize(("queries", "keys"), [(5, 5), (3, 7), (7, 3)])
def test_causal_operations_count_the_pairs_that_attend(queries, keys):
    case = Shape(2, 3, queries, 64, keys=keys, causal=True).inputs(CPU)
    assert operations(case) == 4 * 2 * 3 * 64 * torch.ones(queries, keys).tril().sum()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mask", [None, "bool", "additive"])
def test_sampled_error_sees_the_same_problem_as_the_whole(causal, mask):
    q, k, v = torch.randn(2, 4, 300, 8), torch.randn(2, 2, 200, 8), torch.randn(2, 2, 200, 8)
    mask = {"bool": torch.rand(2, 1, 1, 200) < 0.7, "additive": torch.randn(4, 300, 200)}.get(mask)
    options = {"attn_mask": mask, "is_causal": causal, "sm_scale": 0.3}
    out, case = exact_attention(q, k, v, **options), Capture(q, k, v, **options)
    assert sampled_error(out * 1.25, case) == pytest.approx(0.25)
    out[-1, -1, -1] += 1
    assert sampled_error(out, case) > 1e-3


def test_the_masks_are_those_of_the_models():
    def meta(shape):
        return Capture(*torch.empty(3, 1, 1, shape.tokens, 0))

    assert masks.key_padding(meta(masks.QWEN_IMAGE)).attn_mask.sum() == 400 + 4096
    mask = masks.two_segments(meta(Shape(1, 1, 1843, 64))).attn_mask[0, 0]
    assert mask[:189, :189].all() and mask[189:, 189:].all()
    assert mask.sum() == 189**2 + (1843 - 189) ** 2


def test_overlapping_kernels_are_divided_without_counting_time_twice():
    one_call = [
        (-5, 10, "statistics"),  # starts while the call before it still runs
        (8, 30, "void quantize_kv<256>(Params)"),
        (20, 90, "hopper_attention"),
        (85, 100, "merge_splits"),
        (40, 41, "Memset"),
    ]
    kernels = [TracedKernel(a + t, b + t, name) for t in (200, 0, 100) for a, b, name in one_call]
    assert divide(kernels, calls=3) == {"pre_pass_us": 20, "both_us": 10, "attention_us": 70}
    assert "20.0%" in report([{"case": "", **divide(kernels, calls=3)}])
    assert "saw no kernels" in report([{"case": "", **divide([])}])


def test_the_split_adds_up_a_calls_groups_of_heads():
    one_call = [
        (0, 20, "quantize_kv"),
        (15, 60, "hopper_attention"),
        (60, 70, "quantize_kv"),  # the last group has fewer heads
        (68, 100, "hopper_attention"),
    ]
    kernels = [TracedKernel(a + t, b + t, name) for t in (0, 100, 200) for a, b, name in one_call]
    assert divide(kernels, calls=3) == {"pre_pass_us": 23, "both_us": 7, "attention_us": 70}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_extra_memory_is_the_peak_less_the_output(device):
    def attend():
        scratch = torch.empty(4096, dtype=torch.uint8, device=device)
        return scratch[:1024].clone()

    assert extra_bytes(attend, torch.device(device)) == 4096


@pytest.mark.gpu
def test_peak_memory_counts_the_output_unless_that_is_q():
    case = Shape(1, 8, 4096, 64).inputs(torch.device("cuda"))
    calls = [contender(case) for contender in (contenders.ours(), contenders.ours_in_place())]
    for call in calls:
        call()
    plain, in_place = (peak_bytes(call, case.q.device) for call in calls)
    # The allocator may hand out a cached block that is up to 1 MiB too large.
    assert in_place > 0 and plain - in_place == pytest.approx(case.q.nbytes, abs=2**21)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_contender_that_writes_over_q_gets_the_queries_every_time(monkeypatch, device):
    case, fresh = Shape(1, 1, 40, 64).inputs(torch.device(device)), []
    queries = case.q.clone()

    def attend(q, k, v, out, **_):
        fresh.append(out is q and q.equal(queries))
        return out.copy_(exact_attention(q, k, v))

    monkeypatch.setattr(contenders, "sageattn", attend)
    row = compare(case, {"ours": contenders.ours_in_place()}, runs=(2, 10.0))
    assert len(fresh) >= 5 and all(fresh) and case.q.equal(queries)
    assert row["results"]["ours"]["error"] < 0.005


def test_a_reset_is_not_timed(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])

    def taking(seconds):
        return lambda: now.append(now.pop() + seconds)

    times = timing.interleaved({"a": taking(0.002)}, CPU, resets={"a": taking(1)})
    assert times == {"a": pytest.approx(2)} and now[0] > 25


@pytest.mark.parametrize("name", ["hopper", "mma:sm_89", "triton", "reference"])
def test_only_the_cuda_kernels_are_timed_with_the_linear_softmax(monkeypatch, name):
    monkeypatch.setattr(speed.backends, "select", lambda *_: (name, None))
    monkeypatch.setattr(speed, "compare", lambda case, chosen, **_: chosen)
    monkeypatch.setattr(Settings, "ceiling", None)
    (chosen,) = speed.against_peers([Shape(1, 1, 8, 8)], Settings(CPU, backend=name))
    assert (contenders.OURS_LINEAR in chosen) == (name in ("hopper", "mma:sm_89"))
    if linear := chosen.get(contenders.OURS_LINEAR):
        assert linear(Shape(1, 1, 8, 8).inputs(CPU)).keywords["softmax"] == "linear"


def test_peak_memory_is_shown_where_a_row_has_it():
    both = {contenders.TORCH: contenders.torch_default, contenders.OURS: contenders.ours()}
    row = compare(Shape(1, 1, 8, 8).inputs(CPU), both, runs=(1, 0.01))
    assert "Peak MiB" not in reports.by_case([row])
    row["results"][contenders.TORCH]["peak_bytes"] = 516 * 2**20
    del row["results"][contenders.OURS]["peak_bytes"]
    assert reports.by_case([row]).replace(" ", "").endswith("|516.0|-|")
    assert "516.0" in reports.by_contender([row])


def test_a_cell_cannot_break_its_table():
    assert render(["a", "b"], [["x|y\nz", None]]).splitlines() == [
        r"| a      | b |",
        r"| ------ | - |",
        r"| x\|y z |   |",
    ]
