"""`tune(sparse=True)`: a density for each layer, within the budget."""

import pytest
import torch
import torch.nn.functional as F
from tiny_models import step, tiny

from sageattn256 import patch_diffusers, sageattn, tune
from sageattn256.core.accuracy import exact_attention, relative_error
from sageattn256.core.recipe import Precision
from sageattn256.profile import Profile
from sageattn256.router import run
from sageattn256.tuning import measure
from sageattn256.tuning.layer import MeasuredLayer, Sparse

INT8, TOKENS, STEPS = Precision(), 1024, 5


class Attention(torch.nn.Module):
    def forward(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v)


class Net(torch.nn.ModuleDict):
    def forward(self, calls):
        return [self[name](*qkv) for name, qkv in calls.items()]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(measure, "interleaved", lambda calls, device: dict.fromkeys(calls, 1.0))
    monkeypatch.setattr(measure.backends, "precisions", lambda *_: [INT8])
    monkeypatch.setattr(measure, "CHECKED_ROWS", TOKENS)


def noise(keys=TOKENS):
    """No tile matters more than another, so nothing can be left out."""
    return [torch.randn(1, 1, tokens, 32) for tokens in (TOKENS, keys, keys)]


def smooth():
    """Tokens lie along a line, and values follow them."""
    x = torch.rand(1, 1, TOKENS, 1) * torch.randn(32)
    return x, x, x + 1


def tuned(*steps, **options):
    model = Net({name: Attention() for name in steps[0]})
    options = {"always": True, "sparse": True, "samples": 3, "progress": False} | options
    return model, tune(model, lambda: [model(calls) for calls in steps], **options)


def test_only_layers_that_can_bear_it_get_a_density(tmp_path):
    calls = {"smooth": smooth(), "noise": noise(), "cross": noise(keys=77)}
    model, profile = tuned(*STEPS * [calls])
    assert profile.layers == {f"model.{name}": INT8 for name in calls}
    assert profile.densities == {"model.smooth": 0.1}
    assert "1 of them sparse" in str(profile) and list(profile.errors["model.cross"]) == [str(INT8)]
    error = relative_error(sageattn(*calls["noise"], density=0.3), exact_attention(*calls["noise"]))
    assert profile.errors["model.noise"]["int8/int8/fp32, density 0.3"] == pytest.approx(error)

    profile.save_picture(tmp_path / "errors.png")
    profile.save(tmp_path / "profile.json")
    loaded = Profile.load(tmp_path / "profile.json")
    with patch_diffusers(model, profile=loaded, always=True, dense_first_steps=0):
        sparse, dense, _ = model(calls)
    assert torch.equal(sparse, sageattn(*calls["smooth"], density=0.1))
    assert torch.equal(dense, sageattn(*calls["noise"]))


@pytest.mark.parametrize(("noisy_step", "densities"), [(0, {"model.a": 0.1}), (STEPS - 1, {})])
def test_the_dense_first_steps_do_not_count_against_a_density(noisy_step, densities):
    steps = [{"a": noise() if n == noisy_step else smooth()} for n in range(STEPS)]
    assert tuned(*steps)[1].densities == densities


def test_a_joint_models_text_stays_dense_while_it_is_measured(monkeypatch):
    (model, inputs), texts = tiny("Flux", text=16), []

    def spy(*args, dense_tokens, **options):
        texts.append(dense_tokens)
        return sageattn(*args, dense_tokens=dense_tokens, **options)

    monkeypatch.setattr(run, "sageattn", spy)
    tune(model, lambda: [step(model, inputs) for _ in range(2)], sparse=True, progress=False)
    assert {text and (text.start, text.stop) for text in texts} == {None, (0, 16)}


def test_no_density_is_tried_unasked():
    _, profile = tuned(*STEPS * [{"a": smooth()}], sparse=False)
    assert not profile.densities and list(profile.errors["model.a"]) == [str(INT8)]


@pytest.mark.parametrize(("sparse_ms", "expected"), [(0.5, Sparse(INT8, 0.3)), (1.1, INT8)])
def test_on_a_gpu_a_density_must_be_faster(sparse_ms, expected):
    low, high = Sparse(INT8, 0.1), Sparse(INT8, 0.3)
    layer = MeasuredLayer(can_be_sparse=True)
    times = {str(INT8): 1.0, str(low): 0.2, str(high): sparse_ms, "exact": 1.6}
    layer.add("hopper", {INT8: 0.01, low: 0.06, high: 0.025}, times, calls=1)
    assert layer.choose(0.045, always=False) == (expected, "")
