"""Programs written for release 0.1.0 keep working.

released/node.py and released/alias.py are its ComfyUI node and its alias, as users copied them.
"""

import importlib.util
import json
import pkgutil
import sys
from pathlib import Path
from unittest import mock

import interface
import pytest
import torch
from comfyui_stand_in import Model, stand_in  # noqa: F401
from two_layers import TwoLayers, tokens

import sageattn256

RELEASED = Path(__file__).with_name("released")
INTERFACE = json.loads((RELEASED / "interface.json").read_bytes())
EXAMPLE_NODE = Path(__file__).parents[2] / "examples/comfyui_node/__init__.py"
SAVED_NODES = json.loads((RELEASED / "workflow.json").read_bytes())["nodes"]
# A saved workflow holds a node's widgets by position.
(SAVED_WIDGETS,) = (n["widgets_values"] for n in SAVED_NODES if n["type"] == "SageAttn256")


def load(path):
    spec = importlib.util.spec_from_file_location("copied", path)
    module = importlib.util.module_from_spec(spec)
    sys.modules["copied"] = module  # as ComfyUI does, so that a pack can import its own files
    spec.loader.exec_module(module)
    return module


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


@pytest.fixture
def comfyui(tmp_path, monkeypatch):
    """Stands in for the modules of ComfyUI that a node imports. Returns its server."""
    folders, server = mock.MagicMock(models_dir=str(tmp_path)), mock.MagicMock()
    folders.get_filename_list.return_value = ["profile.json"]
    server.PromptServer.instance.prompt_queue.get_current_queue_volatile.return_value = [], []
    monkeypatch.setitem(sys.modules, "folder_paths", folders)
    monkeypatch.setitem(sys.modules, "server", server)
    before = set(sys.modules)
    yield server.PromptServer.instance
    for name in set(sys.modules) - before:  # forget those that would keep a stand-in
        if name.partition(".")[0] == "copied":
            del sys.modules[name]


def inputs(node):
    """Name, whether required, type or choices, and options, in the order of the widgets."""
    declared = node.INPUT_TYPES()
    return [
        (name, group == "required", spec[0], spec[1] if len(spec) > 1 else {})
        for group in ("required", "optional")
        for name, spec in declared[group].items()
    ]


def test_the_node_keeps_its_inputs_and_adds_only_optional_ones_after_them(comfyui):
    was, now = (
        load(path).NODE_CLASS_MAPPINGS["SageAttn256"]
        for path in (RELEASED / "node.py", EXAMPLE_NODE)
    )
    old, new = inputs(was), inputs(now)
    assert now.RETURN_TYPES[:1] == was.RETURN_TYPES
    assert [name for name, *_ in new[: len(old)]] == [name for name, *_ in old]
    assert not any(required for _, required, *_ in new[len(old) :])
    for (name, required, kind, options), found in zip(old, new, strict=False):
        assert found[1] <= required, name
        if isinstance(kind, list):  # the first choice is the default
            assert found[2][0] == kind[0] and set(kind) <= set(found[2]), name
        else:
            assert found[2] == kind, name
        assert all(found[3][key] == options[key] for key in options.keys() - {"tooltip"}), name


@pytest.mark.parametrize("path", [RELEASED / "node.py", EXAMPLE_NODE], ids=["copy", "today's"])
def test_a_saved_workflow_samples_and_reports(comfyui, path):
    node, x = load(path).NODE_CLASS_MAPPINGS["SageAttn256"], tokens()
    names = [name for name, *_ in inputs(node)][1:]
    widgets = dict(zip(names, SAVED_WIDGETS, strict=False)) | {"always": True}
    model = getattr(node(), node.FUNCTION)(model=Model(), node_id="2", **widgets)[0]
    out = model.forward(lambda attend: attend(x, x, x, 2, skip_reshape=True))
    assert torch.equal(out, sageattn256.sageattn(x, x, x).transpose(1, 2).flatten(2))
    sent = str(comfyui.mock_calls[-1])
    assert "1 quantized" in sent and "'2'" in sent
