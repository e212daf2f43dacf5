"""The profile's file format, and its check against a model."""

import dataclasses
import json
import tracemalloc

import pytest
import torch
from tiny_models import tiny

from sageattn256.core.recipe import LINEAR, PRECISIONS, Precision
from sageattn256.profile import Denoiser, LayerCall, Profile, ProfileError, as_profile

A, B = "model.joint_transformer_blocks.0.attn", "model.single_transformer_blocks.0.attn"

# Version 1 as it was released. Every later release must read it.
TEXT = f"""{{
  "format": "sageattn256-profile",
  "version": 1,
  "note": "für später",
  "layers": {{"{A}": "int8/fp16/fp32", "{B}": "exact"}},
  "denoisers": {{
    "model": {{
      "class": "Net",
      "config": {{"num_layers": 2}},
      "calls": [{{"layer": "{A}", "heads": 1, "head_dim": 256}}]
    }}
  }}
}}
"""
PROFILE = Profile(
    {A: Precision(pv="fp16"), B: None},
    {"model": Denoiser("Net", {"num_layers": 2}, (LayerCall(A, 1, 256),))},
    "für später",
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "profile.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_it_reads_as_editors_save_it(path, encoding, newline):
    path.write_text(TEXT, encoding, newline=newline)
    assert as_profile(str(path)) == PROFILE


def test_key_order_case_and_spaces_do_not_matter(path):
    edited = TEXT.replace("int8/fp16/fp32", "INT8 / FP16\xa0/ fp32").replace("exact", " Exact")
    path.write_text(json.dumps(json.loads(edited), sort_keys=True))
    assert Profile.load(path) == PROFILE


def test_the_note_and_the_denoisers_may_be_absent_or_null(path):
    document = json.loads(TEXT) | {"note": None}
    del document["denoisers"]
    path.write_text(json.dumps(document))
    assert Profile.load(path) == Profile(PROFILE.layers)


def test_saving_writes_the_same_document_as_version_2(path):
    PROFILE.save(path)
    assert json.loads(path.read_text()) == json.loads(TEXT) | {"version": 2}


def test_every_precision_survives_in_order(path):
    layers = {f"model.{-i}": choice for i, choice in enumerate([*PRECISIONS, None])}
    Profile(layers).save(path)
    assert list(Profile.load(path).layers.items()) == list(layers.items())


def test_a_profile_that_names_the_linear_softmax_is_version_3(path):
    linear = dataclasses.replace(PROFILE, layers={A: LINEAR, B: None}, densities={A: 0.25})
    linear.save(path)
    document = json.loads(path.read_text())
    assert document["version"] == 3
    assert document["layers"][A] == "int8/int8/fp32/linear, density 0.25"
    assert Profile.load(path) == linear


def test_the_linear_softmax_may_be_written_into_an_older_profile_but_needs_int8(path):
    path.write_text(TEXT.replace("int8/fp16/fp32", "int8/int8/fp32/linear"), "utf-8")
    assert Profile.load(path).layers[A] == LINEAR
    path.write_text(TEXT.replace("int8/fp16/fp32", "int8/fp16/fp32/linear"), "utf-8")
    with pytest.raises(ProfileError, match=r"int8/fp16/fp32/linear.*choose from"):
        Profile.load(path)


def test_a_density_is_saved_beside_its_precision(path):
    sparse = dataclasses.replace(PROFILE, densities={A: 0.25})
    sparse.save(path)
    document = json.loads(path.read_text())
    assert (document["version"], document["layers"][A]) == (2, "int8/fp16/fp32, density 0.25")
    assert Profile.load(path) == sparse


def test_a_failed_save_keeps_the_old_file(path):
    PROFILE.save(path)
    with pytest.raises(TypeError):
        Profile({A: None}, note=object()).save(path)
    assert Profile.load(path) == PROFILE
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (TEXT, "", "the file is empty"),
        (TEXT, TEXT[:-3], "cut off at line 12"),
        ('"version"', '// mine\n"version"', "line 3.*// mine.*no comments"),
        ('"version": 1', '"version": "1"', "'version' of the file must be an integer, got '1'"),
        (TEXT, "[]", "not a profile"),
        (TEXT, "[" * 10**6, "nested too deeply"),
        ("für", "x" * (4 << 20), "over the limit of 4 MiB"),
        ('"heads": 1', '"heads": ' + "1" * 5000, "digits"),
        ('"exact"}', '"exact",}', "not valid JSON.* line 5"),
        ("sageattn256-profile", "workflow", "not a profile"),
        ('"version": 1', '"version": 4', "version is 4.*reads up to version 3"),
        ("/fp32", "/fp32, density 0,2", f"{A}.*density '0,2'.*such as 0.2"),
        ("/fp32", "/fp32, density 20", f"{A}.*density 20.0.*at most 1"),
        ("/fp32", "/fp32, density nan", f"{A}.*density nan"),
        ('"exact"', '"exact, density 0.2"', f"{B}.*needs a precision"),
        ('"layers"', '"layer"', "unknown key 'layer'"),
        ("int8/fp16/fp32", "int8/int8/fp16", f"{A}.*int8/int8/fp16.*choose from exact, int8"),
        ('"exact"', "null", f"{B}.* null"),
        (f'"{B}"', f'"{A}"', f"{A}' appears twice"),
        (f'"{A}": "int8/fp16/fp32", ', "", f"lacks '{A}'"),
        ('"heads": 1', '"heads": "1"', "'heads' of call 1 of denoiser 'model' must be an integer"),
        ('"class": "Net",', "", "has no 'class'"),
    ],
    ids=lambda text: text[:20],
)
def test_damage_is_named(path, old, new, cause):
    path.write_text(TEXT.replace(old, new), "utf-8")
    with pytest.raises(ProfileError, match=f"profile.json.*{cause}"):
        Profile.load(path)


