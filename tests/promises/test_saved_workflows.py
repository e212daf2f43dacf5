"""Saved ComfyUI workflows keep their meaning. A workflow holds a node's widgets by position."""

import importlib.util
import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from comfyui_stand_in import Model, stand_in  # noqa: F401
from two_layers import tokens

from sageattn256 import sageattn
from sageattn256.profile import Profile

RELEASED = Path(__file__).with_name("released")
RELEASED_INPUTS = json.loads((RELEASED / "interface.json").read_bytes())["nodes"]
PACK = Path(__file__).parents[2] / "examples/comfyui_node/__init__.py"


@pytest.fixture
def comfyui(tmp_path, monkeypatch):
    """Stands in for the modules of ComfyUI that a node imports."""
    folders, server = mock.MagicMock(models_dir=str(tmp_path)), mock.MagicMock()
    folders.get_folder_paths.return_value = [tmp_path]
    folders.get_temp_directory.return_value = tmp_path / "temp"
    folders.get_filename_list.return_value = ["profile.json"]
    job = 0, "job", {"6": {"class_type": "KSampler", "inputs": {}}}, {}, ["6"]
    server.PromptServer.instance.prompt_queue.get_current_queue_volatile.return_value = [job], []
    server.PromptServer.instance.last_node_id = "6"
    monkeypatch.setitem(sys.modules, "aiohttp", mock.MagicMock())
    monkeypatch.setitem(sys.modules, "folder_paths", folders)
    monkeypatch.setitem(sys.modules, "server", server)
    before = set(sys.modules)
    yield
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


@pytest.fixture
def nodes(comfyui):
    spec = importlib.util.spec_from_file_location("copied", PACK)
    pack = sys.modules["copied"] = importlib.util.module_from_spec(spec)  # as ComfyUI does
    spec.loader.exec_module(pack)
    return pack.NODE_CLASS_MAPPINGS


def widgets(nodes, workflow, name):
    """What today's node makes of the values in a saved workflow."""
    saved = json.loads((RELEASED / workflow).read_bytes())["nodes"]
    (values,) = (node["widgets_values"] for node in saved if node["type"] == name)
    names = [name for name, *_ in inputs(nodes[name])][1:]
    return dict(zip(names[: len(values)], values, strict=True))


def patched(node, **widgets):
    return getattr(node(), node.FUNCTION)(model=Model(), node_id="2", **widgets)[0]


def report():
    (section,) = sys.modules["copied.reports"].reports_of("job")["2"]
    return section["text"]


def attention(attend):
    return attend(*[tokens()] * 3, 2, skip_reshape=True)


@pytest.mark.parametrize("name", RELEASED_INPUTS)
def test_a_node_keeps_its_inputs_and_adds_only_optional_ones_after_them(nodes, name):
    old, new = RELEASED_INPUTS[name], inputs(nodes[name])
    assert nodes[name].RETURN_TYPES[0] == "MODEL"
    assert [name for name, *_ in new[: len(old)]] == [name for name, *_ in old]
    assert not any(required for _, required, *_ in new[len(old) :])
    for (name, required, kind, options), found in zip(old, new, strict=False):
        assert found[1] <= required, name
        if isinstance(kind, list):  # the first choice is the default
            assert found[2][0] == kind[0] and set(kind) <= set(found[2]), name
        else:
            assert found[2] == kind, name
        assert options.items() <= found[3].items(), name


def test_the_first_workflow_samples_and_reports(nodes):
    saved = widgets(nodes, "workflow.json", "SageAttn256") | {"always": True}
    out = patched(nodes["SageAttn256"], **saved).forward(attention)
    assert torch.equal(out, sageattn(*[tokens()] * 3).transpose(1, 2).flatten(2))
    assert "1 quantized" in report()


def test_the_attention_node_keeps_every_saved_setting(nodes):
    saved = widgets(nodes, "workflow-both-nodes.json", "SageAttn256")
    assert saved == {
        "pv_dtype": "fp16",
        "pv_accum_dtype": "fp32",
        "profile": "none",
        "exact_first_steps": 1,
        "exact_last_steps": 2,
        "always": True,
        "denoiser": "",
        "exact_blocks": "11",
        "density": 0.5,
        "dense_first_steps": 3,
    }
    outs = patched(nodes["SageAttn256"], **saved).sample(*[attention] * 5)
    quantized = sageattn(*[tokens()] * 3, pv_dtype="fp16").transpose(1, 2).flatten(2)
    assert [torch.equal(out, quantized) for out in outs] == [False, True, True, False, False]


def test_the_tuning_node_keeps_every_saved_setting(nodes, tmp_path):
    pytest.importorskip("matplotlib")
    saved = widgets(nodes, "workflow-both-nodes.json", "SageAttn256Tune")
    assert saved == {"name": "portraits", "max_error_percent": 5, "always": True, "sparse": False}
    patched(nodes["SageAttn256Tune"], **saved).sample(*[attention] * 3)
    profile = Profile.load(tmp_path / "portraits.json")
    assert "at most 5%" in profile.note and all(profile.layers.values())


@pytest.mark.parametrize(
    ("settings", "ran"),
    [
        ({"softmax": "auto"}, "int8/int8/fp32"),
        ({"softmax": "linear"}, "int8/int8/fp32/linear"),
        ({"softmax": "linear", "pv_dtype": "fp16"}, "int8/fp16/fp32, exact softmax"),
    ],
)
def test_a_saved_workflow_can_be_given_a_softmax(nodes, settings, ran):
    saved = widgets(nodes, "workflow.json", "SageAttn256") | {"always": True}
    patched(nodes["SageAttn256"], **saved | settings).forward(attention)
    assert f"1 quantized: reference {ran}" in report().splitlines()
