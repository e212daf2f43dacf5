import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch
from sparse_support import clustered

from sageattn256.bench import plot, sparse
from sageattn256.bench.results import Results
from sageattn256.bench.settings import Settings
from sageattn256.bench.shapes import Shape
from sageattn256.capture import Capture
from sageattn256.utils import timing

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(timing, "SHORTEST_MS", 1e6)
    monkeypatch.setattr(sparse, "_RUNS", (1, 0.001))


@pytest.fixture
def kitchen_calls(monkeypatch):
    """A stand-in for comfy-kitchen that attends exactly, and fails where it should regroup."""
    calls = set()

    def sol_attn(q, k, v, scale=None, topk_ratio=0.0, key_order_from=None):
        calls.add((topk_ratio, key_order_from))
        if key_order_from is not None:
            raise RuntimeError("no regrouping")
        hnd = (x.transpose(1, 2) for x in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(*hnd, scale=scale).transpose(1, 2)

    module = SimpleNamespace(__spec__=ModuleSpec("comfy_kitchen", None), sol_attn=sol_attn)
    monkeypatch.setitem(sys.modules, "comfy_kitchen", module)
    return calls


def test_a_replay_gives_each_density_of_each_method_and_a_plot(kitchen_calls, tmp_path):
    replay = Capture(*clustered(900, heads=1), sm_scale=0.1, layer="sheet")
    (row,) = sparse.measure(Settings(CPU, replay=replay))
    errors = [row["results"][f"sageattn256 at {density}"]["error"] for density in sparse.DENSITIES]
    assert errors == sorted(errors, reverse=True) and errors[0] > 2 * errors[-1]
    for budget in sparse.BUDGETS:
        assert row["results"][f"{sparse.BUDGETED} at {budget}"]["error"] < 1.25 * budget
    fixed = [name for name in row["results"] if name.startswith("sageattn256 at")]
    assert len(fixed) > len(sparse.DENSITIES)  # those that the budgets come to
    assert kitchen_calls == {(density, at) for density in sparse.DENSITIES for at in (None, 0)}
    assert row["results"]["comfy-kitchen Sol-Attn at 0.2"]["error"] < 0.005

    results = Results({"device": "CPU"}, {"sparse": [row]})
    assert "no regrouping" in results.report("sparse")
    assert not results.failed_cells()
    plot.draw(results, tmp_path / "sparse.svg")
    picture = (tmp_path / "sparse.svg").read_text(encoding="utf-8")
    assert "comfy-kitchen Sol-Attn" in picture
    assert "mathdefault" not in picture  # a formula's source, where a tick's number should be


def test_random_blocks_are_judged_by_their_mask_and_timed_against_the_dense_call():
    rows = list(sparse.measure(Settings(CPU, [Shape(1, 1, 600, 64)])))
    assert sparse.by_density(rows) == rows[:1]
    assert [row["case"].split()[-2] for row in rows[1:]] == ["128", "64"]
    results = rows[-1]["results"]
    assert all(result["error"] < 0.02 for result in results.values())
    share = results[sparse.BY_BLOCKS]["ms"] / results["sageattn256"]["ms"]
    assert f"{share:.2f}" in sparse.report(rows).splitlines()[-1]
