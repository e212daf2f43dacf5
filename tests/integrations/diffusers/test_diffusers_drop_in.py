"""The patch beside whatever else a program does with torch's attention and with its models."""

import contextlib
import copy
import gc
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from diffusers.models import attention_dispatch
from torch import nn
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.attention.flex_attention import flex_attention
from torch.overrides import TorchFunctionMode

from sageattn256 import patch_diffusers, sageattn, scaled_dot_product_attention
from sageattn256.router import scope
from sageattn256.router.scope import BYPASSED

TORCHS = F.scaled_dot_product_attention
X = torch.randn(1, 2, 20, 32, generator=torch.Generator().manual_seed(0))


class Attention(nn.Module):
    def __init__(self, run=lambda x: F.scaled_dot_product_attention(x, x, x)):
        super().__init__()
        self.project, self.run = nn.Linear(32, 32).requires_grad_(False), run

    def forward(self, x):
        return self.run(self.project(x))


@pytest.fixture(autouse=True)
def torchs_function_is_put_back(monkeypatch):
    monkeypatch.setattr(F, "scaled_dot_product_attention", TORCHS)
    monkeypatch.setattr(scope, "_calling_in_graphs", set())


@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
@pytest.mark.parametrize("how", ["patched", "by name", "other thread", "in torch's place"])
def test_torchs_causal_masks(bias, how):
    def attend(x):
        function = TORCHS if how == "by name" else F.scaled_dot_product_attention
        return function(x[:, :, :12], x, x, bias(12, 20))

    with ThreadPoolExecutor(1) as pool:
        model = Attention(
            attend if how != "other thread" else lambda x: pool.submit(attend, x).result()
        )
        expected = model(X)
        if how == "in torch's place":
            F.scaled_dot_product_attention = scaled_dot_product_attention
            assert torch.equal(model(X), expected)
        with patch_diffusers(model, always=how != "by name"):
            assert torch.equal(model(X), expected)


def test_torchs_causal_masks_in_a_compiled_model():
    torch.compiler.reset()
    mask = causal_upper_left(20, 20)
    model = Attention(lambda x: F.scaled_dot_product_attention(x, x, x, mask))
    expected = model(X)
    with patch_diffusers(model):
        assert torch.equal(torch.compile(model, backend="eager")(X), expected)


@pytest.mark.parametrize("kind", ["mode", "subclass"])
def test_an_override_sees_what_it_sees_without_the_patch(kind):
    seen = []

    def note(_, func, types, args=(), kwargs=None):
        seen.append((func, func is F.scaled_dot_product_attention, len(args), list(kwargs or ())))
        with torch._C.DisableTorchFunction():
            return func(*args, **kwargs or {})

    class Subclass(torch.Tensor):
        __torch_function__ = classmethod(note)

    class Mode(TorchFunctionMode):
        __torch_function__ = note

    def attend(x):
        x = x.as_subclass(Subclass) if kind == "subclass" else x
        with Mode() if kind == "mode" else contextlib.nullcontext():
            return F.scaled_dot_product_attention(x, x, value=x, is_causal=True)

    model = Attention(attend)
    expected = model(X)
    with patch_diffusers(model):
        assert torch.equal(model(X), expected)
    assert seen == 2 * [(TORCHS, True, 2, ["value", "is_causal"])]
    assert F.scaled_dot_product_attention is TORCHS


def test_torch_fx_traces_a_patched_model_with_torchs_attention():
    model = nn.Sequential(Attention())
    expected = model(X)
    with patch_diffusers(model, always=True):
        traced = torch.fx.symbolic_trace(model)
    assert TORCHS in [node.target for node in traced.graph.nodes]
    assert torch.equal(traced(X), expected)


def test_a_model_that_holds_torchs_function_can_be_pickled_beside_a_patch():
    with patch_diffusers(Attention()):
        saved = pickle.dumps(Attention(F.scaled_dot_product_attention))
    assert pickle.loads(saved).run is TORCHS


