"""`train=True`."""

import sys
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from fake_gpu import Host
from peft import LoraConfig
from tiny_models import TINY, Block, tiny
from torch.utils.checkpoint import checkpoint

from sageattn256 import SelfCheckError, UnsupportedError, backends, patch_diffusers, sageattn
from sageattn256.bench import models
from sageattn256.bench.settings import Settings
from sageattn256.core.accuracy import relative_error
from sageattn256.ops import backward
from sageattn256.router import SLOWER, Baseline, measure
from sageattn256.router.run import BROKEN
from sageattn256.router.scope import INNER_CHECKPOINT

REAL_TIME = measure._time
X = torch.randn(1, 2, 48, 32, generator=torch.Generator().manual_seed(0))


def gradient(model):
    x = X.clone().requires_grad_()
    model(x).square().sum().backward()
    return x.grad


def quantized(x):
    return sageattn(x, x.flip(2), x + 1)


class Checkpointed(torch.nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_lora_gets_close_gradients_and_the_same_ones_with_checkpointing(autocast):
    model, inputs = tiny("AuraFlow", side=4)
    model.add_adapter(LoraConfig(r=4, target_modules=["to_q", "to_v"], init_lora_weights=False))
    weights = [weight for weight in model.train().parameters() if weight.requires_grad]

    def of_lora():
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(**inputs).sample.float().square().sum()
        return torch.cat([x.flatten() for x in torch.autograd.grad(loss, weights)])

    exact = of_lora()
    with patch_diffusers(model, always=True, strict=True, train=True) as patch:
        plain = of_lora()
        model.enable_gradient_checkpointing()
        assert torch.equal(of_lora(), plain)
    assert 0 < relative_error(plain, exact) < 0.04
    assert (patch.stats.quantized, patch.stats.exact) == (9, {})


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("speedup", [0.5, 2])
def test_a_recomputation_takes_the_route_of_the_first_pass(fake_gpu, reentrant, speedup):
    model = Checkpointed(Block(), reentrant)
    expected = gradient(quantized if speedup > 1 else Block())
    with patch_diffusers(model, train=True) as patch:
        fake_gpu.speedup = 1 / speedup  # the forward pass alone would go the other way
        with torch.no_grad():
            model.inner(X)
        fake_gpu.speedup = speedup
        assert torch.equal(gradient(model), expected)
    routes = (2, {SLOWER: 1}) if speedup > 1 else (1, {SLOWER: 2})
    assert (patch.stats.quantized, patch.stats.exact, len(fake_gpu.timed)) == (*routes, 2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_call_that_would_be_recomputed_outside_its_layer_stays_exact(reentrant):
    model = Checkpointed(lambda x: F.scaled_dot_product_attention(x, x, x), reentrant)
    expected = gradient(model)
    with patch_diffusers(model, always=True, train=True) as patch:
        assert torch.equal(gradient(model), expected)
    assert patch.stats.exact == {INNER_CHECKPOINT: 1}


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_timing_has_a_backward_pass_and_leaves_a_checkpoint_alone(
    fake_gpu, monkeypatch, reentrant
):
    def baseline(q, *_):
        out = q.sin()
        out.register_hook(backward.append)
        return out

    def once_each(calls, *_):
        return {
            name: (call(), 2.0 if name == "baseline_ms" else 1.0)[1] for name, call in calls.items()
        }

    monkeypatch.setattr(measure, "_time", REAL_TIME)
    monkeypatch.setattr(measure, "QUICKEST_MS", 0)
    monkeypatch.setattr(measure, "steady_ms", once_each)
    backward, attend = [], partial(Host().attend, train=True, baseline=Baseline("sine", baseline))
    model = Checkpointed(lambda x: attend(x, x.flip(2), x + 1), reentrant)
    assert torch.equal(gradient(model), gradient(quantized))
    assert backward


@pytest.mark.parametrize("how", ["whole", "checkpointed block", "whole, with a checkpoint"])
def test_compiled(fake_gpu, how):
    torch.compiler.reset()
    model = torch.nn.Sequential(Block()) if how == "whole" else Checkpointed(Block(), False)
    compiled = model.inner if how == "checkpointed block" else model
    compiled.compile(backend="aot_eager", fullgraph=True)
    with patch_diffusers(model, train=True) as patch:
        for _ in range(2):
            assert relative_error(gradient(model), gradient(quantized)) < 1e-6
    assert patch.stats.quantized and not patch.stats.exact


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback device")
def test_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), Block())
    expected = torch.autograd.grad(quantized(model[0](X)).sum(), model[0].weight)[0]
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        with patch_diffusers(wrapped, always=True, train=True):
            wrapped(X).sum().backward()
    finally:
        dist.destroy_process_group()
    assert torch.equal(model[0].weight.grad, expected)


