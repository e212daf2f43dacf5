"""The node's density, against a stand-in for ComfyUI."""

import pytest
import torch
from comfyui_stand_in import PROMPT, Model, Net, stand_in  # noqa: F401

from sageattn256 import sageattn
from sageattn256.core.recipe import Precision
from sageattn256.integrations.comfyui import patch_comfyui
from sageattn256.profile import Denoiser, LayerCall, Profile

TEXT = PROMPT.size(1)
QKV = list(torch.randn(3, 1, 1, 640, 32, generator=torch.Generator().manual_seed(0)))


def body(attend):
    return attend(*QKV, 1, skip_reshape=True, skip_output_reshape=True)


def patched(class_name="Net", **options):
    model, texts = Model(), []
    model.model.diffusion_model = type(class_name, (Net,), {})()
    return patch_comfyui(model, always=True, on_report=texts.append, **options), texts


def profile(**densities):
    calls = LayerCall("a", 1, 32), LayerCall("b", 1, 32)
    layers = {call.layer: Precision() for call in calls}
    return Profile(layers, {"model": Denoiser("Net", calls=calls)}, densities=densities)


@pytest.mark.parametrize(("dense_first_steps", "dense"), [(None, 2), (0, 0), (4, 4)])
def test_the_first_steps_stay_dense(dense_first_steps, dense):
    model, texts = patched(density=0.4, dense_first_steps=dense_first_steps)
    expected = dense * [sageattn(*QKV)] + (6 - dense) * [sageattn(*QKV, density=0.4)]
    assert all(map(torch.equal, model.sample(*6 * [body]), expected))
    assert f"{6 - dense} quantized: reference int8/int8/fp32, density 0.4" in texts[0]


@pytest.mark.parametrize(
    ("class_name", "text", "report"),
    [
        ("Flux", slice(TEXT), f"the first {TEXT} tokens"),
        ("ErnieImageModel", slice(-TEXT, None), f"the last {TEXT} tokens"),
        ("Flux3", slice(-TEXT, None), f"the last {TEXT} tokens"),
        ("WanModel", None, "its own cross-attention"),
        ("Unknown", None, "No text tokens were found"),
    ],
)
def test_the_text_stays_dense(class_name, text, report):
    model, texts = patched(class_name, density=0.4, dense_first_steps=0)
    assert torch.equal(model.forward(body), sageattn(*QKV, density=0.4, dense_tokens=text))
    assert report in texts[0]


def test_a_profile_gives_each_layer_its_own():
    model, _ = patched(profile=profile(b=0.4), density=1.0, dense_first_steps=0)
    first, second = model.forward(lambda attend: (body(attend), body(attend)))
    assert torch.equal(first, sageattn(*QKV)) and torch.equal(second, sageattn(*QKV, density=0.4))


@pytest.mark.parametrize(
    ("options", "report"),
    [
        ({"density": 0.4}, "No call was sparse: every step was dense"),
        ({"density": 1.0, "dense_first_steps": 3}, "dense_first_steps does nothing"),
    ],
)
def test_a_setting_without_effect_is_reported(options, report):
    model, texts = patched(**options)
    assert torch.equal(*model.sample(body), sageattn(*QKV)) and report in texts[0]


def test_the_text_goes_unmentioned_where_no_call_was_sparse():
    model, texts = patched("Flux", density=0.4, dense_first_steps=0)
    model.forward(lambda attend: attend(QKV[0][:, :, :64], *QKV[1:], 1, skip_reshape=True))
    assert texts[0].splitlines()[1:] == [
        "1 quantized: reference int8/int8/fp32, dense: not self-attention",
        "No call was sparse, for the reasons above",
    ]


def test_a_budget_keeps_the_text_dense_and_reports_what_it_found():
    model, texts = patched("Flux", max_error=0.3, density=1.0, dense_first_steps=0)
    assert torch.equal(model.forward(body), sageattn(*QKV, max_error=0.3, dense_tokens=slice(TEXT)))
    assert "max_error found a mean density of" in texts[0] and "text stayed dense" in texts[0]


def test_an_unknown_step_stays_dense():
    model, texts = patched(density=0.4)
    assert torch.equal(model.forward(body), sageattn(*QKV)) and "step is not known" in texts[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"density": 0}, "got 0"),
        ({"density": 0.5, "max_error": 0.03}, "density=0.5 would do nothing"),
        ({"density": 0.5, "dense_first_steps": -2}, "-2"),
        ({"density": 0.5, "profile": profile(a=0.2)}, "density=0.5 would do nothing"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        patched(**options)
