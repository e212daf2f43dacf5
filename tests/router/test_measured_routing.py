import logging
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from sageattn256 import SelfCheckError, SetupError, backends, sageattn, scaled_dot_product_attention
from sageattn256.core.recipe import Precision
from sageattn256.ops import forward
from sageattn256.router import SLOWER, Request, Rival, Router, call, forget, measure, run, tables
from sageattn256.router import router as router_module
from sageattn256.router import stats as stats_module
from sageattn256.router.call import Call, Mask, Target
from sageattn256.router.decision import BROKEN, Timing, decide
from sageattn256.router.stats import Stats
from sageattn256.runtime import cache

REAL_TIME, REAL_TARGET = measure._time, call._target
H100 = Target("hopper", "int8/int8/fp32", capability=(9, 0))
GEFORCE = Target("mma", "int8/int8/fp32", capability=(8, 9), weak_rival=True)


def x(tokens=64, heads=2):
    return 3 * [torch.randn(1, heads, tokens, 32)]


def sized(batch, heads, queries, head_dim, keys=None, mask=None, causal=False):
    sizes = batch, heads, heads, queries, keys or queries, head_dim
    return Call(torch.device("cuda"), torch.bfloat16, *sizes, mask, causal)


class TestDecision:
    @pytest.mark.parametrize(
        ("described", "on_h100", "on_geforce"),
        [
            (sized(2, 12, 4360, 256), True, True),
            (sized(1, 24, 4608, 128), True, True),
            (sized(1, 24, 4608, 128, causal=True), False, True),
            (sized(1, 24, 4608, 128, mask=Mask(torch.float16, False, True)), False, True),
            (sized(2, 10, 4000, 64), False, True),
            (sized(2, 8, 1024, 80), False, False),
        ],
    )
    def test_without_a_timing_each_kind_of_card_has_its_table(self, described, on_h100, on_geforce):
        routes = [decide(described, Request(), target, False) for target in (H100, GEFORCE)]
        assert [route.reason is None for route in routes] == [on_h100, on_geforce]
        assert all(route.guessed for route in routes)

    @pytest.mark.parametrize("described", [sized(2, 10, 4096, 64, 77), sized(2, 8, 256, 160)])
    def test_a_small_call_asks_for_no_timing(self, described):
        assert decide(described, Request(), GEFORCE, False)[:3] == (SLOWER, False, False)

    @pytest.mark.parametrize(
        ("speedup", "usually", "by_a_profile"),
        [(1.05, True, True), (1.02, False, True), (0.98, False, True), (0.9, False, False)],
    )
    def test_a_timing_overrules_the_table_by_a_margin(self, speedup, usually, by_a_profile):
        for described in (sized(2, 12, 4360, 256), sized(2, 10, 4000, 64)):
            routes = [
                decide(described, request, H100, False, Timing(speedup, 1.0))
                for request in (Request(), Request(Precision()))
            ]
            assert [route.reason is None for route in routes] == [usually, by_a_profile]

    def test_no_table_overrules_a_profile(self):
        assert decide(sized(2, 10, 4000, 64), Request(Precision()), H100, False).reason is None


class TestStore:
    def test_a_second_process_repeats_the_first_without_timing(self, fake_gpu):
        tensors = x()
        assert torch.equal(scaled_dot_product_attention(*tensors), sageattn(*tensors))
        forget()
        fake_gpu.speedup = 0.5
        assert torch.equal(scaled_dot_product_attention(*tensors), sageattn(*tensors))
        assert len(fake_gpu.timed) == 1
        forget(on_disk=True)
        assert Router().attend(*tensors) is None

    def test_near_lengths_share_a_timing(self, fake_gpu):
        for tokens in (60, 64, 69, 128):
            Router().attend(*x(tokens))
        assert [q.shape[2] for q, *_ in fake_gpu.timed] == [60, 128]

    def test_each_rival_and_each_choice_of_torchs_kernels_has_its_own(self, fake_gpu):
        router, tensors = Router(), x()
        fake_gpu.speedup = 0.5
        assert router.attend(*tensors) is None
        fake_gpu.speedup = 2
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            assert router.attend(*tensors) is not None
        assert router.attend(*tensors, rival=Rival("another", print)) is not None
        assert (router.attend(*tensors), len(fake_gpu.timed)) == (None, 3)

    def test_a_damaged_one_costs_a_new_timing(self, fake_gpu):
        Router().attend(*x())
        [stored] = cache.directory().iterdir()
        stored.write_bytes(stored.read_bytes()[:-3])
        for _ in range(2):
            forget()
            assert Router().attend(*x()) is not None
        assert len(fake_gpu.timed) == 2

    def test_an_unwritable_one_costs_one_timing_a_process(self, fake_gpu):
        cache.directory().write_text("a file, where a folder should be")
        assert all(Router().attend(*x()) is not None for _ in range(2))
        assert len(fake_gpu.timed) == 1

    def test_of_two_ranks_that_time_at_once_the_first_to_store_decides(self, fake_gpu, monkeypatch):
        def meanwhile(*_):
            monkeypatch.setattr(measure, "_time", fake_gpu.time)
            Router().attend(*x())
            forget()
            return Timing(1.0, 2.0)

        monkeypatch.setattr(measure, "_time", meanwhile)
        assert Router().attend(*x()) is not None

    def test_threads_time_a_call_once(self, fake_gpu):
        router, tensors = Router(), x()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: router.attend(*tensors), range(8)))
        assert (router.stats.quantized, len(fake_gpu.timed)) == (8, 1)


