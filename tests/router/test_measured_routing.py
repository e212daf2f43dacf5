import logging
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from fake_gpu import Host
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from sageattn256 import SelfCheckError, SetupError, backends, sageattn, scaled_dot_product_attention
from sageattn256.errors import KernelError, UnsupportedError
from sageattn256.ops import forward
from sageattn256.router import (
    SLOWER,
    Baseline,
    Request,
    dispatch,
    forget,
    measure,
    run,
    samples,
    store,
    tables,
)
from sageattn256.router import stats as stats_module
from sageattn256.router.decision import Timing, decide
from sageattn256.router.routes import MATH_ONLY
from sageattn256.router.run import BROKEN, NO_MEMORY
from sageattn256.router.stats import Stats
from sageattn256.router.workload import Target, Workload
from sageattn256.runtime import cache
from sageattn256.utils import torch_private

REAL_TIME = measure._time
H100 = Target("hopper", "int8/int8/fp32", capability=(9, 0))
GEFORCE = Target("mma", "int8/int8/fp32", capability=(8, 9), weak_baseline=True)


def x(tokens=64, heads=2):
    return 3 * [torch.randn(1, heads, tokens, 32)]


def sized(batch, heads, queries, head_dim, keys=None, **form):
    sizes = batch, heads, heads, queries, keys or queries, head_dim
    return Workload(torch.device("cuda"), torch.bfloat16, *sizes, **form)


@pytest.fixture
def clock(monkeypatch):
    """Stops the monotonic clock at `clock.return_value`."""
    stopped = mock.Mock(return_value=0.0)
    for module in (dispatch, measure):
        monkeypatch.setattr(module, "time", mock.Mock(monotonic=stopped))
    return stopped


class TestDecision:
    @pytest.mark.parametrize(
        ("work", "on_h100", "on_geforce"),
        [
            (sized(2, 12, 4360, 256), True, True),
            (sized(1, 24, 4608, 128), True, True),
            (sized(1, 24, 4608, 128, causal=True), False, True),
            (sized(1, 24, 4608, 128, mask_dtype=torch.float16, mask_by_query=True), False, True),
            (sized(2, 10, 4000, 64), False, True),
            (sized(2, 8, 1024, 80), False, False),
        ],
    )
    def test_without_a_timing_each_kind_of_card_has_its_table(self, work, on_h100, on_geforce):
        routes = [decide(work, Request(), target) for target in (H100, GEFORCE)]
        assert [route.reason is None for route in routes] == [on_h100, on_geforce]
        assert all(route.guessed for route in routes)

    @pytest.mark.parametrize("work", [sized(2, 10, 4096, 64, 77), sized(2, 8, 256, 160)])
    def test_a_small_call_asks_for_no_timing(self, work):
        assert decide(work, Request(), GEFORCE)[:3] == (SLOWER, False, False)

    @pytest.mark.parametrize(
        ("speedup", "usually", "by_a_profile"),
        [(1.05, True, True), (1.02, False, True), (0.98, False, True), (0.9, False, False)],
    )
    def test_a_timing_overrules_the_table_by_a_margin(self, speedup, usually, by_a_profile):
        for work in (sized(2, 12, 4360, 256), sized(2, 10, 4000, 64)):
            routes = [
                decide(work, request, H100, Timing(speedup, 1.0))
                for request in (Request(), Request(tuned=True))
            ]
            assert [route.reason is None for route in routes] == [usually, by_a_profile]

    def test_no_table_overrules_a_profile(self):
        assert decide(sized(2, 10, 4000, 64), Request(tuned=True), H100).reason is None