def test_a_checkpoint_given_as_a_profile_is_not_read_whole(path):
    with path.open("wb") as file:
        file.truncate(64 << 20)
    tracemalloc.start()
    with pytest.raises(ProfileError, match="over the limit"):
        Profile.load(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 16 << 20


def test_other_bytes_and_types_are_refused(path):
    path.write_text(TEXT, "cp1252")
    with pytest.raises(ProfileError, match="utf-8"):
        Profile.load(path)
    with pytest.raises(TypeError, match="got dict"):
        as_profile({})


@pytest.mark.parametrize("choice", ["exact", Precision(accum="fp16")])
def test_a_bad_edit_in_python_is_refused_before_the_model_runs(choice):
    with pytest.raises(ProfileError, match=f"layer '{A}' has .*None for exact"):
        as_profile(Profile({A: choice}))


@pytest.fixture
def tuned(path):
    model, _ = tiny("AuraFlow")
    Profile({A: None, B: None}, {"model": Denoiser.of(model)}).save(path)
    return Profile.load(path)


def test_a_fine_tune_fits_even_compiled_and_fused(tuned):
    model, _ = tiny("AuraFlow", sample_size=16)
    model.fuse_qkv_projections()
    blocks = model.single_transformer_blocks
    blocks[0] = torch.compile(blocks[0])
    assert tuned.check({"model": model}) is None


@pytest.mark.parametrize(
    ("name", "family", "changes", "cause"),
    [
        ("model", "Flux", {}, "AuraFlowTransformer2DModel, not a FluxTransformer2DModel"),
        ("model", "AuraFlow", {"num_single_dit_layers": 3}, "num_single_dit_layers=2, not 3"),
        ("transformer", "AuraFlow", {}, r"named 'model', and this has \['transformer'\]"),
    ],
)
def test_another_model_is_refused(tuned, name, family, changes, cause):
    with pytest.raises(ProfileError, match=f"another model.*{cause}"):
        tuned.check({name: tiny(family, **changes)[0]})


def test_a_misspelt_layer_is_refused():
    with pytest.raises(ProfileError, match=r"no layer 'model\.atn'"):
        Profile({"model.atn": None}).check({"model": tiny("AuraFlow")[0]})
