import pytest
import torch

from sageattn256.bench import uneven
from sageattn256.bench.settings import Settings
from sageattn256.bench.shapes import Shape
from sageattn256.utils import timing

CPU = torch.device("cpu")


def test_values_get_log_normal_sizes_and_keep_their_layout():
    plain = Shape(1, 2, 2048, 64).inputs(CPU)
    v = uneven.log_normal_values(plain).v
    sizes = (v.float().norm(dim=-1) / plain.v.float().norm(dim=-1)).log()
    assert sizes.std() == pytest.approx(1, abs=0.05)
    assert (v.stride(), v.dtype) == (plain.v.stride(), plain.v.dtype)


def test_the_aspect_ratios_include_the_one_that_fills_whole_waves():
    tokens = [shape.tokens for shape in uneven.ASPECT_RATIOS]
    assert 4216 in tokens and min(tokens) >= 4100 and max(tokens) <= 4400


def test_changed_inputs_are_timed_against_plain_ones(monkeypatch):
    monkeypatch.setattr(timing, "SHORTEST_MS", 1e6)
    rows = list(uneven.measure(Settings(CPU, [Shape(1, 1, 70, 64)])))
    assert [row["slowdown"] is not None for row in rows] == [True, True, False]
    assert all(row["results"]["sageattn256"]["error"] < 0.025 for row in rows)
    assert f"{rows[0]['slowdown']:.2f}x" in uneven.report(rows).splitlines()[2]