class TestStore:
    def test_a_second_process_repeats_the_first_without_timing(self, fake_gpu):
        tensors = x()
        assert torch.equal(scaled_dot_product_attention(*tensors), sageattn(*tensors))
        forget()
        fake_gpu.speedup = 0.5
        assert torch.equal(scaled_dot_product_attention(*tensors), sageattn(*tensors))
        assert len(fake_gpu.timed) == 1
        forget(on_disk=True)
        assert Host().attend(*tensors) is None

    def test_near_lengths_share_a_timing(self, fake_gpu):
        for tokens in (60, 64, 69, 128):
            Host().attend(*x(tokens))
        assert [q.shape[2] for q, *_ in fake_gpu.timed] == [60, 128]

    def test_each_baseline_and_each_choice_of_torchs_kernels_has_its_own(self, fake_gpu):
        router, tensors = Host(), x()
        fake_gpu.speedup = 0.5
        assert router.attend(*tensors) is None
        fake_gpu.speedup = 2
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            assert router.attend(*tensors) is not None
        assert router.attend(*tensors, baseline=Baseline("another", print)) is not None
        assert (router.attend(*tensors), len(fake_gpu.timed)) == (None, 3)

    def test_a_damaged_one_costs_a_new_timing(self, fake_gpu):
        Host().attend(*x())
        [stored] = store.files()
        stored.write_bytes(stored.read_bytes()[:-3])
        for _ in range(2):
            forget()
            assert Host().attend(*x()) is not None
        assert len(fake_gpu.timed) == 2

    def test_so_has_each_order_of_kernels_and_each_flash_attention(self, fake_gpu, monkeypatch):
        host, kernels = Host(), [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION]
        for order in (kernels, kernels[::-1], kernels):
            with sdpa_kernel(order, set_priority=True):
                host.attend(*x())
        assert len(fake_gpu.timed) == 2
        host.attend(*x())
        monkeypatch.setattr(torch_private, "_flash_implementation", lambda: "FA3")
        host.attend(*x())
        assert len(fake_gpu.timed) == 4

    def test_each_dtype_has_its_own_route(self, fake_gpu):
        host, fake_gpu.speedup = Host(), 0.5
        assert host.attend(*(each.half() for each in x())) is None
        fake_gpu.speedup = 2
        assert host.attend(*(each.bfloat16() for each in x())) is not None

    @pytest.mark.parametrize("by_the_table", [False, True])
    def test_without_a_writable_one_every_run_goes_by_the_table(self, fake_gpu, by_the_table):
        cache.directory().write_text("a file, where a folder should be")
        fake_gpu.table_expects_gain = by_the_table
        for fake_gpu.speedup in (0.5, 2):
            forget()
            assert (Host().attend(*x()) is not None) == by_the_table
        assert not fake_gpu.timed and "cannot be written" in measure.status()

    def test_of_ranks_that_time_at_once_the_first_to_store_decides(self, fake_gpu, monkeypatch):
        ranks, write, work = 4, cache.write, sized(1, 1, 64, 32)
        cache.directory().mkdir()
        monkeypatch.setattr(cache, "write", lambda *args: (time.sleep(0.05), write(*args)))

        def rank(number):
            store.write_if_first("timing-race", work, Timing(1.0 + number, 1.0))
            return store.read("timing-race", work)

        with ThreadPoolExecutor(ranks) as pool:
            [agreed] = set(pool.map(rank, range(ranks)))
        assert agreed == store.read("timing-race", work)

    def test_a_rank_that_came_second_drops_its_own_timing(self, fake_gpu, monkeypatch):
        def meanwhile(*_):
            monkeypatch.setattr(measure, "_time", fake_gpu.time)
            Host().attend(*x())
            forget()
            return Timing(1.0, 2.0)

        monkeypatch.setattr(measure, "_time", meanwhile)
        assert Host().attend(*x()) is not None

    def test_threads_time_a_call_once(self, fake_gpu):
        router, tensors = Host(), x()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: router.attend(*tensors), range(8)))
        assert (router.stats.quantized, len(fake_gpu.timed)) == (8, 1)


