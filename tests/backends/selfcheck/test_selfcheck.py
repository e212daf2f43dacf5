"""The self-check: on the CPU around the reference backend, and on a GPU around real kernels."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from gradient_support import falling_back
from support import Backend, coin, emptied, every_kernel, normal, qkv, shifted

from sageattn256 import KernelError, SelfCheckError, SetupError, sageattn
from sageattn256.backends import reference, selfcheck
from sageattn256.backends.cuda import launcher
from sageattn256.backends.cuda.variants import variant_for
from sageattn256.backends.reference import backward as reference_backward
from sageattn256.backends.selfcheck.samples import Kind
from sageattn256.core.architectures import ARCHITECTURES
from sageattn256.core.problem import MaskKind
from sageattn256.core.recipe import Precision
from sageattn256.ops import checks, forward
from sageattn256.ops.arguments import Arguments
from sageattn256.runtime import fingerprint, nvrtc

CPU = torch.device("cpu")
PLAIN = Kind(64, (torch.bfloat16,) * 3, True, (1, 1, 1), None, False, False)
MASKED = replace(PLAIN, mask=MaskKind(torch.bool, True, True))
KINDS = {
    "plain": PLAIN,
    "masked": MASKED,
    "causal packed": replace(MASKED, causal=True, packed=True),
    "key bias": replace(PLAIN, head_dim=256, mask=MaskKind(torch.float16, False, False)),
    "strided": replace(PLAIN, dtypes=(torch.float32,) * 3, aligned=False, channel_steps=(1, 2, 1)),
    "blocks": replace(MASKED, block_size=(128, 64)),
    "small causal blocks": replace(PLAIN, head_dim=128, causal=True, block_size=(64, 64)),
    "density": replace(PLAIN, mask=MaskKind(torch.bool, False, True), selects=True),
}


def problem_of(q, k, v, mask=None):
    return checks.problem_of(Arguments(q, k, v, mask))


class Kernel:
    """The reference backend, given a changed problem or followed by some damage."""

    def __init__(self, damage=lambda tensors: None, **changes):
        self.damage, self.changes, self.launches = damage, changes, 0
        self.subject = selfcheck.Subject("a kernel", "a compiler", Precision(), self.prepare)

    def prepare(self, problem):
        def launch(tensors):
            self.launches += 1
            tensors = tensors._replace(**{n: None for n, x in self.changes.items() if x is None})
            reference.prepare(replace(problem, **self.changes), Precision())(tensors)
            self.damage(tensors)

        return launch

    def require(self):
        selfcheck.require(self.subject, problem_of(*qkv()))


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch, tmp_path):
    monkeypatch.setenv("SAGEATTN256_CACHE", str(tmp_path))
    monkeypatch.delenv(selfcheck.SWITCH, raising=False)
    monkeypatch.setattr(selfcheck, "_verdicts", {})
    monkeypatch.setattr(forward, "_prepared", emptied(forward._prepared))


@pytest.fixture
def cpu_as_gpu(monkeypatch):
    monkeypatch.setattr(selfcheck, "_is_compiled", lambda device: True)
    monkeypatch.setattr(fingerprint, "gpu", lambda device: "a GPU")
    monkeypatch.setattr(selfcheck, "_driver", lambda: "13.0")


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_sound_kernel_passes_with_room_to_spare(kind, monkeypatch):
    monkeypatch.setattr(selfcheck, "_SLACK", selfcheck._SLACK / 1.5)
    monkeypatch.setattr(selfcheck, "_ROW_SLACK", selfcheck._ROW_SLACK / 2)
    assert selfcheck.find_fault(Kernel().subject, kind, CPU) is None
    assert Kind.of(kind.samples()[0].problem(CPU)) == kind


def backward(damage=lambda gradients: None):
    def prepare(*problems):
        def launch(tensors, gradients):
            reference_backward.prepare(*problems)(tensors, gradients)
            damage(gradients)

        return launch

    return selfcheck.Subject("a backward kernel", "a compiler", Precision(), prepare, True)


@pytest.mark.parametrize("kind", [name for name in KINDS if name != "density"])
@pytest.mark.parametrize("fallback", [False, True])
def test_a_sound_backward_pass_passes_with_room_to_spare(kind, fallback, monkeypatch):
    monkeypatch.setattr(selfcheck, "_SLACK", selfcheck._SLACK / 2)
    monkeypatch.setattr(selfcheck, "_ROW_SLACK", selfcheck._ROW_SLACK / 2)
    with falling_back(fallback):
        assert selfcheck.find_fault(backward(), KINDS[kind], CPU) is None


@pytest.mark.parametrize("which", range(3))
def test_one_wrong_token_of_any_gradient_is_caught(which):
    broken = backward(lambda gradients: gradients[which][1, 0, -1].zero_())
    assert "its error" in selfcheck.find_fault(broken, PLAIN, CPU)


def fail(error):
    def damage(tensors):
        raise error

    return damage


@pytest.mark.parametrize(
    ("kernel", "kind", "fault"),
    [
        (Kernel(lambda t: t.out.mul_(1.04)), "plain", "its error"),
        (Kernel(lambda t: t.out[1, 1, -1].mul_(1.2)), "plain", "its error"),
        (Kernel(lambda t: t.out[0, 0, 3, 5].fill_(torch.nan)), "plain", "1 of 1748 rows"),
        (Kernel(scale=0.14), "plain", "its error"),
        (Kernel(mask=None), "masked", "its error"),
        (Kernel(causal=False), "causal packed", "its error"),
        (Kernel(block_mask=None), "blocks", "its error"),
        (Kernel(fail(RuntimeError("too many resources"))), "plain", "too many resources"),
    ],
)
def test_a_broken_kernel_is_caught(kernel, kind, fault):
    assert fault in selfcheck.find_fault(kernel.subject, KINDS[kind], CPU)


@pytest.mark.parametrize(
    "tensors",
    [
        lambda: qkv(head_dim=100),
        lambda: qkv(head_dim=160, dtype=torch.float32),
        lambda: [shifted(x) for x in qkv()],
        lambda: [x.mT.contiguous().mT for x in qkv()],
        lambda: [*qkv(), coin(333)],
        lambda: [*qkv(kv_heads=1), coin(2, 1, 333)],
        lambda: [*qkv(), coin(333, 150).T],
        lambda: [*qkv(), normal(150, 1)],
        lambda: [*qkv(keys=1), normal(150, 1, dtype=torch.float32)],
    ],
)
def test_the_samples_need_the_very_variant_of_the_call(tensors):
    problem = problem_of(*tensors())
    variant = partial(variant_for, backend="mma", precision=Precision(), gpu=ARCHITECTURES[8, 9])
    assert {variant(x.problem(CPU)) for x in Kind.of(problem).samples()} == {variant(problem)}


def test_a_pass_holds_in_later_processes_on_the_same_machine(cpu_as_gpu, monkeypatch):
    kernel = Kernel()
    kernel.require()
    selfcheck._verdicts.clear()
    kernel.require()
    assert kernel.launches == 2 and selfcheck.stored(CPU) == [selfcheck.Verdict("a kernel", None)]
    for module, name in ((selfcheck, "_driver"), (fingerprint, "gpu"), (fingerprint, "sources")):
        selfcheck._verdicts.clear()
        monkeypatch.setattr(module, name, lambda *_: "another")
        assert selfcheck.stored(CPU) == []
        kernel.require()
    assert kernel.launches == 8


def test_a_frozen_cache_runs_only_kernels_that_passed_and_never_failed(cpu_as_gpu, monkeypatch):
    def start(kernel, driver, frozen):
        selfcheck._verdicts.clear()
        monkeypatch.setattr(selfcheck, "_driver", lambda: driver)
        monkeypatch.setenv("SAGEATTN256_FROZEN", str(frozen))
        kernel.require()

    deployed = Kernel()
    with pytest.raises(KernelError, match="has no self-check of the kernel 'a kernel'"):
        start(deployed, "13.0", frozen=1)
    start(Kernel(), "13.0", frozen=0)
    start(deployed, "13.2", frozen=1)
    with pytest.raises(SelfCheckError):
        start(Kernel(lambda tensors: tensors.out.zero_()), "13.1", frozen=0)
    with pytest.raises(SelfCheckError):
        start(deployed, "13.0", frozen=1)
    assert deployed.launches == 0


def test_a_damaged_record_only_costs_a_new_check(cpu_as_gpu, tmp_path):
    kernel = Kernel()
    kernel.require()
    (record,) = tmp_path.iterdir()
    record.write_bytes(record.read_bytes()[:-3])
    selfcheck._verdicts.clear()
    assert selfcheck.stored(CPU) == []
    kernel.require()
    assert kernel.launches == 4


def test_a_failure_is_raised_every_time_and_tried_again_only_in_a_new_process(cpu_as_gpu):
    kernel = Kernel(lambda tensors: tensors.out.zero_())
    for _ in range(2):
        with pytest.raises(SelfCheckError, match=r"'a kernel'.*a GPU.*a compiler.*report.*doctor"):
            kernel.require()
    assert kernel.launches == 1 and "its error" in selfcheck.stored(CPU)[0].fault
    selfcheck._verdicts.clear()
    Kernel().require()
    assert selfcheck.stored(CPU) == [selfcheck.Verdict("a kernel", None)]


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("CUDA_ERROR_OUT_OF_MEMORY"),
        SetupError("no driver"),
    ],
)
def test_what_is_not_the_kernels_fault_gives_no_verdict(cpu_as_gpu, error):
    with pytest.raises(type(error), match=str(error)):
        Kernel(fail(error)).require()
    assert selfcheck.stored(CPU) == []
    Kernel().require()


def test_a_kernel_that_cannot_be_loaded_is_not_called_wrong_and_gets_one_try_a_process(cpu_as_gpu):
    kernel = Kernel(fail(KernelError("no C compiler")))
    for _ in range(2):
        with pytest.raises(KernelError, match=r"'a kernel' cannot be used: no C compiler"):
            kernel.require()
    assert kernel.launches == 1
    selfcheck._verdicts.clear()
    Kernel().require()


@pytest.mark.parametrize("kind", [RuntimeError, KernelError])
def test_a_kernel_that_crashed_the_gpu_is_not_run_by_later_processes(cpu_as_gpu, tmp_path, kind):
    def crash(tensors):
        broken.enter_context(mock.patch.object(torch, "zeros", side_effect=RuntimeError("sticky")))
        raise kind("an illegal instruction was encountered")

    with ExitStack() as broken, pytest.raises(SelfCheckError, match="illegal instruction"):
        Kernel(crash).require()
    selfcheck._verdicts.clear()
    kernel, (record,) = Kernel(), tmp_path.iterdir()
    with pytest.raises(SelfCheckError, match=f"crashed .* delete .*{record.name}"):
        kernel.require()
    assert kernel.launches == 0
    record.unlink()
    selfcheck._verdicts.clear()
    kernel.require()


def test_the_callers_settings_neither_matter_nor_change(cpu_as_gpu):
    kernel, problem, state = Kernel(), problem_of(*qkv()), torch.get_rng_state()
    torch.set_default_dtype(torch.float16)
    try:
        with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
            selfcheck.require(kernel.subject, problem)
    finally:
        torch.set_default_dtype(torch.float32)
    assert kernel.launches == 2 and torch.equal(torch.get_rng_state(), state)


def test_the_switch_turns_it_off(cpu_as_gpu, monkeypatch):
    kernel = Kernel(lambda tensors: tensors.out.zero_())
    monkeypatch.setenv(selfcheck.SWITCH, "0")
    kernel.require()
    assert kernel.launches == 0
    monkeypatch.setenv(selfcheck.SWITCH, "off")
    with pytest.raises(ValueError, match="got 'off'"):
        kernel.require()


@pytest.mark.gpu
def test_a_cuda_kernel_with_a_wrong_instruction_never_serves_a_call(monkeypatch):
    backend, sources = Backend("mma"), nvrtc.sources()
    broken = sources["ptx/math.cuh"].replace(b"ex2.approx.ftz.f32", b"abs.f32")
    monkeypatch.setattr(nvrtc, "sources", lambda: sources | {"ptx/math.cuh": broken})
    monkeypatch.setattr(launcher, "_load", emptied(launcher._load))
    for tokens in (150, 151):
        with pytest.raises(SelfCheckError, match=r"mma d64 .* failed its self-check"):
            backend.attend(*qkv(tokens))


@every_kernel
def test_the_first_call_may_be_captured_in_a_graph(backend):
    q, k, v = map(backend.put, qkv())
    graph, state = torch.cuda.CUDAGraph(), torch.cuda.get_rng_state()
    with torch.cuda.graph(graph):
        out = sageattn(q, k, v, backend=backend.name)
    assert [verdict.fault for verdict in selfcheck.stored(q.device)] == [None]
    graph.replay()
    assert torch.equal(out, sageattn(q, k, v, backend=backend.name))
    assert torch.equal(torch.cuda.get_rng_state(), state)


@every_kernel
def test_it_takes_little_memory_and_keeps_none(backend):
    q, k, v = map(backend.put, qkv(head_dim=256))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    sageattn(q, k, v, backend=backend.name)
    assert selfcheck.stored(q.device) and torch.cuda.memory_allocated() == before
    assert torch.cuda.max_memory_allocated() - before < 16 << 20
