"""Preferred attention, containers and the memory compiler, against a stand-in for ComfyUI."""

import weakref
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from comfyui_calls import calls, hnd, merged, patched, with_earlier
from comfyui_stand_in import (  # noqa: F401
    OWN,
    TORCH,
    Container,
    Model,
    Preference,
    attention_module,
    dispatching,
    memory_compiler,
    stand_in,
)

from sageattn256 import KernelError, OverwriteError, backends, sageattn
from sageattn256.integrations.comfyui import tune_comfyui
from sageattn256.ops import forward
from sageattn256.router import measure
from sageattn256.router.decision import Timing
from sageattn256.tuning import measure as tuning

THEIRS = torch.full((), 2.0)
HEADS, TOKENS, WIDTH = 2, 64, 64


@dispatching
def attention_int8(*args, **kwargs):
    return THEIRS


PREFERS = {"preferred_attention": Preference(attention_int8, {"attention": "int8"})}
# A sampler that makes no callbacks reaches the node only through its override.
both_ways_in = pytest.mark.parametrize("run", [Model.forward, Model.apply])


@pytest.fixture
def backend(monkeypatch):
    """Lets a test stand between the operator and the backend: `backend(prepare)`."""
    forward._prepared.cache_clear()
    real = backends.prepare
    yield lambda prepare: monkeypatch.setattr(backends, "prepare", partial(prepare, real))
    forward._prepared.cache_clear()


@pytest.fixture
def timing(fake_gpu, monkeypatch):
    """Our kernels beat ComfyUI's default function, and lose to a preferred one."""

    def time(tensors, causal, request, baseline):
        fake_gpu.timed.append(memory_compiler.recording)
        return Timing(0.5 if baseline.attend(*tensors, causal) is THEIRS else 2.0, 1.0)

    monkeypatch.setattr(measure, "_time", time)
    return fake_gpu


