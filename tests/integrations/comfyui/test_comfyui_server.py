"""The nodes in a real ComfyUI server, through /prompt."""

import pytest
import torch
from comfyui_server import PACK, ROOT, STEPS, needs_comfyui, node, rows, serving, tuning_node

from sageattn256.core.accuracy import relative_error
from sageattn256.core.recipe import Precision
from sageattn256.profile import Denoiser, LayerCall, Profile

NAMES = ["double_layers.0.attn", "single_layers.0.attn", "single_layers.1.attn"]
LAYERS = len(NAMES)
CALLS = STEPS * LAYERS
CLOSE = 0.005
HALVE, ADD_CALLS = ("HalveValues", {}), ("AddCalls", {})
COMPILE = "TorchCompileModel", {"backend": "cudagraphs"}  # needs no C++ compiler

pytestmark = needs_comfyui


@pytest.fixture(scope="module")
def exact(server):
    return server.sample()[0]


def from_diffusers(path, class_name="AuraFlowTransformer2DModel", layers=LAYERS):
    calls = tuple(LayerCall(f"model.blocks.{n}.attn", 1, 256) for n in range(layers))
    profile = Profile(
        {x.layer: Precision() for x in calls}, {"model": Denoiser(class_name, {}, calls)}
    )
    profile.save(path)
    return profile


def test_the_latent_is_close_to_the_exact_one(server, exact):
    latent, log = server.sample(node())
    assert f"{CALLS} quantized, 0 exact" in log
    assert list(rows(log)) == ["double_layers.0.attn", "single_layers.{0-1}.attn"]
    halved, _ = server.sample(HALVE)
    assert 0 < relative_error(latent, exact) < CLOSE < relative_error(halved, exact) / 5


def test_the_loaders_own_model_stays_exact(server, exact):
    server.sample(node())
    server.sample(seed=7)  # or ComfyUI may answer from its cache
    latent, log = server.sample(("ModelSamplingAuraFlow", {"shift": 1.73}))
    assert torch.equal(latent, exact)
    assert "4/4" in log and "sageattn256" not in log


def test_the_formats_reach_the_backend(server):
    _, log = server.sample(node(pv_dtype="fp16", pv_accum_dtype="fp16+fp32"))
    assert "int8/fp16/fp16+fp32" in log


def test_without_always_a_cpu_runs_comfyuis_own_attention(server, exact):
    latent, log = server.sample(node(always=False))
    assert torch.equal(latent, exact)
    assert set(rows(log).values()) == {"left to ComfyUI: not on an NVIDIA GPU"}


def test_chosen_steps_stay_exact_and_each_sampling_is_counted_afresh(server):
    for seed in (2, 3):
        _, log = server.sample(node(exact_first_steps=1, exact_last_steps=2), seed=seed)
        assert f"{LAYERS} quantized, {3 * LAYERS} exact" in log
        assert "early step" in log and "late step" in log


def test_a_second_order_sampler_with_every_step_exact(server):
    latent, _ = server.sample(node(exact_first_steps=2, exact_last_steps=2), sampler="heun")
    assert torch.equal(latent, server.sample(sampler="heun")[0])


def test_exact_is_torchs_under_use_sage_attention(exact, tmp_path):
    """With the pack copied and the package installed, as the other way of installing has it."""
    (tmp_path / "sageattention.py").write_text("from sageattn256 import sageattn", "utf-8")
    with serving(tmp_path, PACK, ["--use-sage-attention"], [ROOT, tmp_path]) as sage:
        quantized, _ = sage.sample()
        assert not torch.equal(quantized, exact)
        profile = from_diffusers(sage.profiles / "exact.json")
        profile.layers = dict.fromkeys(profile.layers)
        profile.save(sage.profiles / "exact.json")
        for asked in ({"exact_last_steps": 9}, {"exact_blocks": "0-1"}, {"profile": "exact.json"}):
            latent, log = sage.sample(node(**asked))
            assert torch.equal(latent, exact) and f"0 quantized, {CALLS} exact" in log
        assert torch.equal(sage.sample(tuning_node())[0], exact)
        latent, log = sage.sample(node(always=False))
        assert torch.equal(latent, quantized) and f"0 exact, {CALLS} left to ComfyUI" in log


def test_it_works_before_and_after_another_override(server):
    halved, _ = server.sample(HALVE)
    latents = []
    for patches in ((HALVE, node()), (node(), HALVE)):
        latent, log = server.sample(*patches)
        assert f"{CALLS} quantized" in log
        latents.append(latent)
    assert torch.equal(*latents) and 0 < relative_error(latent, halved) < CLOSE


def test_it_acts_on_a_model_that_was_compiled_without_it_and_can_be_removed(server):
    quantized, _ = server.sample(node())
    compiled, _ = server.sample(COMPILE)
    for patches in ((COMPILE, node()), (node(), COMPILE)):
        latent, log = server.sample(*patches)
        assert f"{CALLS} quantized" in log
        assert list(rows(log)) == ["double_layers.0.attn", "single_layers.{0-1}.attn"]
        assert relative_error(latent, quantized) < relative_error(compiled, quantized) / 2
    latent, log = server.sample(COMPILE, ("ModelSamplingAuraFlow", {"shift": 1.73}))
    assert "4/4" in log and "sageattn256" not in log
    assert relative_error(latent, compiled) < 1e-5


