"""The node pack in a real ComfyUI server on loopback.

COMFYUI_PATH names the checkout, and COMFYUI_PYTHON its interpreter if that is not this one.
"""

import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from sageattn256 import tune
from sageattn256.accuracy import relative_error
from sageattn256.profile import Profile
from sageattn256.recipe import Precision

ROOT = Path(__file__).parents[3]
PACK = ROOT / "examples" / "comfyui_node"
STEPS, LAYERS = 4, 3
CLOSE = 0.002
TIMEOUT_S = 300

pytestmark = pytest.mark.skipif(
    not os.environ.get("COMFYUI_PATH"), reason="set COMFYUI_PATH to a ComfyUI checkout"
)


def auraflow(single_layers=LAYERS - 1):
    from diffusers import AuraFlowTransformer2DModel

    torch.manual_seed(0)
    model = AuraFlowTransformer2DModel(
        sample_size=16,
        num_mmdit_layers=1,
        num_single_dit_layers=single_layers,
        num_attention_heads=1,
        caption_projection_dim=256,
        pos_embed_max_size=64,
    ).eval()
    # With the default initialization, attention would hardly show in the latent.
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            gain = 20 if name.endswith("to_v") else 1
            torch.nn.init.normal_(module.weight, std=gain / module.in_features**0.5)
    return model


def tuned(model):
    inputs = torch.randn(1, 4, 16, 16), torch.randn(1, 16, 2048), torch.tensor([0.5])
    return tune(model, lambda: model(*inputs), always=True, progress=False)


