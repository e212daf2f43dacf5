"""The same small models in both hosts: every call is quantized, and a profile finds its layers."""

import re

import pytest
import torch
from comfyui_server import needs_comfyui, node, rows
from diffusers_twins import MORE, twin
from tiny_models import step

from sageattn256 import patch_diffusers
from sageattn256.core.accuracy import relative_error
from sageattn256.core.recipe import PRECISIONS
from sageattn256.integrations.comfyui.profiles import VERIFIED_ORDER
from sageattn256.integrations.diffusers.survey import survey
from sageattn256.profile import Denoiser, Profile

pytest.importorskip("diffusers")

_FLUX = {"transformer_blocks.": "double_blocks.", "single_transformer_blocks.": "single_blocks."}
# How the start of a layer's name in diffusers reads in ComfyUI.
RENAMED = {
    "AuraFlow": {
        "joint_transformer_blocks.": "double_layers.",
        "single_transformer_blocks.": "single_layers.",
    },
    "Ideogram 4": {},
    "Flux": _FLUX,
    "Qwen-Image": {},
    "Wan 14B": {
        f"blocks.{block}.{old}": f"blocks.{block}.{new}"
        for block in range(2)
        for old, new in (("attn1", "self_attn"), ("attn2", "cross_attn"))
    },
    "SDXL": {
        "down_blocks.1.attentions.0": "input_blocks.3.1",
        "down_blocks.2.attentions.0": "input_blocks.5.1",
        "mid_block.attentions.0": "middle_block.1",
    }
    | {f"up_blocks.{n // 2}.attentions.{n % 2}": f"output_blocks.{n}.1" for n in range(4)},
    "SD 1.5": {
        "down_blocks.0.attentions.0": "input_blocks.1.1",
        "mid_block.attentions.0": "middle_block.1",
        "up_blocks.1.attentions.0": "output_blocks.2.1",
        "up_blocks.1.attentions.1": "output_blocks.3.1",
    },
    "Z-Image": {},
    "HunyuanVideo": _FLUX
    | {"context_embedder.token_refiner.refiner_blocks": "txt_in.individual_token_refiner.blocks"},
    "LTX-Video": {},
    "Krea 2": {"text_fusion.": "txtfusion.", "transformer_blocks.": "blocks."},
    "ERNIE-Image": {},
}
# These have no twin in diffusers here.
JOINT = ["Boogu", "CogVideoX", "JoyImage", "Mage-Flow", "OmniGen 2"]


def in_comfyui(layer, family):
    layer = layer.removeprefix("model.")
    old = next((old for old in RENAMED[family] if layer.startswith(old)), "")
    return RENAMED[family].get(old, "") + layer.removeprefix(old)


@pytest.mark.parametrize("family", MORE)
def test_diffusers_quantizes_every_call(family):
    model, inputs = twin(family)
    expected = step(model, inputs)[0]
    with patch_diffusers(model, always=True) as patch:
        out = step(model, inputs)[0]
    assert patch.stats.quantized and not patch.stats.exact
    assert 0 < relative_error(out, expected) < 0.01


@needs_comfyui
@pytest.mark.parametrize("family", [*RENAMED, *JOINT, "Lens", "MiniMax-H3"])
def test_comfyui_quantizes_every_call(server, family):
    server.require("TinyModel", family)
    expected, _ = server.sample(family=family)
    latent, log = server.sample(node(), family=family)
    assert set(rows(log).values()) == {"reference int8/int8/fp32"}
    assert 0 < relative_error(latent, expected) < 0.02
    assert torch.equal(server.sample(node(exact_first_steps=9), family=family)[0], expected)


@needs_comfyui
@pytest.mark.parametrize("family", RENAMED)
def test_a_diffusers_profile_lands_on_the_same_layers(server, family):
    server.require("TinyModel", family)
    model, inputs = twin(family)
    calls = survey(model, lambda: step(model, inputs), None, lambda: None).forwards["model"]
    # Each layer gets a precision of its own, by which it is recognized in ComfyUI's report.
    layers = {call.layer: PRECISIONS[number] for number, call in enumerate(calls)}
    Profile(layers, {"model": Denoiser.of(model, calls)}).save(server.profiles / "twin.json")

    _, log = server.sample(node(profile="twin.json"), family=family)
    names = {outcome: name for name, outcome in rows(log).items()}
    for layer, precision in layers.items():
        # Where ComfyUI has no module for the attention, the name is its block's.
        assert f"{in_comfyui(layer, family)}.".startswith(names[f"reference {precision}"] + ".")
    assert type(model).__name__ in VERIFIED_ORDER and "not verified" not in log


@needs_comfyui
@pytest.mark.parametrize("family", [*RENAMED, *JOINT])
def test_the_text_is_found_where_the_model_has_it(server, family):
    server.require("TinyModel", family)
    _, report = server.sample(node(density=0.5), family=family)
    assert "reference int8/int8/fp32, density 0.5" in report
    if family in ("Wan 14B", "SDXL", "SD 1.5", "LTX-Video"):
        assert "its own cross-attention" in report
        return
    end, count = re.search(r"the (first|last) (\d+) tokens", report).groups()
    _, log = server.sample(("FindText", {}), family=family)
    first, last, tokens = map(int, re.search(r"tokens (\d+) to (\d+) of (\d+)", log).groups())
    assert int(count) == (last + 1 if end == "first" else tokens - first) <= 32


@needs_comfyui
def test_minimax_h3_keeps_all_but_its_video_dense(server):
    server.require("TinyModel", "MiniMax-H3")
    _, report = server.sample(node(density=0.5), family="MiniMax-H3")
    text, audio, video = 16, 10, 2 * 7 * 9
    assert f"x {text + audio + video} " in report and f"all but the last {video} tokens" in report
