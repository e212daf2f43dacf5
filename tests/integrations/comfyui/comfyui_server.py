"""A real ComfyUI server on loopback.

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
from contextlib import contextmanager
from pathlib import Path

import pytest
from safetensors.torch import load_file

ROOT = Path(__file__).parents[3]
PACK = ROOT / "examples" / "comfyui_node"
RELEASED = ROOT / "tests" / "promises" / "released"
TORCH_ATTENTION = "--use-pytorch-cross-attention"
STEPS = 4
TIMEOUT_S = 300

needs_comfyui = pytest.mark.skipif(
    not os.environ.get("COMFYUI_PATH"), reason="set COMFYUI_PATH to a ComfyUI checkout"
)


def node(**changes):
    inputs = {"pv_dtype": "auto", "pv_accum_dtype": "auto", "profile": "none", "always": True}
    return "SageAttn256", inputs | {"exact_first_steps": 0, "exact_last_steps": 0} | changes


def tuning_node(**changes):
    return "SageAttn256Tune", {"name": "tuned", "max_error_percent": 5, "always": True} | changes


def rows(log):
    """How each layer ran, from the table in the console."""
    cells = (line.split("  ") for line in log.splitlines() if line.startswith("diffusion_model."))
    return {row[0].removeprefix("diffusion_model."): row[-1].strip() for row in cells}


@contextmanager
def serving(base, pack, flags=(TORCH_ATTENTION,), path=()):
    """`pack` is copied into custom_nodes. Only what is in `path` counts as installed."""
    others = shutil.ignore_patterns(".*", "__pycache__", "build", "tests")
    shutil.copytree(pack, base / "custom_nodes" / "sageattn256", ignore=others)
    shutil.copy(Path(__file__).with_name("tiny_comfyui_nodes.py"), base / "custom_nodes")
    server = Server(base, flags, os.pathsep.join(map(str, path)))
    try:
        server.wait_for(lambda: "To see the GUI" in server.log.read_text("utf-8"))
        yield server
    finally:
        server.process.kill()
        server.process.wait()


class Server:
    def __init__(self, base, flags, path):
        self.base, self.log, self.saves = base, base / "server.log", itertools.count()
        self.profiles = base / "models" / "sageattn256"
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        command = [os.environ.get("COMFYUI_PYTHON", sys.executable), "main.py", "--cpu", *flags]
        command += ["--listen", "127.0.0.1", "--port", str(self.port), "--disable-api-nodes"]
        command += ["--base-directory", str(base), "--database-url", "sqlite:///:memory:"]
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                command,
                cwd=os.environ["COMFYUI_PATH"],
                env=os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"},
                stdout=log,
                stderr=log,
            )

    def open(self, path, data=None):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self.port}{path}", data, TIMEOUT_S) as response:
            return response.read()

    def request(self, path, body=None):
        return json.loads(self.open(path, None if body is None else json.dumps(body).encode()))

    def require(self, kind, family=None):
        """Skips the test in a release that lacks this node or family."""
        known = self.request(f"/object_info/{kind}")
        if not known or (family and family not in known[kind]["input"]["required"]["family"][0]):
            pytest.skip(f"this ComfyUI has no {family or kind}")

    def wait_for(self, condition):
        deadline = time.monotonic() + TIMEOUT_S
        while not (found := condition()):
            assert self.process.poll() is None, self.log.read_text("utf-8")
            assert time.monotonic() < deadline, self.log.read_text("utf-8")
            time.sleep(0.1)
        return found

    def run(self, *patches, family="AuraFlow", sampler="euler", seed=1, negative=None, copy=1):
        """Sample through a chain of MODEL nodes. Returns the history and what the server logged.

        `negative` is another chain, from that `copy` of the model, for a guider of two models.
        """
        nodes = {}

        def chain(name, copy, patches):
            nodes[f"load{copy}"] = "TinyModel", {"family": family, "copy": copy}
            model = [f"load{copy}", 0]
            for number, (kind, inputs) in enumerate(patches):
                nodes[f"{name}{number}"] = kind, {"model": model, **inputs}
                model = [f"{name}{number}", 0]
            return model

        model = chain("patch", 0, patches)
        guiding = {"model": model, "positive": ["load0", 1], "negative": ["load0", 2]}
        schedule = {"steps": STEPS, "scheduler": "simple", "denoise": 1.0}
        sampling = {"latent_image": ["load0", 3]}
        if negative is None:
            sampling |= guiding | schedule | {"seed": seed, "cfg": 1.0, "sampler_name": sampler}
            nodes["sample"] = "KSampler", sampling
        else:
            guiding |= {"model_negative": chain("negative", copy, negative), "cfg": 2.0}
            nodes["guider"] = "DualModelGuider", guiding
            nodes["noise"] = "RandomNoise", {"noise_seed": seed}
            nodes["sampler"] = "KSamplerSelect", {"sampler_name": sampler}
            nodes["sigmas"] = "BasicScheduler", {"model": model, **schedule}
            sampling |= {name: [name, 0] for name in ("guider", "noise", "sampler", "sigmas")}
            nodes["sample"] = "SamplerCustomAdvanced", sampling
        nodes["video"] = "FirstLatent", {"samples": ["sample", 0]}
        saving = {"samples": ["video", 0], "filename_prefix": f"latent{next(self.saves)}"}
        nodes["save"] = "SaveLatent", saving

        graph = {name: {"class_type": kind, "inputs": x} for name, (kind, x) in nodes.items()}
        start = self.log.stat().st_size
        job = self.request("/prompt", {"prompt": graph, "client_id": "test"})["prompt_id"]
        history = self.wait_for(lambda: self.request(f"/history/{job}"))[job]
        self.reports = self.request(f"/sageattn256/reports/{job}")
        return history, self.log.read_bytes()[start:].decode()

    def sample(self, *patches, **options):
        history, log = self.run(*patches, **options)
        assert history["status"]["status_str"] == "success", log
        name = history["outputs"]["save"]["latents"][0]["filename"]
        return load_file(self.base / "output" / name)["latent_tensor"], log

    def error(self, *patches, **options):
        history, _ = self.run(*patches, **options)
        return dict(history["status"]["messages"])["execution_error"]["exception_message"]
