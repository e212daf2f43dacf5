"""Files that release 0.1.0 wrote open whole. Its code wrote those in released/, on a CPU."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from two_layers import OneUnmasked, TwoLayers, tokens

from sageattn256 import capture, patch_diffusers, sageattn
from sageattn256.bench.results import Results
from sageattn256.cli.main import main
from sageattn256.profile import Profile

RELEASED = Path(__file__).with_name("released")


def test_a_profile_gives_each_layer_its_choice():
    model, x = TwoLayers(), tokens()
    exact, _ = model(x)
    with patch_diffusers(model, profile=RELEASED / "profile.json", always=True) as patch:
        first, second = model(x)
    assert torch.equal(first, exact)
    assert torch.equal(second, sageattn(x, x.flip(2), x + 1, is_causal=True, pv_dtype="fp16"))
    assert (patch.stats.quantized, patch.stats.exact) == (1, {"the profile's choice": 1})


def test_a_profile_of_version_2_gives_a_layer_its_density():
    model, x = OneUnmasked(), tokens(1024)
    with patch_diffusers(model, profile=RELEASED / "profile-2.json", always=True):
        first, second = model(x)
    assert torch.equal(first, sageattn(x, x.flip(2), x + 1, density=0.1))
    assert torch.equal(second, sageattn(x, x.flip(2), x + 1, is_causal=True))


@pytest.mark.parametrize("name", ["profile.json", "profile-2.json"])
def test_a_profile_loses_nothing_when_saved_again(tmp_path, name):
    Profile.load(RELEASED / name).save(tmp_path / name)
    old, new = (json.loads((folder / name).read_bytes()) for folder in (RELEASED, tmp_path))
    assert {key: new[key] for key in old} == old | {"version": 2}


def test_a_capture_has_its_tensors_and_options():
    found = capture.load(RELEASED / "capture.safetensors")
    stored = load_file(RELEASED / "capture.safetensors")
    assert sorted(stored) == ["attn_mask", "k", "q", "v"]
    assert all(torch.equal(getattr(found, name), x) for name, x in stored.items())
    torch.testing.assert_close(found.v, tokens() + 1)
    assert (found.layer, found.is_causal, found.sm_scale) == ("model.first", False, 0.25)


def test_benchmark_results_keep_every_row():
    stored = json.loads((RELEASED / "bench.json").read_bytes())
    results = Results.load(RELEASED / "bench.json")
    assert (results.machine, results.suites) == (stored["machine"], stored["suites"])


def test_benchmark_results_are_printed_and_plotted(tmp_path, capsys):
    path, plot = RELEASED / "bench.json", tmp_path / "plot.svg"
    assert main(["bench", "--load", str(path), "--plot", str(plot)]) == 0
    tables = dict(part.split("\n", 1) for part in capsys.readouterr().out.split("\n## ")[1:])
    assert list(tables) == list(json.loads(path.read_bytes())["suites"])
    figures = {"shapes": "23.704", "masks": "21.497", "router": "224.1", "models": "1.023x"}
    assert all(figure in tables[suite] for suite, figure in figures.items())
    assert b"<!-- precisions -->" in plot.read_bytes()