class TestWhereNothingCanBeTimed:
    def test_turned_off_a_stored_answer_goes_before_the_table(self, fake_gpu, monkeypatch):
        fake_gpu.table_expects_gain = False
        Host().attend(*x())
        monkeypatch.setenv(measure.SETTING, "0")
        assert Host().attend(*x()) is not None
        assert (Host().attend(*x(128)), len(fake_gpu.timed)) == (None, 1)
        monkeypatch.setenv(measure.SETTING, "never")
        forget()
        with pytest.raises(ValueError, match=r"SAGEATTN256_MEASURE .*'never'"):
            Host().attend(*x(128))

    def test_a_captured_call_is_timed_when_it_next_runs_eagerly(self, fake_gpu):
        router, fake_gpu.table_expects_gain = Host(), False
        with mock.patch.object(measure, "is_capturing", return_value=True):
            assert router.attend(*x()) is None
        assert router.attend(*x()) is not None

    def test_a_dispatch_mode_sees_no_timing(self, fake_gpu):
        with FlopCounterMode(display=False):
            assert Host().attend(*x()) is not None
        assert not fake_gpu.timed

    @pytest.mark.parametrize(
        "result", [{"side_effect": torch.OutOfMemoryError}, {"return_value": None}]
    )
    def test_after_a_failed_or_unsteady_timing_the_table_serves_until_a_later_try(
        self, fake_gpu, clock, result
    ):
        host, fake_gpu.speedup, tried_at = Host(), 0.5, []
        with mock.patch.object(measure, "_time", **result) as failing:
            for clock.return_value in range(0, 100, 5):
                assert host.attend(*x()) is not None
                tried_at += [clock.return_value] * failing.called
                failing.reset_mock()
        assert (tried_at, store.files()) == ([0, 10, 30, 70], [])
        clock.return_value = 200
        assert (host.attend(*x()), len(store.files())) == (None, 1)

    def test_in_training_a_guess_holds_so_that_a_recomputation_repeats_it(self, fake_gpu, clock):
        host, fake_gpu.speedup = Host(train=True), 0.5
        with mock.patch.object(measure, "_time", return_value=None):
            assert host.attend(*x()) is not None
        clock.return_value = 10**6
        assert host.attend(*x()) is not None


