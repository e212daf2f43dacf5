"""`max_error` in the router and the patch: which calls take it, and what the report says."""

import gc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from fake_gpu import Host
from tiny_models import Block

from sageattn256 import patch_diffusers, sageattn
from sageattn256.core.recipe import Precision
from sageattn256.ops import forward
from sageattn256.profile import Profile
from sageattn256.router import TORCH, Caller, attend, tables
from sageattn256.router.decision import Timing, decide
from sageattn256.router.request import Request
from sageattn256.router.run import NO_MEMORY
from sageattn256.router.stats import Stats
from sageattn256.router.workload import Target, Workload

BUDGET = Request(max_error=0.03)
X = torch.zeros(1, 2, 64, 32)


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList([Block(), Block()])

    def forward(self, *inputs):
        return [block(x) for block, x in zip(self.blocks, inputs, strict=True)]


def smooth(tokens=1024, device="cpu"):
    """Tokens that lie along a line, so that few of them need computing in full."""
    return (torch.rand(1, 2, tokens, 1) * torch.randn(64)).to(device, torch.bfloat16)


@pytest.fixture
def calls(monkeypatch):
    """Stands in for the backends. A head's first query holds the density and error to be found."""
    seen = []

    def run(call, out=None, found=None):
        seen.append(call)
        if found is not None:
            found.copy_(call.q[:, :, 0, :2])
        return torch.zeros_like(call.q), None

    monkeypatch.setattr(forward, "run", run)
    return seen


def finding(*heads):
    x = X.clone()
    x[0, :, 0, :2] = torch.tensor(heads)
    return x


def ran_as(queries, keys, request=BUDGET, timing=None):
    work = Workload(torch.device("cuda"), torch.bfloat16, 1, 40, 40, queries, keys, 128)
    route = decide(work, request, Target("hopper", "int8", capability=(9, 0)), timing)
    return route.reason or route.detail.partition(", ")[2]


@pytest.mark.parametrize(
    ("queries", "keys", "wishes", "expected"),
    [
        (32760, 32760, {}, "max_error 0.03"),
        (4680, 32760, {}, "max_error 0.03"),
        (4608, 4608, {}, "dense: too short to gain"),
        (4608, 4608, {"always": True}, "max_error 0.03"),
        (4096, 8400, {"dense_tokens": (0, 4304)}, "dense: too short to gain"),
        (9000, 9000, {"dense_tokens": (-256, None)}, "max_error 0.03"),
        (9000, 9000, {"dense_tokens": (None, 9500)}, "dense: all its tokens are dense ones"),
        (32760, 512, {"always": True}, "dense: not self-attention"),
        (126, 1024, {"always": True}, "dense: not self-attention"),
        (126, 32760, {"always": True}, "dense: not self-attention"),
        (32760, 32760, {"return_lse": True}, "dense: ring attention"),
    ],
)
def test_which_calls_take_a_budget(queries, keys, wishes, expected):
    assert ran_as(queries, keys, BUDGET._replace(**wishes), Timing(2, 1)) == expected


def test_no_timing_decides_for_a_budget(fake_gpu, calls, monkeypatch):
    monkeypatch.setattr(tables, "SPARSE", tables.Least(64, 64))
    fake_gpu.speedup, host = 0.5, Host(max_error=0.03)
    host.attend(X, X, X)
    assert (fake_gpu.timed, calls[0].max_error, host.stats.speedup) == ([], 0.03, None)


def test_the_reported_gain_leaves_budgeted_calls_out(fake_gpu, calls, monkeypatch):
    monkeypatch.setattr(tables, "SPARSE", tables.Least(64, 64))
    host = Host(max_error=0.03)
    for tokens in (64, 50, 50):
        host.attend(*3 * [X[:, :, :tokens]])
    assert [call.max_error for call in calls] == [0.03, None, None]
    assert "3 quantized, 0 exact. 2 timed ones ran 2.00x" in str(host.stats)


def test_each_layer_has_its_own_findings(calls):
    model, dense = Layers(), finding([1, 0.01], [1, 0.01])
    with patch_diffusers(model, always=True, max_error=0.03) as patch:
        with torch.inference_mode():
            model(finding([0.1, 0.01], [0.3, 0.04]), dense)
        model(finding([0.5, 0.02], [0.3, 0.01]), dense)
    assert patch.stats.findings() == {
        "model.blocks.0": pytest.approx((2, 0.3, 0.02, 0.04)),
        "model.blocks.1": pytest.approx((2, 1, 0.01, 0.01)),
    }
    assert "| model.blocks.0 | 2 | 0.30 | 2.0% | 4.0% |" in " ".join(str(patch.stats).split())
    patch.stats.reset()
    assert patch.stats.findings() == {}


def test_findings_are_not_read_and_do_not_grow_while_the_model_runs(calls):
    def tensors():
        calls.clear()
        gc.collect()
        return sum(type(x) is torch.Tensor for x in gc.get_objects())

    model = Block()
    with patch_diffusers(model, always=True, max_error=0.03) as patch:
        with mock.patch.multiple(torch.Tensor, item=None, tolist=None, __float__=None):
            model(X)
        before = tensors()
        with ThreadPoolExecutor(4) as threads:
            list(
                threads.map(
                    lambda n: model(finding([0.5, 0], [0.5, 0])[:, :, :n]).sum(), range(9, 49)
                )
            )
        assert tensors() == before
    assert patch.stats.findings()["model"][:2] == pytest.approx((41, 20 / 41))


