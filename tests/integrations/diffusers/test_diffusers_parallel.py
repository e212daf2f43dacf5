"""diffusers' context parallelism on two gloo processes, against one process."""

import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig
from more_models import any_model, minimax_h3_inputs
from tiny_models import step, tiny

from sageattn256 import UnsupportedError, patch_diffusers
from sageattn256.core.accuracy import relative_error
from sageattn256.profile import Profile
from sageattn256.router import run
from sageattn256.utils.torch_private import torch_attention

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback device")

PLANS = {
    "ulysses": {"ulysses_degree": 2},
    "ring": {"ring_degree": 2},
    "ulysses, any length": {"ulysses_degree": 2, "ulysses_anything": True},
    "ring, any length": {"ring_degree": 2, "ring_anything": True},
}
LAYERS = 2


def flux(plan=None):
    """With attention loud enough that a wrong merge of the ring's chunks would show."""
    torch.manual_seed(0)
    model, inputs = tiny("Flux", num_single_layers=1)
    for name, weight in model.named_parameters():
        if ".norm_q." in name or ".to_v." in name:
            weight.mul_(3)
    if plan is not None:
        model.enable_parallelism(config=ContextParallelConfig(**PLANS[plan]))
    return model, inputs


def minimax_h3(plan=None):
    """Its ranks share one packed sequence, so the first has all the dense tokens."""
    torch.manual_seed(0)
    model, inputs, _ = any_model("MiniMax-H3")
    inputs |= minimax_h3_inputs(video=46)
    if plan is not None:
        model.enable_parallelism(config=ContextParallelConfig(**PLANS[plan]))
    return model, inputs


def counted_step(model, inputs, **options):
    with patch_diffusers(model, **options) as patch:
        return step(model, inputs), patch.stats.quantized, patch.stats.exact


def marking_text(q, k, v, *_, density, dense_tokens, **__):
    """Exact attention in which the tokens that are to stay dense count for much more."""
    v = v.clone()
    v[:, :, dense_tokens or slice(0)] *= 10
    return torch_attention(q, k, v)


def work(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    # diffusers puts its mesh on an accelerator, so the CPU plays one.
    torch.accelerator.device_count = lambda: 1
    torch.accelerator.current_accelerator = lambda *_, **__: None  # a CUDA build would name CUDA
    torch._C._get_accelerator = lambda *_: torch.device("cpu")
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    results = {plan: counted_step(*flux(plan), always=True, strict=True) for plan in PLANS}
    results["ulysses, exact"] = counted_step(*flux("ulysses"))
    results["ring, sparse"] = counted_step(*flux("ring"), always=True, density=0.2)
    for plan in ("ulysses", "ulysses, any length"):
        with mock.patch.object(run, "sageattn", marking_text):
            results[f"{plan}, text"] = counted_step(*flux(plan), always=True, density=0.2)
    with mock.patch.object(run, "sageattn", marking_text):
        results["packed"] = counted_step(*minimax_h3("ulysses"), always=True, density=0.2)
    results["ring, unforced"] = counted_step(*flux("ring"))

    model, inputs = flux("ring")
    with pytest.raises(UnsupportedError, match="set_attention_backend"):
        counted_step(model, inputs, profile=Profile({"model.transformer_blocks.0.attn": None}))
    for block in model.single_transformer_blocks:
        block.compile(backend="eager", fullgraph=True)
    results["ring, compiled"] = counted_step(model, inputs, always=True)

    model, inputs = flux("ulysses")
    with patch_diffusers(model.requires_grad_(), always=True) as patch:
        out = model(**inputs, return_dict=False)[0]
    results["training"] = out.detach(), patch.stats.quantized, patch.stats.exact
    # An output may be the wrapper of a collective, which `clone` waits for.
    results = {name: (out.clone(), *counts) for name, (out, *counts) in results.items()}
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("CUDA_VISIBLE_DEVICES", "")
        torch.multiprocessing.spawn(work, (folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def test_two_processes_give_the_single_process_result(ranks):
    exact = step(*flux())
    alone = relative_error(counted_step(*flux(), always=True)[0], exact)
    for results in ranks:
        for name in (*PLANS, "ring, unforced", "ring, sparse", "ring, compiled"):
            out, quantized, left = results[name]
            assert (quantized, left) == (LAYERS * (2 if "ring" in name else 1), {}), name
            assert alone / 2 < relative_error(out, exact) < alone * 2, name
        for name, reason in (("ulysses, exact", "GPU"), ("training", "gradients")):
            out, quantized, left = results[name]
            assert (quantized, [(reason in r, n) for r, n in left.items()]) == (0, [(True, LAYERS)])
            assert relative_error(out, exact) < 1e-5


def test_under_ulysses_the_same_tokens_stay_dense_as_in_one_process(ranks):
    with mock.patch.object(run, "sageattn", marking_text):
        alone, *_ = counted_step(*flux(), always=True, density=0.2)
        packed, *_ = counted_step(*minimax_h3(), always=True, density=0.2)
    assert relative_error(alone, step(*flux())) > 0.01
    assert relative_error(packed, step(*minimax_h3())) > 0.01
    for results in ranks:
        assert relative_error(results["packed"][0], packed) < 1e-5
        for plan in ("ulysses", "ulysses, any length"):
            assert relative_error(results[f"{plan}, text"][0], alone) < 1e-5, plan
