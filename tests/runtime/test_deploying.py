"""The recipe of docs/deploying.md."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from sageattn256 import KernelError
from sageattn256.backends import selfcheck
from sageattn256.cli.doctor import in_force
from sageattn256.runtime import cache, fingerprint, nvrtc

SERVER = Path(__file__).with_name("deployed_server.py")
REHEARSED = ["2048", "8192"]
# By the table, every GPU with CUDA kernels quantizes the last two, and not the first.
UNFORESEEN = ["1000", "12000", "8192+mask"]


def start(device, folder, requests, frozen):
    """A frozen server also has a newer driver."""
    settings = {name: text for name, text in os.environ.items() if "SAGEATTN256" not in name}
    settings |= {"SAGEATTN256_CACHE": str(folder), cache.FROZEN: str(frozen)}
    settings["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, SERVER, device, str(frozen), *requests]
    done = subprocess.run(command, env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]) | {"log": done.stdout + done.stderr}


@pytest.mark.skipif(sys.platform != "linux", reason="the recipe is for Linux containers")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_frozen_server_repeats_the_rehearsal_and_does_no_one_off_work(device, tmp_path):
    rehearsal = start(device, tmp_path / "cache", REHEARSED, frozen=0)
    assert all(rehearsal["work"].values()), rehearsal["work"]
    image = shutil.copytree(tmp_path / "cache", tmp_path / "image")
    shutil.rmtree(tmp_path / "cache")

    server = start(device, image, [*UNFORESEEN, *reversed(REHEARSED)], frozen=1)
    assert server["work"] == {"compiled": 0, "timed": 0, "checked": 0, "written": 0}
    assert server["doctor"] == 0, server["log"]
    answers = server["answers"]
    assert {request: answers[request] for request in REHEARSED} == rehearsal["answers"]
    assert [answers[request]["route"] for request in UNFORESEEN] == [
        "torch is faster at this size",
        "quantized",
        "the kernel could not be compiled or loaded",
    ]
    assert "SAGEATTN256_FROZEN is 1" in server["log"]
    if device == "cuda":
        assert answers["8192"]["error"] < 0.03 and answers["12000"]["error"] < 0.03
    else:  # the table alone would leave this one to torch
        assert answers["2048"]["route"] == "quantized"


@pytest.fixture
def frozen(monkeypatch, tmp_path):
    monkeypatch.setenv("SAGEATTN256_CACHE", str(tmp_path))
    monkeypatch.setenv(cache.FROZEN, "1")


def test_an_empty_frozen_cache_stays_empty_and_says_what_it_lacks(frozen, tmp_path):
    with pytest.raises(KernelError, match=r"FROZEN is 1, and .* has no build of qattn/mma\.cu"):
        nvrtc.build("qattn/mma.cu", "sm_89", [])
    cache.write("key", b"content")
    assert not list(tmp_path.iterdir())


def test_the_doctor_finds_a_frozen_cache_that_is_not_this_gpus(frozen, monkeypatch):
    monkeypatch.delenv(selfcheck.SWITCH, raising=False)
    monkeypatch.setattr(fingerprint, "gpu", lambda _: "another GPU")
    (finding,) = in_force._self_checks(torch.device("cpu"))
    assert finding.is_problem and "Fill it on this model of GPU" in finding.hint


def test_the_switch_takes_only_0_and_1(monkeypatch):
    monkeypatch.setenv(cache.FROZEN, "yes")
    with pytest.raises(ValueError, match="SAGEATTN256_FROZEN must be 0 or 1, got 'yes'"):
        cache.why_unwritable()