def test_a_call_that_writes_over_its_query_reports_too(calls):
    stats, x = Stats(), finding([0.2, 0.01], [0.2, 0.01])
    caller = Caller(BUDGET._replace(always=True), "a", stats, gives_up_query=lambda: True)
    assert attend(caller, TORCH, x, X, X).data_ptr() == x.data_ptr()
    assert stats.findings() == {"a": pytest.approx((1, 0.2, 0.01, 0.01))}


def test_a_budgeted_call_without_memory_goes_to_the_host(fake_gpu, monkeypatch):
    monkeypatch.setattr(forward, "run", mock.Mock(side_effect=torch.OutOfMemoryError))
    host = Host(max_error=0.03, always=True)
    assert host.attend(X, X, X) is None
    assert (host.stats.exact, host.stats.findings()) == ({NO_MEMORY: 1}, {})


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_layers_report_each_run_under_one_name(calls, dynamic):
    torch.compiler.reset()
    model = Layers()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for _ in range(2):  # the second patch runs the first one's graph
        with patch_diffusers(model, always=True, max_error=0.03, dense_tokens=slice(8)) as patch:
            for _ in range(3):
                compiled(finding([0.2, 0.01], [0.2, 0.01]), finding([0.4, 0.03], [0.4, 0.03]))
        assert patch.stats.findings() == {"model.blocks.*": pytest.approx((6, 0.3, 0.02, 0.03))}
    assert {(call.max_error, call.dense_stop) for call in calls} == {(0.03, 8)}


def test_an_exported_model_holds_the_plain_operator():
    model = Block()
    with patch_diffusers(model, always=True, max_error=0.03):
        code = torch.export.export(model, (X,)).graph_module.code
    assert "sageattn256.attention." in code and "0.03" in code


def test_dense_steps_take_no_budget_and_find_nothing(calls):
    model = Block()
    with patch_diffusers(model, always=True, max_error=0.03, exact_last_steps=1) as patch:
        for index in range(6):
            with patch.step(index, 6):
                model(X)
    assert [call.max_error for call in calls] == [None, None, 0.03, 0.03, 0.03]
    assert patch.stats.findings()["model"].calls == 3


def test_a_profile_keeps_its_precisions_under_a_budget(calls):
    model = Layers()
    profile = Profile({"model.blocks.0": Precision(pv="fp16"), "model.blocks.1": None})
    with patch_diffusers(model, always=True, max_error=0.03, profile=profile):
        model(X, X)
    assert [(call.max_error, call.pv_dtype) for call in calls] == [(0.03, "fp16")]


@pytest.mark.parametrize("softmax", [None, "exact", "linear"])
def test_the_backend_gets_the_users_softmax(calls, softmax):
    model = Block()
    with patch_diffusers(model, always=True, max_error=0.03, softmax=softmax):
        model(X)
    assert [call.softmax for call in calls] == [softmax]


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({"max_error": 3}, "got 3"),
        ({"density": 0.2}, "max_error=0.03 .* density=0.2"),
        ({"train": True}, "train=True .* max_error=0.03"),
        (
            {"profile": Profile({"model": Precision()}, densities={"model": 0.2})},
            "profile sets every layer's density, so max_error=0.03",
        ),
    ],
)
def test_options_that_a_budget_would_void_are_refused(options, shown):
    with pytest.raises(ValueError, match=shown):
        patch_diffusers(Block(), **{"max_error": 0.03} | options)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_report_tells_ordered_data_from_noise(device):
    model, x = Layers(), smooth(1024 if device == "cpu" else 8192, device)
    with patch_diffusers(model, always=True, max_error=0.05) as patch:
        out, _ = model(x, torch.randn_like(x) - 1)
    assert torch.equal(out, sageattn(x, x.flip(2), x + 1, max_error=0.05))
    ordered, noise = patch.stats.findings().values()
    assert ordered.density < 0.6 and noise.density > 0.9
    assert 0 < ordered.error <= ordered.worst_error <= 0.05


@pytest.mark.gpu
def test_a_budgeted_layer_never_waits_and_replays_add_nothing():
    model, x, graph = Block(), smooth(8192, "cuda"), torch.cuda.CUDAGraph()
    with patch_diffusers(model, always=True, max_error=0.05) as patch:
        expected = model(x)
        patch.stats.reset()
        torch.cuda.set_sync_debug_mode("error")
        try:
            model(x)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        before = patch.stats.findings()
        with torch.cuda.graph(graph):
            out = model(x)
        graph.replay()
    assert torch.equal(out, expected)
    assert patch.stats.findings() == before and before["model"].calls == 1


@pytest.mark.gpu
def test_findings_stay_out_of_the_memory_pool_of_compiled_cuda_graphs():
    torch.compiler.reset()
    model, x = Block(), smooth(8192, "cuda")
    with torch.no_grad(), patch_diffusers(model, always=True, max_error=0.05) as patch:
        compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
        outputs = [compiled(x).clone() for _ in range(4)]
    assert torch.equal(outputs[0], outputs[-1])
    assert 0 < patch.stats.findings()["model"].density < 0.6