def test_a_default_device_does_not_stop_quantizing():
    model = Attention()
    with torch.device("cpu"), patch_diffusers(model, always=True):
        assert torch.equal(model(X), sageattn(*3 * [model.project(X)]))


def test_a_wrapper_installed_during_a_step_is_called_once_a_call():
    wrapped = []

    def wrap_once(x):
        if not wrapped:
            inner = F.scaled_dot_product_attention
            F.scaled_dot_product_attention = lambda *a, **k: wrapped.append(1) or inner(*a, **k)
        return F.scaled_dot_product_attention(x, x, x)

    model = Attention(wrap_once)
    expected = TORCHS(*3 * [model.project(X)])
    with patch_diffusers(model) as patch:
        assert all(torch.equal(model(X), expected) for _ in range(3))
    assert torch.equal(model(X), expected)
    assert (len(wrapped), sum(patch.stats.exact.values())) == (4, 3)


@pytest.mark.parametrize("options", [{}, {"always": True}, {"backend": "mma"}])
@pytest.mark.parametrize("undo", [False, True])
def test_deleting_a_model_frees_it_at_once_even_while_its_patch_is_kept(options, undo):
    gc.disable()
    try:
        model = nn.Sequential(Attention())
        patch, weight = patch_diffusers(model, **options), weakref.ref(model[0].project.weight)
        model(X)
        if undo:
            patch.undo()
        del model
        assert weight() is None
        patch.undo()
    finally:
        gc.enable()


@pytest.mark.parametrize("duplicate", [nn.Module._replicate_for_data_parallel, copy.copy])
def test_a_replica_runs_its_own_weights(duplicate):
    model = Attention()
    with patch_diffusers(model, always=True):
        replica = duplicate(model)
        replica._modules = {"project": nn.Linear(32, 32).requires_grad_(False)}
        tensors = 3 * [replica.project(X)]
        assert torch.equal(replica(X), sageattn(*tensors))
    assert torch.equal(replica(X), TORCHS(*tensors))


def test_a_copy_of_a_model_under_another_wrapper_runs_its_own_weights():
    model = Attention()
    model._old_forward = model.forward
    with patch_diffusers(model, always=True):
        twin = copy.deepcopy(model)
        twin.project.weight.zero_()
        assert torch.equal(twin._old_forward(X), TORCHS(*3 * [twin.project(X)]))


def test_patching_and_undoing_on_many_threads_leaves_nothing_behind():
    model = nn.Sequential(*(Attention() for _ in range(8)))
    before, interval = [set(vars(module)) for module in model.modules()], sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: patch_diffusers(model).undo(), range(100)))
    finally:
        sys.setswitchinterval(interval)
    assert [set(vars(module)) for module in model.modules()] == before


def test_undoing_one_patch_never_takes_context_parallelism_from_another():
    def entry():
        return attention_dispatch._templated_context_parallel_attention

    with patch_diffusers(Attention()):
        ours = entry()
        for _ in range(20):
            with patch_diffusers(Attention()) as other:
                other.undo()
        assert entry() is ours and "sageattn256" in ours.__module__


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("compiled", [False, True])
def test_a_layer_that_calls_flex_attention_is_reported(compiled):
    class Flex(nn.Module):
        def forward(self, x):
            return flex_attention(x, x, x)

    torch.compiler.reset()
    model = nn.Sequential(Attention(), Flex(), Attention())
    with patch_diffusers(model, always=True) as patch:
        (torch.compile(model, fullgraph=True, backend="eager") if compiled else model)(X)
    assert (patch.stats.quantized, patch.stats.exact) == (2, {BYPASSED: 1})
    assert scope.thread.layer is None


def test_so_is_a_model_that_calls_it_between_its_layers_and_by_another_name():
    class Model(nn.Sequential):
        def forward(self, x):
            return self.compiled_flex_attention(self[0](x))

    model = Model(Attention())
    model.compiled_flex_attention = torch.sin
    with patch_diffusers(model, always=True) as patch:
        model(X)
    assert (patch.stats.quantized, patch.stats.exact) == (1, {BYPASSED: 1})