class TestTiming:
    @pytest.fixture(autouse=True)
    def real(self, fake_gpu, monkeypatch):
        monkeypatch.setattr(measure, "_time", REAL_TIME)

    def test_the_baseline_is_what_is_timed_and_random_numbers_are_left_alone(self, monkeypatch):
        def count_calls(calls, device):
            before = baseline.call_count
            return {
                name: (call(), baseline.call_count - before + 0.5)[1]
                for name, call in calls.items()
            }

        monkeypatch.setattr(measure, "QUICKEST_MS", 0)
        monkeypatch.setattr(measure, "steady_ms", count_calls)
        tensors, baseline, host = x(), mock.Mock(), Host()
        state = torch.get_rng_state()
        assert host.attend(*tensors, baseline=Baseline("slow", baseline)).any()
        assert host.stats.speedup == pytest.approx(3)
        assert torch.equal(state, torch.get_rng_state())

    @pytest.mark.parametrize("density", [None, 0.5])
    def test_a_layer_with_huge_logits_does_not_decide_for_ordinary_ones(self, monkeypatch, density):
        def kernel(tensors, *_):
            return 9.0 if tensors[0].abs().max() > 10 else 1.0

        monkeypatch.setattr(run, "quantized", kernel)
        monkeypatch.setattr(measure, "QUICKEST_MS", 0)
        monkeypatch.setattr(
            measure, "steady_ms", lambda calls, _: {n: c() for n, c in calls.items()}
        )
        host, baseline = Host(density=density), Baseline("steady", lambda *_: 2.0)
        for size in (1000, 1):
            host.attend(*(size * each for each in x()), baseline=baseline)
        assert (host.stats.quantized, host.stats.speedup) == (2, pytest.approx(2))

    def test_the_tensors_are_gaussian_with_the_calls_strides_dtype_and_mask(
        self, fake_gpu, monkeypatch
    ):
        monkeypatch.setattr(measure, "_time", fake_gpu.time)
        q, _, v = torch.zeros(2, 64, 3, 4, 32, dtype=torch.float16).permute(2, 0, 3, 1, 4)
        real = q, torch.zeros_like(q[:, :1]).expand_as(q), v, torch.rand(2, 1, 64, 64) < 0.5
        for _ in range(2):
            forget(on_disk=True)
            Host().attend(*real)
        first, second = fake_gpu.timed
        assert all(map(torch.equal, first, second)) and torch.equal(first[3], real[3])
        for timed, given in zip(first[:3], real, strict=False):
            assert (timed.shape, timed.stride(), timed.dtype) == (
                given.shape,
                given.stride(),
                given.dtype,
            )
            assert timed.float().std() == pytest.approx(1, abs=0.05)

    def test_they_take_bounded_memory(self, fake_gpu, monkeypatch):
        monkeypatch.setattr(measure, "_time", fake_gpu.time)
        monkeypatch.setattr(samples, "QUERIES_A_PROCESSOR", 1)
        monkeypatch.setattr(samples, "MOST_BYTES", 2 * 64 * 32 * 4)
        Host().attend(*torch.randn(1, 64, 3, 8, 32).permute(2, 0, 3, 1, 4))
        [(*tensors, _)] = fake_gpu.timed
        for timed in tensors:
            assert timed.untyped_storage().nbytes() == samples.MOST_BYTES
            assert timed.shape == (1, 2, 64, 32) and timed.transpose(1, 2).is_contiguous()

    def test_a_quick_baseline_wins_without_a_kernel_being_compiled(self, monkeypatch):
        monkeypatch.setattr(measure, "mean_ms", lambda *_: measure.QUICKEST_MS / 2)
        monkeypatch.setattr(run, "quantized", None)
        assert Host().attend(*x()) is None

    @pytest.mark.parametrize("mask", [None, (64, 64), (3, 8, 1, 64)])
    def test_a_huge_call_is_timed_on_some_of_its_heads(self, monkeypatch, mask):
        q, k = torch.randn(3, 8, 64, 32), torch.randn(3, 4, 64, 32)
        monkeypatch.setattr(samples, "MOST_OPERATIONS", 4 * 4 * 64 * 64 * 32)
        monkeypatch.setattr(samples, "QUERIES_A_PROCESSOR", 1)
        monkeypatch.setattr(measure, "steady_ms", lambda *_: {"baseline_ms": 3, "quantized_ms": 1})
        monkeypatch.setattr(measure, "QUICKEST_MS", 0)
        baseline, router = mock.Mock(wraps=measure.TORCH.attend), Host()
        mask = mask and torch.zeros(mask)
        assert (
            router.attend(q, k, k, mask, enable_gqa=True, baseline=Baseline("r", baseline)).shape
            == q.shape
        )
        assert [x.shape[:2] for x in baseline.call_args.args[:3]] == [(1, 4), (1, 2), (1, 2)]
        assert router.stats.saved_seconds == pytest.approx(6 * 2e-3)


FAILURES = {
    BROKEN: SelfCheckError("report this"),
    "the kernel could not be compiled or loaded": KernelError("no C compiler"),
    "the compiler or the driver is missing or too old": SetupError("no NVRTC"),
}


