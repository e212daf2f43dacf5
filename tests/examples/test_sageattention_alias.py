"""The `sageattention` distribution, installed by pip and used by the real diffusers."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import HARD, assert_close

import sageattn256
from sageattn256.core.accuracy import exact_attention, relative_error

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """What a program computed with the alias on its path."""
    folder = tmp_path_factory.mktemp("alias")
    source = shutil.copytree(ROOT / "examples/sageattention_alias", folder / "source")
    offline = ["--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    install = ["-m", "pip", "install", *offline, "--target", folder / "site", source]
    subprocess.run([sys.executable, *install], check=True)

    path = [folder / "site", ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    program = [sys.executable, HERE / "alias_user.py", folder / "found.pt"]
    subprocess.run(program, env=environment, check=True)
    return torch.load(folder / "found.pt")


def test_each_of_diffusers_sage_backends_runs_quantized(found):
    results = dict(found["diffusers"])
    exact, _ = results.pop("native")
    assert len(results) == 6
    for name, (out, calls) in results.items():
        assert calls == 2, name
        assert 0 < relative_error(out, exact) < 0.005, name


def test_comfyuis_call_keeps_its_mask(found):
    q, k, v, mask, out = found["comfyui"]
    q, k, v, out = (x.transpose(1, 2) for x in (q, k, v, out))
    assert_close(out, exact_attention(q, k, v, attn_mask=mask, sm_scale=0.1), HARD)


def test_other_keywords_are_checked_not_swallowed(found):
    for message, shown in zip(found["refusals"], ["dropout_p", "'no'", "'fp4'"], strict=True):
        assert shown in message


def test_sglang_finds_the_name_that_it_looks_for_on_hopper(found):
    assert found["sglang"]


def test_the_core_module_has_the_six_functions(found):
    assert found["core"] == [name for name in sageattn256.__all__ if name.startswith("sageattn")]
    assert len(found["core"]) == 6