class TestWhereNothingCanBeTimed:
    def test_turned_off_a_stored_answer_goes_before_the_table(self, fake_gpu, monkeypatch):
        fake_gpu.table_expects_gain = False
        Router().attend(*x())
        monkeypatch.setenv(measure.SETTING, "0")
        assert Router().attend(*x()) is not None
        assert (Router().attend(*x(128)), len(fake_gpu.timed)) == (None, 1)
        monkeypatch.setenv(measure.SETTING, "never")
        with pytest.raises(ValueError, match=r"SAGEATTN256_MEASURE .*'never'"):
            Router().attend(*x(128))

    def test_a_captured_call_is_timed_when_it_next_runs_eagerly(self, fake_gpu):
        router, fake_gpu.table_expects_gain = Router(), False
        with mock.patch.object(measure, "is_capturing", return_value=True):
            assert router.attend(*x()) is None
        assert router.attend(*x()) is not None

    def test_a_dispatch_mode_sees_no_timing(self, fake_gpu):
        with FlopCounterMode(display=False):
            assert Router().attend(*x()) is not None
        assert not fake_gpu.timed

    def test_a_lack_of_memory_is_neither_raised_nor_stored(self, fake_gpu):
        router = Router()
        with mock.patch.object(measure, "_time", side_effect=torch.OutOfMemoryError) as failing:
            assert all(router.attend(*x()) is not None for _ in range(2))
        fake_gpu.speedup = 0.5
        assert (failing.call_count, Router().attend(*x())) == (1, None)


class TestTiming:
    @pytest.fixture(autouse=True)
    def real(self, fake_gpu, monkeypatch):
        monkeypatch.setattr(measure, "_time", REAL_TIME)

    def test_the_rival_is_what_is_timed_and_random_numbers_are_left_alone(self, monkeypatch):
        tensors, ours = x(), mock.Mock()
        monkeypatch.setattr(measure, "quantized", ours)
        state = torch.get_rng_state()
        assert Router().attend(*tensors, rival=Rival("slow", lambda *_: time.sleep(0.02))).any()
        assert ours.called
        assert torch.equal(state, torch.get_rng_state())

    def test_a_quick_rival_wins_without_a_kernel_being_compiled(self, monkeypatch):
        monkeypatch.setattr(measure, "QUICKEST_MS", 1e6)
        monkeypatch.setattr(measure, "quantized", None)
        assert Router().attend(*x()) is None

    @pytest.mark.parametrize("mask", [None, (64, 64), (3, 8, 1, 64)])
    def test_a_huge_call_is_timed_on_some_of_its_heads(self, monkeypatch, mask):
        q, k = torch.randn(3, 8, 64, 32), torch.randn(3, 4, 64, 32)
        monkeypatch.setattr(measure, "MOST_OPERATIONS", 4 * 4 * 64 * 64 * 32)
        monkeypatch.setattr(measure, "QUERIES_A_PROCESSOR", 1)
        monkeypatch.setattr(measure, "interleaved", lambda *_: {"rival": 3.0, "dense": 1.0})
        monkeypatch.setattr(measure, "QUICKEST_MS", 0)
        rival, router = mock.Mock(wraps=measure.TORCH.attend), Router()
        mask = mask and torch.zeros(mask)
        assert (
            router.attend(q, k, k, mask, enable_gqa=True, rival=Rival("r", rival)).shape == q.shape
        )
        assert [x.shape[:2] for x in rival.call_args.args[:3]] == [(1, 4), (1, 2), (1, 2)]
        assert router.stats.saved_seconds == pytest.approx(6 * 2e-3)