class TestFailures:
    @pytest.fixture
    def kernel(self, fake_gpu, monkeypatch):
        kernel = mock.Mock(wraps=forward.run)
        monkeypatch.setattr(forward, "run", kernel)
        monkeypatch.setattr(measure, "_time", REAL_TIME)
        monkeypatch.setattr(measure, "QUICKEST_MS", 0)
        run._warn_once.cache_clear()
        return kernel

    @pytest.mark.parametrize("always", [False, True])
    @pytest.mark.parametrize("reason", FAILURES)
    def test_a_kernel_that_fails_is_given_up_loudly(self, kernel, caplog, always, reason):
        host, kernel.side_effect = Host(always=always), (error := FAILURES[reason])
        assert [host.attend(*x()) for _ in range(3)] == [None] * 3
        assert (host.stats.exact, kernel.call_count) == ({reason: 3}, 1)
        assert (caplog.records[0].levelno, caplog.records[0].args) == (
            logging.WARNING,
            (str(error),),
        )
        with pytest.raises(type(error)):
            Host(always=always, strict=True).attend(*x())

    @pytest.mark.parametrize("measured", "01")
    @pytest.mark.parametrize("reason", FAILURES)
    def test_and_never_enters_a_graph(self, kernel, monkeypatch, reason, measured):
        monkeypatch.setenv(measure.SETTING, measured)
        torch.compiler.reset()
        tensors, kernel.side_effect = x(), FAILURES[reason]
        compiled = torch.compile(scaled_dot_product_attention, fullgraph=True, backend="eager")
        assert torch.equal(compiled(*tensors), F.scaled_dot_product_attention(*tensors))

    def test_a_lack_of_memory_leaves_calls_to_torch_for_a_while(self, kernel, clock):
        host, kernel.side_effect = Host(always=True), torch.OutOfMemoryError
        assert [host.attend(*x()) for _ in range(2)] == [None] * 2
        kernel.side_effect, clock.return_value = None, measure.RETRY_SECONDS
        assert host.attend(*x()) is not None
        assert (host.stats.exact, kernel.call_count) == ({NO_MEMORY: 2}, 2)

    def test_only_a_call_worth_quantizing_reports_a_missing_compiler(self, kernel, monkeypatch):
        monkeypatch.setattr(backends, "select", mock.Mock(side_effect=SetupError("no NVRTC")))
        monkeypatch.setattr(tables, "expects_gain", lambda work, *_: work.keys > 100)
        monkeypatch.setenv(measure.SETTING, "0")
        host = Host()
        assert all(host.attend(*x(tokens)) is None for tokens in (20, 64, 131))
        assert host.stats.exact == {
            SLOWER: 2,
            "the compiler or the driver is missing or too old": 1,
        }


@pytest.mark.parametrize("speedup", [0.5, 2.0])
def test_a_compiled_call_is_timed_on_made_up_tensors_and_agrees_with_eager_ones(fake_gpu, speedup):
    torch.compiler.reset()
    fake_gpu.speedup, fake_gpu.table_expects_gain = speedup, speedup < 1
    tensors, compiler = x(), CompileCounterWithBackend("eager")
    compiled = torch.compile(scaled_dot_product_attention, fullgraph=True, backend=compiler)
    expected = (sageattn if speedup > 1 else F.scaled_dot_product_attention)(*tensors)
    for attend in (compiled, scaled_dot_product_attention, compiled):
        assert torch.equal(attend(*tensors), expected)
    assert (compiler.frame_count, [q.shape for q, *_ in fake_gpu.timed]) == (1, [(1, 2, 64, 32)])


@pytest.mark.parametrize(
    "change",
    [
        lambda q, k, v: (q, k, v[..., :16]),
        lambda q, k, v: (q, k.half(), v),
        lambda q, k, v: (q, k, v.clone().requires_grad_()),
        lambda q, k, v: (q, k, v, None, 0.5),
    ],
)
def test_a_remembered_route_quantizes_no_call_that_only_looks_alike(fake_gpu, change):
    router, tensors = Host(), x()
    outs = [router.attend(*call) for call in (tensors, change(*tensors), tensors)]
    assert [out is None for out in outs] == [False, True, False]


def test_a_float32_call_that_was_left_is_judged_again_under_autocast(fake_gpu):
    tensors, fake_gpu.speedup = x(), 0.5
    exact = scaled_dot_product_attention(*tensors)
    assert torch.equal(exact, F.scaled_dot_product_attention(*tensors))
    fake_gpu.speedup = 2
    expected = sageattn(*(each.bfloat16() for each in tensors))
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(scaled_dot_product_attention(*tensors), expected)