def test_each_model_of_a_guider_follows_its_own_node(server):
    server.require("DualModelGuider")
    plain, _ = server.sample(negative=[])
    latent, log = server.sample(negative=[node()])
    assert f"{CALLS} quantized, 0 exact" in log and 0 < relative_error(latent, plain) < 2 * CLOSE

    _, log = server.sample(node(), negative=[])
    assert f"{CALLS} quantized, 0 exact, {CALLS} left" in log and "a second model" in log
    _, log = server.sample(node(), negative=[node(pv_dtype="fp16")])
    assert log.count(f"{CALLS} quantized, 0 exact\n") == 2
    assert "int8/int8/fp32" in log and "int8/fp16/fp32" in log
    _, log = server.sample(negative=[node()], copy=0)
    assert "the sampler did not run this model" in log


def test_the_earlier_of_two_nodes_says_that_it_was_replaced(server, exact):
    latent, log = server.sample(tuning_node(name="unused"), node(always=False))
    assert torch.equal(latent, exact) and "took this one's place" in log
    assert not (server.profiles / "unused.json").exists()


def test_chosen_blocks_stay_exact(server):
    _, log = server.sample(node(exact_blocks="1"))
    assert [name for name, ran in rows(log).items() if "exact_blocks" in ran] == NAMES[2:]
    printed = "diffusion_model.single_layers.{0-1}.attn"
    assert "exact_blocks" in rows(server.sample(node(exact_blocks=printed))[1])[printed[16:]]
    assert "double_layers.0-0, single_layers.0-1" in server.error(node(exact_blocks="0, 47-49"))


def test_the_tuning_node_saves_a_profile_that_survives_added_calls(server, exact):
    latent, log = server.sample(tuning_node())
    assert torch.equal(latent, exact) and f"{LAYERS} of {LAYERS} layers are quantized" in log
    assert (server.profiles / "tuned.png").read_bytes().startswith(b"\x89PNG")
    profile = Profile.load(server.profiles / "tuned.json")
    assert profile.layers == {f"diffusion_model.{name}": Precision() for name in NAMES}

    server.sample(node(profile="tuned.json"))
    choices = Precision(pv="fp16"), None, Precision(pv="fp8")
    profile.layers = dict(zip(profile.layers, choices, strict=True))
    profile.save(server.profiles / "tuned.json")  # an edit takes effect in the next run
    ran = ["reference int8/fp16/fp32", "exact: the profile's choice", "reference int8/fp8/fp32"]
    plain, log = server.sample(node(profile="tuned.json"))
    assert rows(log) == dict(zip(NAMES, ran, strict=True))
    latent, log = server.sample(ADD_CALLS, node(profile="tuned.json"))
    assert rows(log) == dict(zip(NAMES, ran, strict=True))
    assert torch.equal(latent, plain) and f"{STEPS} left to ComfyUI" in log

    assert "another model" in server.error(node(profile="tuned.json"), family="Flux")
    server.sample(tuning_node(), seed=2)
    assert Profile.load(server.profiles / "tuned.json") == profile
    assert (server.profiles / "tuned_2.json").exists()


def test_the_tuning_node_chooses_densities_that_the_other_follows(server):
    server.sample(tuning_node(name="sparse", sparse=True))
    assert len(Profile.load(server.profiles / "sparse.json").densities) == LAYERS
    _, log = server.sample(node(profile="sparse.json", dense_first_steps=2))
    assert log.count("fp32, density 0.1\n") == log.count("fp32\n") == 2


def test_a_profiles_name_stays_in_its_folder(server):
    assert '"../up"' in server.error(tuning_node(name="../up"))


def test_a_wrong_profile_fails_with_its_cause(server, exact):
    from_diffusers(server.profiles / "deeper.json", layers=4)
    (server.profiles / "cut.json").write_text((server.profiles / "deeper.json").read_text()[:200])
    assert "4 attention calls in a forward pass; this one makes 3" in server.error(
        node(profile="deeper.json")
    )
    assert "not valid JSON" in server.error(node(profile="cut.json"))


def test_an_order_that_is_not_verified_gets_a_warning(server):
    from_diffusers(server.profiles / "new.json", "NewTransformer2DModel")
    _, log = server.sample(node(profile="new.json"))
    assert "the order of NewTransformer2DModel's calls in ComfyUI is not verified" in log


def test_the_clone_offers_its_nodes_script_and_templates(server):
    known = server.request("/object_info")
    for kind in ("SageAttn256", "SageAttn256Tune"):
        inputs = known[kind]["input"]
        assert all(
            x[1]["tooltip"] for x in (inputs["required"] | inputs.get("optional", {})).values()
        )
        assert known[kind]["category"] == "model/patch"
    assert "/extensions/sageattn256/report.js" in server.request("/extensions")
    assert sorted(server.request("/workflow_templates")["sageattn256"]) == ["auraflow", "wan_video"]
    inputs = known["SageAttn256"]["input"]
    _, *widgets = (inputs["required"] | inputs["optional"]).values()
    defaults = [kind[0] if isinstance(kind, list) else more["default"] for kind, more in widgets]
    for name, values in (("auraflow", defaults), ("wan_video", [*defaults[:-1], 0.03])):
        template = f"/api/workflow_templates/sageattn256/{name}"
        assert server.open(f"{template}.jpg").startswith(b"\xff\xd8")
        nodes = {entry["type"]: entry for entry in server.request(f"{template}.json")["nodes"]}
        assert set(nodes) <= set(known) and nodes["SageAttn256"]["widgets_values"] == values


def test_a_report_outlives_the_run_that_made_it(server):
    server.sample(node(exact_first_steps=1), seed=11)
    first = server.reports
    assert f"{LAYERS} exact: early step" in first["patch0"][0]["text"]
    _, log = server.sample(node(exact_first_steps=1), seed=11)
    assert "sageattn256" not in log and server.reports == first
    server.sample(seed=11)
    assert server.reports == server.request("/sageattn256/reports/unknown") == {}