class TestFailures:
    @pytest.fixture
    def broken(self, fake_gpu, monkeypatch):
        kernel = mock.Mock(side_effect=SelfCheckError("report this"))
        monkeypatch.setattr(forward, "run", kernel)
        monkeypatch.setattr(measure, "_time", REAL_TIME)
        monkeypatch.setattr(measure, "QUICKEST_MS", 0)
        run._warn_once.cache_clear()
        return kernel

    @pytest.mark.parametrize("always", [False, True])
    def test_a_kernel_that_fails_its_self_check_is_given_up_loudly(self, broken, caplog, always):
        router = Router(always=always)
        assert [router.attend(*x()) for _ in range(3)] == [None] * 3
        assert (router.stats.exact, broken.call_count) == ({BROKEN: 3}, 1)
        assert (caplog.records[0].levelno, caplog.records[0].args) == (
            logging.WARNING,
            ("report this",),
        )
        with pytest.raises(SelfCheckError):
            Router(always=always, strict=True).attend(*x())

    def test_and_never_enters_a_graph(self, broken, monkeypatch):
        monkeypatch.setenv(measure.SETTING, "0")
        torch.compiler.reset()
        tensors = x()
        compiled = torch.compile(scaled_dot_product_attention, fullgraph=True, backend="eager")
        assert torch.equal(compiled(*tensors), F.scaled_dot_product_attention(*tensors))

    def test_only_a_call_worth_quantizing_raises_for_a_missing_compiler(
        self, fake_gpu, monkeypatch
    ):
        monkeypatch.setattr(backends, "select", mock.Mock(side_effect=SetupError("no NVRTC")))
        monkeypatch.setattr(call, "_target", lambda *a: REAL_TARGET(*a)._replace(capability=(8, 9)))
        monkeypatch.setattr(tables, "expects_gain", lambda call, *_: call.keys > 100)
        assert Router().attend(*x(20)) is None
        assert Router().attend(*x(64)) is None
        assert Router().attend(*x(131), dropout_p=0.1) is None
        with pytest.raises(SetupError, match="no NVRTC"):
            Router().attend(*x(131))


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
    router, tensors = Router(), x()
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
    router = Router(stats=Stats(host="ComfyUI"))
    for _ in range(500):
        router.attend(*x(8), layer="b", keep_exact="early step")
    for _ in range(4):
        router.attend(*x(), layer="a")
    fake_gpu.speedup = 0.75
    router.attend(*x(128), layer="b")
    assert str(router.stats).splitlines() == [
        "Attention calls: 4 quantized, 500 exact, 1 left to ComfyUI."
        " Quantized ones ran 2.00x as fast, and saved about 0.004 s.",
        "layer  calls  query shape x keys     measured  ran as",
        "b        500  (1, 2, 8, 32) x 8                exact: early step",
        "a          4  (1, 2, 64, 32) x 64       2.00x  reference int8/int8/fp32",
        "b          1  (1, 2, 128, 32) x 128     0.75x"
        "  left to ComfyUI: ComfyUI is faster at this size",
    ]


def test_endless_new_shapes_take_bounded_memory_and_are_all_counted(monkeypatch):
    monkeypatch.setattr(router_module, "MEMO_SIZE", 8)
    monkeypatch.setattr(stats_module, "MOST_OUTCOMES", 8)
    router = Router()
    for tokens in range(1, 101):
        router.attend(*x(tokens))
    assert (len(router.memo) <= 8, len(router.stats.rows())) == (True, 9)
    assert sum(router.stats.exact.values()) == 100


@pytest.mark.gpu
def test_on_a_gpu_the_route_follows_torchs_choice_of_kernels(monkeypatch, tmp_path):
    monkeypatch.setenv("SAGEATTN256_CACHE", str(tmp_path))
    q = torch.randn(2, 10, 4000, 64, device="cuda", dtype=torch.bfloat16)
    router = Router()
    with sdpa_kernel(SDPBackend.MATH):
        assert torch.equal(router.attend(q, q, q), sageattn(q, q, q))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):  # a new kind of call, which a timing would break
            out = router.attend(q[:1], q[:1], q[:1])
    graph.replay()
    assert torch.equal(out, sageattn(q[:1], q[:1], q[:1]))
    assert [bool(row.outcome.speedup) for row in router.stats.rows()] == [True, False]
