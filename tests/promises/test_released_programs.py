"""Programs that follow the docs of release 0.1.0 keep working."""

import json
import pkgutil
from pathlib import Path

import interface
import pytest
from two_layers import TwoLayers, tokens

import sageattn256

RELEASED = Path(__file__).with_name("released")
INTERFACE = json.loads((RELEASED / "interface.json").read_bytes())


@pytest.mark.parametrize("name", INTERFACE["functions"])
def test_a_function_takes_every_call_that_it_took(name):
    old, new = INTERFACE["functions"][name], interface.parameters(name)
    positional = [p for p in old if p[1] == "POSITIONAL_OR_KEYWORD"]
    assert new[: len(positional)] == positional
    defaults = {name: default for name, _, default in new}
    for parameter, kind, default in old:
        if kind == "KEYWORD_ONLY":
            assert defaults[parameter] == default
    required = [p for p in new if p[2] is None and not p[1].startswith("VAR_")]
    assert all(p in old for p in required)


@pytest.mark.parametrize("command", INTERFACE["commands"])
def test_a_command_keeps_its_flags(command):
    old, new = INTERFACE["commands"][command], interface.flags(command)
    for flag, was in old.items():
        assert new[flag] | {"choices": None} == was | {"choices": None}, flag
        assert set(was["choices"] or ()) <= set(new[flag]["choices"] or was["choices"] or ()), flag
    assert not [flag for flag in new if new[flag]["required"] and flag not in old]


@pytest.mark.parametrize(
    ("name", "base"),
    [
        ("sageattn256:SetupError", RuntimeError),
        ("sageattn256:UnsupportedError", ValueError),
        ("sageattn256.profile:ProfileError", ValueError),
    ],
)
def test_an_error_is_caught_by_the_same_class(name, base):
    assert issubclass(pkgutil.resolve_name(name), base)


def test_what_tune_and_the_patch_return_has_its_documented_parts(tmp_path):
    model, x = TwoLayers(), tokens()
    options = {"always": True, "capture": True, "progress": False}
    profile = sageattn256.tune(model, lambda: model(x), 0.03, **options)
    assert list(profile.layers) == ["model.first", "model.second"]
    assert 0 < profile.errors["model.first"]["int8/int8/fp32"] < 0.03
    profile.save(tmp_path / "profile.json")
    profile.save_picture(tmp_path / "profile.png")
    profile.worst.save(tmp_path / "worst.safetensors")
    assert len(list(tmp_path.iterdir())) == 3

    formats = {"qk_dtype": "int8", "pv_dtype": "fp16", "pv_accum_dtype": "fp32"}
    for options in ({"profile": profile}, {"backend": "reference", "strict": True, **formats}):
        patch = sageattn256.patch_diffusers(model, always=True, **options)
        model(x)
        patch.undo()
        model(x)
        assert (patch.stats.quantized, patch.stats.exact) == (2, {})
        assert "model.first" in str(patch.stats)
