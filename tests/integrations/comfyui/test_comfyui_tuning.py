"""Tuning during a sampling, against a stand-in for ComfyUI."""

import pytest
import torch
from comfyui_stand_in import TORCH, Model, stand_in  # noqa: F401

from sageattn256 import sageattn
from sageattn256.core.recipe import Precision
from sageattn256.integrations.comfyui import patch_comfyui, tune_comfyui
from sageattn256.profile import ProfileError
from sageattn256.tuning import measure

FIRST, SECOND = "diffusion_model.blocks.0", "diffusion_model.blocks.1"


@pytest.fixture(autouse=True)
def no_timing(monkeypatch):
    monkeypatch.setattr(measure, "interleaved", lambda calls, device: dict.fromkeys(calls, 1.0))


def normal():
    return list(torch.randn(3, 1, 2, 16, 32))


def cancelling():
    """Pairs of equal keys have huge values of opposite sign. Rounding loses what they leave."""
    q, k, v = normal()
    k[:, :, 1::2], huge = k[:, :, ::2], 1e4 * torch.randn_like(v[:, :, ::2])
    v[:, :, ::2] += huge
    v[:, :, 1::2] -= huge
    return q, k, v


def calls(*qkvs, **options):
    layout = {"skip_reshape": True, "skip_output_reshape": True}
    return lambda attend: [attend(*qkv, 2, **layout, **options) for qkv in qkvs]


def tuner(model=None, **options):
    results = []
    model = tune_comfyui(model or Model(), results.append, results.append, always=True, **options)
    return model, results


@pytest.mark.parametrize("bad_step", [0, 3, 6])
def test_sampling_is_exact_and_trouble_at_any_stage_is_found(bad_step):
    model, results = tuner(samples=3)
    steps = [calls(normal(), cancelling() if step == bad_step else normal()) for step in range(7)]
    assert model.sample(*steps) == 7 * [[TORCH, TORCH]]
    assert results[0].layers == {FIRST: Precision(), SECOND: None}


def test_the_precisions_are_timed_against_comfyuis_way_to_torch(monkeypatch):
    timed = []

    def interleaved(calls, device):
        timed.append(calls["exact"]())
        return dict.fromkeys(calls, 1.0)

    monkeypatch.setattr(measure, "interleaved", interleaved)
    tuner()[0].sample(calls(normal()))
    assert len(timed) == 1 and timed[0] is TORCH


def test_a_layer_that_a_cache_skips_at_the_chosen_steps_is_measured():
    model, results = tuner(samples=3)
    short, full = calls(normal()), calls(normal(), normal())
    model.sample(short, full, short, short, short)
    assert results[0].layers == {FIRST: Precision(), SECOND: Precision()}


def test_the_profile_goes_by_name_and_fits_only_its_model():
    model, results = tuner()
    model.sample(calls(cancelling(), qkv := normal()))
    patched = patch_comfyui(Model(), always=True, profile=results[0])
    second = patched.model.diffusion_model.blocks[1]
    for out in patched.forward(calls(qkv, qkv, block=second)):
        assert torch.equal(out, sageattn(*qkv))

    other = Model()
    del other.model.diffusion_model.blocks[-1]
    with pytest.raises(ProfileError, match=r"another model.*12 blocks.*11 blocks"):
        patch_comfyui(other, profile=results[0])


def test_an_interrupted_or_empty_sampling_gives_no_profile():
    def interrupt(attend):
        raise KeyboardInterrupt

    model, results = tuner()
    with pytest.raises(KeyboardInterrupt):
        model.sample(calls(normal()), interrupt)
    model.sample(calls())
    model.sample(calls(normal(), low_precision_attention=False))
    causes = ["stopped before", "No attention call", "Nothing to measure"]
    assert all(cause in text for cause, text in zip(causes, results, strict=True))