def test_a_remembered_route_takes_any_scale_and_shows_its_operator_to_a_tracer(fake_gpu):
    tensors = x()
    for scale in (None, 0.5, 1, torch.tensor(0.25)):
        out = scaled_dot_product_attention(*tensors, scale=scale)
        assert torch.equal(out, sageattn(*tensors, sm_scale=scale))
    graph = make_fx(lambda *tensors: scaled_dot_product_attention(*tensors))(*tensors)
    assert "sageattn256.attention" in graph.code


def test_the_report_gives_the_measured_gain(fake_gpu):
    router, comfyui = Host(), measure.TORCH._replace(host="ComfyUI")
    router.stats = Stats(host="ComfyUI")
    for _ in range(500):
        router.attend(*x(8), layer="b", keep_exact="early step")
    for _ in range(4):
        router.attend(*x(), layer="a")
    fake_gpu.speedup = 0.75
    router.attend(*x(128), layer="b", baseline=comfyui)
    assert str(router.stats).splitlines() == [
        "Attention calls: 4 quantized, 500 exact, 1 left to ComfyUI."
        " Quantized ones ran 2.00x as fast, which took about 0.004 s"
        " off attention's time on the GPU.",
        "layer  calls  query shape x keys     measured  ran as",
        "b        500  (1, 2, 8, 32) x 8                exact: early step",
        "a          4  (1, 2, 64, 32) x 64       2.00x  reference int8/int8/fp32",
        "b          1  (1, 2, 128, 32) x 128     0.75x"
        "  left to ComfyUI: ComfyUI is faster at this size",
    ]


def test_a_small_call_is_settled_without_reading_torchs_settings(fake_gpu, monkeypatch):
    router, small, large = Host(), x(8), x(64)
    with sdpa_kernel(SDPBackend.MATH):
        assert router.attend(*small) is router.attend(*large) is None
    assert router.attend(*large) is not None
    assert router.attend(*large, dropout_p=0.1) is None
    monkeypatch.setattr(dispatch, "kernel_settings", None)
    assert router.attend(*small, dropout_p=0.1) is None
    assert router.stats.exact == {SLOWER: 2, MATH_ONLY: 1, "dropout": 1}


def test_a_strict_small_call_is_refused_though_its_size_came_before(fake_gpu):
    router = Host(strict=True)
    assert router.attend(*x(8)) is None
    with pytest.raises(UnsupportedError, match="dropout"):
        router.attend(*x(8), dropout_p=0.1)


def test_endless_new_shapes_take_bounded_memory_and_are_all_counted(monkeypatch):
    monkeypatch.setattr(stats_module, "MOST_OUTCOMES", 8)
    router = Host()
    for tokens in range(1, 1101):
        router.attend(*x(tokens, heads=1))
    assert (dispatch._memo.cache_info().currsize, len(router.stats.rows())) == (2048, 9)
    assert sum(router.stats.exact.values()) == 1100


@pytest.mark.gpu
def test_on_a_gpu_the_route_follows_torchs_choice_of_kernels(monkeypatch, tmp_path):
    monkeypatch.setenv("SAGEATTN256_CACHE", str(tmp_path))
    for limit in ("SPREAD", "MOST_WAIT_MS"):  # other tests may be using the GPU
        monkeypatch.setattr(f"sageattn256.utils.steady_timing.{limit}", float("inf"))
    q = torch.randn(2, 10, 4000, 128, device="cuda", dtype=torch.bfloat16)
    router = Host()
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert torch.equal(router.attend(q, q, q), sageattn(q, q, q))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):  # a new kind of call, which a timing would break
            out = router.attend(q[:1], q[:1], q[:1])
    graph.replay()
    assert torch.equal(out, sageattn(q[:1], q[:1], q[:1]))
    assert [bool(row.outcome.speedup) for row in router.stats.rows()] == [True, False]
