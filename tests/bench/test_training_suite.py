from dataclasses import replace

import torch
from gradient_support import ORDINARY, exact
from support import coin

from sageattn256.bench import training
from sageattn256.bench.contenders import ours, torch_default
from sageattn256.bench.results import Results
from sageattn256.bench.settings import Settings
from sageattn256.bench.shapes import Shape
from sageattn256.utils import timing

CPU = torch.device("cpu")


def test_the_judge_sums_bands_and_the_heads_that_share_a_kv_head(monkeypatch):
    monkeypatch.setattr(training, "_BAND", 32)
    case = Shape(2, 4, 70, 64, causal=True).inputs(CPU)
    case = replace(case, k=case.k[:, :2], v=case.v[:, :2], attn_mask=coin(2, 1, 70, 70))
    d_out = torch.randn(case.q.shape)
    whole = exact((case.q, case.k, case.v), d_out, is_causal=True, attn_mask=case.attn_mask)
    for found, expected in zip(training.first_head_gradients(case, d_out), whole, strict=True):
        torch.testing.assert_close(found, expected[:1, : found.shape[1]])


def test_each_gradients_error_is_reported(monkeypatch):
    monkeypatch.setattr(timing, "SHORTEST_MS", 1e6)
    with torch.no_grad():
        (row,) = training.measure(Settings(CPU, [Shape(1, 2, 150, 64)]))
    errors = row["results"]["sageattn256"]["errors"]
    assert all(0.005 < error < limit for error, limit in zip(errors, ORDINARY, strict=True))
    assert " / ".join(f"{error:.2%}" for error in errors) in training.report([row])


def test_a_refusal_is_a_failed_cell(monkeypatch):
    monkeypatch.setattr(timing, "SHORTEST_MS", 1e6)
    contenders = {"torch": torch_default, "sageattn256": ours(qk_dtype="fp8")}
    row = training.compare_backward(Shape(1, 1, 40, 64).inputs(CPU), contenders)
    (cell,) = Results({}, {"training": [row]}).failed_cells()
    assert "gives no gradients" in cell
    assert "gives no gradients" in training.report([row])