def seeded(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def separate():
    return [x.clone() for x in seeded(3, 1, TOKENS, WIDTH)]


def fused():
    return seeded(1, TOKENS, 3 * WIDTH).chunk(3, dim=-1)


def expected(make):
    return merged(sageattn(*(x.unflatten(2, (HEADS, -1)).transpose(1, 2) for x in make())))


class Layer:
    """Hands over its tensors in containers, and keeps what `keep` makes of them."""

    def __init__(self, make=separate, keep=lambda q, k, v: None, **options):
        self.make, self.keep, self.options = make, keep, options

    def __call__(self, attend):
        q, k, v = self.make()
        self.kept = self.keep(q, k, v)
        self.memory = [weakref.ref(x.untyped_storage()) for x in (q, k, v)]
        self.containers = q, k, v = Container(q), Container(k), Container(v)
        return attend(q, k, v, HEADS, **self.options)

    def gave_its_query_to(self, out):
        return out.untyped_storage() is self.memory[0]()

    def freed(self):
        return [memory() is None for memory in self.memory]


@both_ways_in
def test_the_preference_is_timed_and_gets_the_calls_that_are_left(timing, run):
    model, qkv = patched(always=False), seeded(3, 1, 2, 64, 32)
    assert run(model, calls(qkv, **PREFERS))[0] is THEIRS
    for none in ({}, {"preferred_attention": Preference()}):
        assert torch.equal(run(model, calls(qkv, **none))[0], merged(sageattn(*qkv)))
    assert len(timing.timed) == 2


def test_each_setting_of_a_preference_has_its_own_timing(timing):
    model, qkv = patched(always=False), seeded(3, 1, 2, 64, 32)
    for tau in (1, 2, 1):
        for preference in ((attention_int8, {"tau": tau}), (partial(attention_int8, tau=tau),)):
            model.forward(calls(qkv, preferred_attention=Preference(*preference)))
    assert len(timing.timed) == 4


def test_the_baseline_is_timed_as_it_would_be_called(timing, monkeypatch):
    seen = []

    def from_containers(q, k, v, heads, transformer_options, **kwargs):
        seen.append((q.take().shape, transformer_options["block_index"]))
        return THEIRS

    monkeypatch.setattr(attention_int8, "container_function", from_containers)
    assert patched(always=False).forward(Layer(**PREFERS), block_index=3) is THEIRS
    assert seen == [((1, HEADS, TOKENS, WIDTH // HEADS), 3), ((1, TOKENS, WIDTH), 3)]


def test_a_second_model_without_the_node_keeps_its_preference():
    assert patched().guide(Model(), Layer(**PREFERS))[1] is THEIRS


def test_another_override_displaces_the_preference_as_it_does_without_the_node():
    model = with_earlier(lambda func, *args, **kwargs: func(*args, **kwargs))
    assert model.forward(Layer(**PREFERS)) is OWN
    assert patched(model, always=False).forward(Layer(**PREFERS)) is OWN


@both_ways_in
def test_an_exact_call_is_torchs(run):
    assert run(patched(exact_first_steps=1), Layer(**PREFERS)) is TORCH


def test_the_report_says_that_exact_calls_displaced_the_preference():
    model = patched(exact_blocks="0")
    for options in ({}, PREFERS):
        model.forward(Layer(**options))
    assert ["checkpoint's preferred" in text for text in model.texts] == [False, True]


@pytest.mark.parametrize(
    ("settings", "options"),
    [({"always": False}, {}), ({}, {"is_causal": True}), ({}, {"low_precision_attention": False})],
)
def test_a_call_that_is_left_can_free_its_inputs(settings, options, monkeypatch):
    layer = Layer(**options)

    def from_containers(*args, **kwargs):
        assert args[:3] == layer.containers
        for container in args[:3]:
            container.take()
        return layer.freed()

    monkeypatch.setattr(attention_module.optimized_attention, "container_function", from_containers)
    assert patched(**settings).forward(layer) == [True, True, True]


def test_another_override_still_gets_its_containers():
    def override(func, *args, **kwargs):
        return func(*args, **kwargs)

    override.container_function = lambda q, k, v, *args, **kwargs: q
    model, layer = patched(with_earlier(override)), Layer()
    assert model.forward(layer) is layer.containers[0]
    assert model.reports[0].exact == {"taken by another attention node": 1}


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize("make", [separate, fused])
def test_the_result_is_written_over_a_query_that_nobody_else_holds(make, mode):
    with mode():
        out = patched().forward(layer := Layer(make))
    assert layer.gave_its_query_to(out) and torch.equal(out, expected(make))
    assert layer.freed() == [False, make is separate, make is separate]


def test_a_cache_of_keys_and_values_does_not_prevent_that():
    out = patched().forward(layer := Layer(keep=lambda q, k, v: (k, v)))
    assert layer.gave_its_query_to(out)
    assert all(map(torch.equal, layer.kept, separate()[1:]))


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize(
    ("make", "keep"),
    [
        (separate, lambda q, k, v: q),
        (separate, lambda q, k, v: q[:, :1]),
        (separate, lambda q, k, v: q.view(torch.int32)),
        (separate, lambda q, k, v: q.numpy()),
        (separate, lambda q, k, v: q.untyped_storage()),
        (separate, lambda q, k, v: q.__dlpack__()),
        (fused, lambda q, k, v: v),
        (fused, lambda q, k, v: q.as_strided((TOKENS * 3 * WIDTH,), (1,))),
        (lambda: 3 * separate()[:1], lambda q, k, v: None),
        (lambda: [x[:, :1].expand_as(x) for x in separate()], lambda q, k, v: None),
        (lambda: [torch.from_numpy(x.numpy()) for x in separate()], lambda q, k, v: None),
    ],
    ids=[
        *("itself", "a view", "another dtype", "NumPy", "its storage", "DLPack"),
        *("V of one projection", "the projection", "Q is K", "broadcast", "borrowed memory"),
    ],
)
def test_a_query_that_anybody_else_could_see_is_left_alone(make, keep, mode):
    with mode():
        out = patched().forward(layer := Layer(make, keep))
    assert not layer.gave_its_query_to(out) and torch.equal(out, expected(make))


def test_a_query_outside_a_container_is_left_alone():
    qkv = separate()
    patched().forward(lambda attend: attend(*qkv, HEADS))
    assert torch.equal(qkv[0], separate()[0])


def test_gradients_pass_through_containers():
    leaf = seeded(3, 1, TOKENS, WIDTH).requires_grad_()
    patched().forward(Layer(lambda: [x * 1 for x in leaf]))
    ((args, _),) = attention_module.own_calls
    assert all(x.grad_fn is not None for x in args[:3])


def test_a_kernel_that_cannot_be_had_leaves_the_call_whole(backend):
    def prepare(real, *arguments):
        raise KernelError("no such kernel")

    backend(prepare)
    assert patched().forward(Layer(fused)) is OWN
    ((args, _),) = attention_module.own_calls
    assert all(map(torch.equal, args[:3], fused()))


@pytest.mark.parametrize("failure", [torch.OutOfMemoryError, KernelError])
def test_a_query_that_is_half_overwritten_never_reaches_comfyui(backend, failure):
    def launch(tensors):
        tensors.out[:, 0] = 0
        raise failure("at the second head")

    backend(lambda real, *arguments: launch)
    with pytest.raises(OverwriteError, match="at the second head"):
        patched().forward(Layer())
    assert not attention_module.own_calls
    if failure is KernelError:  # the next run does without that kernel
        assert patched().forward(Layer()) is OWN


def test_only_one_off_work_is_outside_the_memory_compiler(timing, backend):
    recorded = {}

    def prepare(real, *arguments):  # compiles, and runs the self-check
        recorded["prepare"], launch = memory_compiler.recording, real(*arguments)
        return lambda tensors: recorded.update(launch=memory_compiler.recording) or launch(tensors)

    backend(prepare)
    patched(always=False).forward(Layer())
    assert timing.timed == [False] and recorded == {"prepare": False, "launch": True}


def test_tuning_is_outside_the_memory_compiler_and_leaves_the_call_whole(backend, monkeypatch):
    recorded, pauses = [], []

    def interleaved(calls, device):
        recorded.extend(memory_compiler.recording for call in 2 * [*calls.values()] if [call()])
        return dict.fromkeys(calls, 1.0)

    @contextmanager
    def pause(real=memory_compiler.pause_malloc_graph):
        with real():
            yield pauses.append(None)

    exact = dispatching(lambda q, *args, **kwargs: (q, memory_compiler.recording))
    monkeypatch.setattr(tuning, "interleaved", interleaved)
    monkeypatch.setattr(attention_module, "attention_pytorch", exact)
    monkeypatch.setattr(memory_compiler, "pause_malloc_graph", pause)
    profiles = []
    q, recording = tune_comfyui(Model(), profiles.append, print).forward(Layer(**PREFERS))
    assert recording and recorded and not any(recorded) and len(pauses) == 1
    assert torch.equal(q, separate()[0]) and profiles


@pytest.mark.parametrize("settings", [{}, {"exact_blocks": "0"}])
def test_a_keyword_that_is_not_known_leaves_the_call_to_the_preference(settings):
    assert patched(**settings).forward(Layer(is_causal=True, **PREFERS)) is THEIRS


def test_tuning_does_not_measure_such_a_call():
    results = []
    assert tune_comfyui(Model(), print, results.append).forward(Layer(is_causal=True)) is OWN
    assert "Nothing to measure" in results[0]


def test_a_keyword_that_asks_for_nothing_is_passed_over():
    qkv = hnd()
    (out,) = patched().forward(calls(qkv, is_causal=False, window=None))
    assert torch.equal(out, merged(sageattn(*qkv)))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"density": 0.3}, {"max_error": 0.3}])
def test_on_a_gpu_a_call_in_containers_allocates_no_output(options):
    heads, tokens = 56, 8192

    def make():
        generator = torch.Generator("cuda").manual_seed(0)
        x = torch.randn(1, tokens, 3, heads, 128, device="cuda", generator=generator).bfloat16()
        return x.permute(2, 0, 3, 1, 4).unbind()

    def layer(attend):
        q, k, v = map(Container, make())
        return attend(q, k, v, heads, skip_reshape=True)

    with torch.inference_mode():
        out = patched(dense_first_steps=0, **options).forward(layer)
        assert out.untyped_storage().nbytes() == 3 * out.nbytes  # it lies in the projection
        assert torch.equal(out, merged(sageattn(*make(), **options)))
