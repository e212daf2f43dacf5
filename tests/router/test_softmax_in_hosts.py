"""The hosts give the linear softmax to the calls that can have it, and the exact one to others."""

import pytest
import torch
import torch.nn.functional as F
from fake_gpu import Host
from torch.utils.checkpoint import checkpoint

from sageattn256 import backends, patch_diffusers, sageattn, scaled_dot_product_attention
from sageattn256.backends.features import FEATURES
from sageattn256.core.recipe import LINEAR, Precision
from sageattn256.ops import forward
from sageattn256.profile import Profile
from sageattn256.router import Request, forget, measure, run, store
from sageattn256.router.request import Options
from sageattn256.router.workload import Target, find_target, workload_of

INT8, FP16 = Precision(), Precision(pv="fp16")


class Attention(torch.nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x)


def tokens(count=40):
    return torch.randn(1, 2, count, 32)


def ran_as(patch):
    return {row.outcome.detail for row in patch.stats.rows()}


@pytest.fixture
def ran(monkeypatch):
    """The precisions that reach a backend."""

    def reset():
        backends.select.cache_clear(), forward._prepared.cache_clear(), forget()

    prepare, precisions = backends.prepare, set()
    monkeypatch.setattr(backends, "prepare", lambda *x: precisions.add(x[2]) or prepare(*x))
    reset()
    yield precisions
    reset()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("options", "precision", "note"),
    [
        ({}, INT8, ""),
        ({"softmax": "exact"}, INT8, ""),
        ({"softmax": "linear"}, LINEAR, ""),
        ({"softmax": "linear", "pv_dtype": "fp16"}, FP16, ", exact softmax"),
        ({"softmax": "linear", "qk_dtype": "fp8"}, Precision(qk="fp8"), ", exact softmax"),
        ({"profile": Profile({"model": LINEAR})}, LINEAR, ""),
        ({"profile": Profile({"model": LINEAR}), "softmax": "exact"}, INT8, ""),
        ({"profile": Profile({"model": INT8}), "softmax": "linear"}, LINEAR, ""),
        ({"profile": Profile({"model": FP16}), "softmax": "linear"}, FP16, ", exact softmax"),
    ],
)
def test_the_patch_runs_and_reports_this_precision(ran, compiled, options, precision, note):
    torch.compiler.reset()
    model, x = Attention(), tokens()
    with patch_diffusers(model, always=True, strict=True, **options) as patch:
        out = (torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model)(x)
    assert ran == {precision} and ran_as(patch) == {f"reference {precision}{note}"}
    assert torch.equal(out, sageattn(x, x, x, **precision.options()))


def test_it_combines_with_a_density(ran):
    model, x = Attention(), tokens(1024)
    with patch_diffusers(model, always=True, softmax="linear", density=0.5) as patch:
        assert torch.equal(model(x), sageattn(x, x, x, softmax="linear", density=0.5))
    assert ran == {LINEAR} and ran_as(patch) == {f"reference {LINEAR}, density 0.5"}


asked_or_tuned = pytest.mark.parametrize(
    "options", [{"softmax": "linear"}, {"profile": Profile({"model": LINEAR})}]
)


@asked_or_tuned
def test_a_backend_without_it_runs_the_exact_softmax(ran, monkeypatch, options):
    monkeypatch.setitem(FEATURES, "reference", FEATURES["reference"]._replace(linear_softmax=False))
    model = Attention()
    with patch_diffusers(model, always=True, strict=True, **options) as patch:
        model(tokens())
    assert ran == {INT8} and ran_as(patch) == {f"reference {INT8}, exact softmax"}


@asked_or_tuned
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_training_gets_the_exact_softmax_and_its_samples_the_linear_one(ran, options, reentrant):
    model, x = Attention(), tokens().requires_grad_()
    with patch_diffusers(model, always=True, strict=True, train=True, **options) as patch:
        out = model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)
        out.sum().backward()
        assert ran == {INT8} and ran_as(patch) == {f"reference {INT8}, exact softmax"}
        with torch.no_grad():
            model(x)
    assert ran == {INT8, LINEAR}
    torch.testing.assert_close(x.grad, torch.autograd.grad(sageattn(x, x, x).sum(), x)[0])


def test_an_unknown_softmax_is_refused_at_once():
    with pytest.raises(ValueError, match=r"softmax must be .*'fast'"):
        patch_diffusers(Attention(), softmax="fast")
    with pytest.raises(ValueError, match=r"softmax must be .*'fast'"):
        scaled_dot_product_attention(*[tokens()] * 3, softmax="fast")


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("patchs", "own", "precision"),
    [(None, "linear", LINEAR), ("linear", "exact", INT8), ("linear", None, LINEAR)],
)
def test_the_functions_own_softmax_overrides_the_patchs(ran, compiled, patchs, own, precision):
    class Direct(torch.nn.Module):
        def forward(self, x):
            return scaled_dot_product_attention(x, x, x, softmax=own)

    torch.compiler.reset()
    model = Direct()
    with patch_diffusers(model, always=True, softmax=patchs):
        (torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model)(tokens())
    assert ran == {precision}


def test_each_softmax_that_runs_has_a_timing_of_its_own():
    work = workload_of((*[tokens()] * 3, None), False)

    def key(**options):
        request = Request(Options(**options))
        return store.key(work, request, Target(*find_target(work.device, request[0], False)), "")

    assert key() == key(softmax="exact") != key(softmax="linear")
    assert key(pv_dtype="fp16") == key(pv_dtype="fp16", softmax="linear")


def test_the_function_takes_it_outside_any_patch(ran, fake_gpu):
    x = tokens()
    out = scaled_dot_product_attention(x, x, x, softmax="linear")
    assert ran == {LINEAR} and torch.equal(out, sageattn(x, x, x, softmax="linear"))


def test_what_is_timed_is_the_exact_softmax_where_that_will_run(ran, fake_gpu, monkeypatch):
    def time(tensors, causal, request, _):
        run.quantized(tensors, causal, None, request)
        return fake_gpu.time(tensors, causal, request)

    monkeypatch.setattr(measure, "_time", time)
    assert Host(softmax="linear", pv_dtype="fp16").attend(*[tokens()] * 3) is not None
    assert ran == {FP16} and len(fake_gpu.timed) == 1