class Server:
    def __init__(self, base):
        self.base, self.log, self.saves = base, base / "server.log", itertools.count()
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        command = [os.environ.get("COMFYUI_PYTHON", sys.executable), "main.py", "--cpu"]
        command += ["--listen", "127.0.0.1", "--port", str(self.port), "--disable-api-nodes"]
        command += ["--base-directory", str(base), "--database-url", "sqlite:///:memory:"]
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                command,
                cwd=os.environ["COMFYUI_PATH"],
                env=os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"},
                stdout=log,
                stderr=log,
            )

    def request(self, path, body=None):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        data = None if body is None else json.dumps(body).encode()
        with opener.open(f"http://127.0.0.1:{self.port}{path}", data, TIMEOUT_S) as response:
            return json.load(response)

    def wait_for(self, condition):
        deadline = time.monotonic() + TIMEOUT_S
        while not (found := condition()):
            assert self.process.poll() is None, self.log.read_text("utf-8")
            assert time.monotonic() < deadline, self.log.read_text("utf-8")
            time.sleep(0.1)
        return found

    def run(self, *patches, sampler="euler", seed=1, **others):
        """Sample through a chain of MODEL nodes. Returns the history and what the server logged."""
        nodes = {"load": ("TinyAuraFlow", {"copy": 0}), **others}
        graph = {name: {"class_type": kind, "inputs": x} for name, (kind, x) in nodes.items()}
        model = ["load", 0]
        for number, (kind, inputs) in enumerate(patches):
            graph[f"patch{number}"] = {"class_type": kind, "inputs": {"model": model, **inputs}}
            model = [f"patch{number}", 0]
        size = {"width": 128, "height": 128, "batch_size": 1}
        sampling = {"model": model, "positive": ["load", 1], "negative": ["load", 2]}
        sampling |= {"latent_image": ["empty", 0], "seed": seed, "steps": STEPS, "cfg": 1.0}
        sampling |= {"sampler_name": sampler, "scheduler": "simple", "denoise": 1.0}
        saving = {"samples": ["sample", 0], "filename_prefix": f"latent{next(self.saves)}"}
        graph["empty"] = {"class_type": "EmptyLatentImage", "inputs": size}
        graph["sample"] = {"class_type": "KSampler", "inputs": sampling}
        graph["save"] = {"class_type": "SaveLatent", "inputs": saving}

        start = self.log.stat().st_size
        job = self.request("/prompt", {"prompt": graph})["prompt_id"]
        history = self.wait_for(lambda: self.request(f"/history/{job}"))[job]
        return history, self.log.read_bytes()[start:].decode()

    def sample(self, *patches, **options):
        history, log = self.run(*patches, **options)
        assert history["status"]["status_str"] == "success", log
        name = history["outputs"]["save"]["latents"][0]["filename"]
        return load_file(self.base / "output" / name)["latent_tensor"], log

    def error(self, *patches):
        history, _ = self.run(*patches)
        return dict(history["status"]["messages"])["execution_error"]["exception_message"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    base = tmp_path_factory.mktemp("comfyui")
    shutil.copytree(PACK, base / "custom_nodes" / "sageattn256")
    shutil.copy(Path(__file__).with_name("tiny_auraflow_nodes.py"), base / "custom_nodes")
    (base / "models" / "diffusion_models").mkdir(parents=True)
    save_file(auraflow().state_dict(), base / "models" / "diffusion_models" / "tiny.safetensors")
    server = Server(base)
    try:
        server.wait_for(lambda: "To see the GUI" in server.log.read_text("utf-8"))
        yield server
    finally:
        server.process.kill()
        server.process.wait()


@pytest.fixture(scope="module")
def exact(server):
    return server.sample()[0]


@pytest.fixture
def profiles(server):
    return server.base / "models" / "sageattn256"


def node(**changes):
    inputs = {"pv_dtype": "auto", "pv_accum_dtype": "auto", "profile": "none", "always": True}
    return "SageAttn256", inputs | {"exact_first_steps": 0, "exact_last_steps": 0} | changes


def test_the_latent_is_close_to_the_exact_one(server, exact):
    latent, log = server.sample(node())
    assert f"{STEPS * LAYERS} quantized, 0 exact" in log
    assert "int8/int8/fp32" in log
    halved, _ = server.sample(("HalveValues", {}))
    assert 0 < relative_error(latent, exact) < CLOSE < relative_error(halved, exact) / 10


def test_the_loaders_own_model_stays_exact(server, exact):
    server.sample(node())
    latent, log = server.sample()
    assert torch.equal(latent, exact)
    assert "4/4" in log and "sageattn256" not in log


def test_the_formats_reach_the_backend(server):
    _, log = server.sample(node(pv_dtype="fp16", pv_accum_dtype="fp16+fp32"))
    assert "int8/fp16/fp16+fp32" in log


def test_without_always_a_cpu_runs_comfyuis_own_attention(server, exact):
    latent, log = server.sample(node(always=False))
    assert torch.equal(latent, exact)
    assert f"0 quantized, {STEPS * LAYERS} exact" in log and "not on an NVIDIA GPU" in log


def test_chosen_steps_stay_exact_and_each_sampling_is_counted_afresh(server):
    for seed in (2, 3):
        _, log = server.sample(node(exact_first_steps=1, exact_last_steps=2), seed=seed)
        assert f"{LAYERS} quantized, {3 * LAYERS} exact" in log
        assert "early step" in log and "late step" in log


def test_a_second_order_sampler_with_every_step_exact(server):
    latent, _ = server.sample(node(exact_first_steps=2, exact_last_steps=2), sampler="heun")
    assert torch.equal(latent, server.sample(sampler="heun")[0])


def test_it_chains_with_an_earlier_override_and_survives_later_nodes(server):
    later = "ModelSamplingAuraFlow", {"shift": 1.73}
    halved, _ = server.sample(("HalveValues", {}), later)
    latent, log = server.sample(("HalveValues", {}), node(), later)
    assert f"{STEPS * LAYERS} quantized" in log
    assert 0 < relative_error(latent, halved) < CLOSE


def test_it_says_when_a_later_override_displaced_it(server):
    _, log = server.sample(node(), ("HalveValues", {}))
    assert "a later node replaced the attention override" in log


def test_a_profile_from_diffusers_works_and_edits_take_effect(server, exact, profiles):
    path = profiles / "tiny.json"
    tuned(auraflow()).save(path)
    latent, log = server.sample(node(profile=path.name))
    assert f"{STEPS * LAYERS} quantized, 0 exact" in log
    assert 0 < relative_error(latent, exact) < CLOSE

    profile = Profile.load(path)
    profile.layers["model.joint_transformer_blocks.0.attn"] = None
    profile.layers["model.single_transformer_blocks.1.attn"] = Precision(pv="fp16")
    profile.save(path)
    _, log = server.sample(node(profile=path.name))
    rows = {line.split()[0]: line for line in log.splitlines() if line.startswith("model.")}
    assert "exact" in rows["model.joint_transformer_blocks.0.attn"]
    assert "int8/int8/fp32" in rows["model.single_transformer_blocks.0.attn"]
    assert "int8/fp16/fp32" in rows["model.single_transformer_blocks.1.attn"]


def test_a_second_model_in_one_sampling_follows_its_own_node(server):
    other, calls = ("TinyAuraFlow", {"copy": 1}), STEPS * LAYERS
    _, log = server.sample(node(), ("SecondModel", {"second": ["other", 0]}), other=other)
    assert f"{calls} quantized, {calls} exact" in log and "a second model" in log
    own = node(model=["other", 0], pv_dtype="fp16")
    _, log = server.sample(node(), ("SecondModel", {"second": ["own", 0]}), other=other, own=own)
    assert f"{2 * calls} quantized" in log and "int8/int8/fp32" in log and "int8/fp16/fp32" in log


def test_a_wrong_profile_fails_with_its_cause(server, profiles):
    tuned(auraflow(single_layers=3)).save(profiles / "deeper.json")
    (profiles / "cut.json").write_text((profiles / "deeper.json").read_text()[:200])
    assert "4 attention calls in a forward pass; this one makes 3" in server.error(
        node(profile="deeper.json")
    )
    assert "not valid JSON" in server.error(node(profile="cut.json"))


def test_every_input_has_a_tooltip(server):
    inputs = server.request("/object_info/SageAttn256")["SageAttn256"]["input"]
    assert all(spec[1]["tooltip"] for spec in (inputs["required"] | inputs["optional"]).values())


def test_the_example_workflow_is_offered_and_fits_the_nodes(server):
    assert server.request("/workflow_templates")["sageattn256"] == ["auraflow"]
    known = server.request("/object_info")
    workflow = json.loads((PACK / "example_workflows" / "auraflow.json").read_text("utf-8"))
    nodes = {entry["type"]: entry for entry in workflow["nodes"]}
    assert set(nodes) <= set(known)
    inputs = known["SageAttn256"]["input"]
    _, *widgets = (inputs["required"] | inputs["optional"]).values()
    defaults = [kind[0] if isinstance(kind, list) else more["default"] for kind, more in widgets]
    assert nodes["SageAttn256"]["widgets_values"] == defaults