def test_what_has_no_backward_pass_goes_to_torch():
    mask = torch.zeros(48, 48, requires_grad=True)
    assert Host(always=True).attend(X, X, X, mask, train=True) is None
    model = Block()
    with patch_diffusers(model, always=True, train=True, qk_dtype="fp8") as patch:
        assert torch.equal(gradient(model), gradient(Block()))
        with torch.no_grad():
            model(X)
    assert (patch.stats.quantized, patch.stats.exact) == (1, {"gradients required": 1})
    with pytest.raises(UnsupportedError, match="gradients"):
        Host(always=True, strict=True, qk_dtype="fp8").attend(X, X, X, train=True)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_broken_backward_kernel_is_found_before_the_forward_pass(fake_gpu, monkeypatch, compiled):
    torch.compiler.reset()
    backward._prepared.cache_clear()
    monkeypatch.setattr(backends, "prepare_backward", mock.Mock(side_effect=SelfCheckError("bad")))
    model = Block()
    with patch_diffusers(model, always=True, train=True) as patch:
        run = torch.compile(model, backend="eager", fullgraph=True) if compiled else model
        assert torch.equal(gradient(run), gradient(Block()))
    assert (patch.stats.quantized, patch.stats.exact) == (0, {BROKEN: 1})
    with patch_diffusers(model, strict=True, train=True), pytest.raises(SelfCheckError):
        gradient(model)


@pytest.mark.parametrize("name", ["AuraFlow", "Ideogram 4"])
def test_the_benchmarks_training_step(fake_gpu, name):
    step = models.Case(name, TINY[name], 6, 8, 1, train=True)
    with torch.no_grad():  # as the command runs its suites
        [row] = models.measure(Settings(torch.device("cpu")), [step])
    assert row.get("quantized") and 0 < row["difference"] < 0.1, row


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["plain", "checkpointed", "reentrant", "compiled"])
def test_a_lora_on_a_gpu(how):
    torch.compiler.reset()
    model, inputs = tiny("AuraFlow", side=16, device="cuda", num_mmdit_layers=0)
    model.add_adapter(LoraConfig(r=4, target_modules=["to_q", "to_v"], init_lora_weights=False))
    weights = [weight for weight in model.train().parameters() if weight.requires_grad]
    inputs["hidden_states"].requires_grad_()  # or the reentrant kind would give no gradients

    def of_lora():
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**inputs).sample.float().square().sum()
        loss.backward()
        return torch.cat([weight.grad.flatten() for weight in weights])

    exact = of_lora()
    if how == "compiled":
        for block in model.single_transformer_blocks:
            block.compile(fullgraph=True)
    elif how != "plain":
        model.enable_gradient_checkpointing(partial(checkpoint, use_reentrant=how == "reentrant"))
    with patch_diffusers(model, always=True, strict=True, train=True) as patch:
        assert 0 < relative_error(of_lora(), exact) < 0.04
    assert patch.stats.quantized and not patch.stats.exact
