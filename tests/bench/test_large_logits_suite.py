import pytest
import torch

from sageattn256.backends.reference.forward import quantize_pair
from sageattn256.bench import large_logits
from sageattn256.bench.settings import Settings
from sageattn256.bench.shapes import Shape
from sageattn256.core.recipe import HEAD_DIMS, coarse_scale
from sageattn256.utils import timing

CPU = torch.device("cpu")


def coarse_tiles(case):
    """For each head: which tiles of 16 queries by 128 keys have a coarse key."""
    q, k = case.q.float()[:, :, None], case.k.float()
    pair = quantize_pair(q, k, torch.ones_like(k[..., 0], dtype=torch.bool), "int8", 128)
    q_scale = pair.q_scale[0, :, 0, :, 0].unflatten(1, (-1, 16)).amax(2)
    k_scale = pair.k_scale[0].unflatten(1, (-1, 128)).amax(2)
    head_dim = q.shape[-1]
    return q_scale[..., None] * k_scale[:, None] / head_dim**0.5 > coarse_scale(head_dim, "int8")


@pytest.mark.parametrize("head_dim", HEAD_DIMS)
def test_each_change_makes_coarse_the_tiles_that_it_names(head_dim):
    plain = Shape(1, 2, 512, head_dim).inputs(CPU)
    by_key = coarse_tiles(large_logits.huge_key(plain))
    assert by_key[..., 0].all() and not by_key[..., 1:].any()
    assert coarse_tiles(large_logits.large_norms(plain, "")).all()
    by_head = coarse_tiles(large_logits.large_norms(plain, "", (0, 0)))
    assert by_head[0].all() and not by_head[1].any()
    assert not coarse_tiles(plain).any()


def test_each_row_is_timed_against_torch_and_against_gaussian_data(monkeypatch):
    monkeypatch.setattr(timing, "SHORTEST_MS", 1e6)
    rows = list(large_logits.measure(Settings(CPU, [Shape(1, 2, 70, 64)])))
    assert ["backward" in row["case"] for row in rows] == [False, False, True, True]
    for row, line in zip(rows, large_logits.report(rows).splitlines()[2:], strict=False):
        theirs, ours, gaussian = row["results"].values()
        assert row["slowdown"] == ours["ms"] / gaussian["ms"]
        assert ours["ratio"] == theirs["ms"] / ours["ms"]
        assert max(ours["error"], gaussian["error"]) < 0.04
        assert f"{row['slowdown']:.2f}x" in line and f"{ours['ratio']:.2f}x" in line
