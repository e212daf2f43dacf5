import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from sageattn256.bench import contenders
from sageattn256.bench.compare import compare
from sageattn256.bench.results import Results
from sageattn256.bench.suites import SUITES
from sageattn256.capture import Capture
from sageattn256.core.recipe import PRECISIONS
from sageattn256.utils import timing

BENCH = "bench --device cpu --json out.json"
SHAPE = "--shape 1,2,130,64"

# FlashAttention-3's interface in plain torch: NHD tensors, and a descale for each key head.
FLASH3 = """
import torch

def flash_attn_func(q, k, v, softmax_scale=None, causal=False, **descales):
    def dense(x, name):
        scale = descales.get(name + "_descale", torch.ones(k.shape[0], k.shape[2]))
        assert scale.shape == (k.shape[0], k.shape[2])
        scale = scale.repeat_interleave(x.shape[2] // k.shape[2], 1)
        return x.float().transpose(1, 2) * scale[..., None, None]

    return torch.nn.functional.scaled_dot_product_attention(
        *map(dense, (q, k, v), "qkv"), is_causal=causal, scale=softmax_scale, enable_gqa=True
    ).transpose(1, 2)
"""
# The signatures of SageAttention 1 and 2, and of comfy-kitchen 0.2.
SAGE = """
from torch.nn.functional import scaled_dot_product_attention as attention

def sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, **dropped):
    k -= k.mean(2, keepdim=True)
    return attention(q, k, v, is_causal=is_causal, scale=sm_scale)
"""
KITCHEN = """
from torch.nn.functional import scaled_dot_product_attention as attention

def int8_attention(q, k, v, *, scale=None, attn_mask=None):
    return attention(q, k, v, attn_mask, scale=scale)
"""


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(timing, "SHORTEST_MS", 1e6)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes stand-ins for peers importable, in front of any real ones."""

    def write(files):
        for name, source in files.items():
            path = tmp_path / "site" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source)
        monkeypatch.syspath_prepend(tmp_path / "site")

    names = ("flash_attn_interface", "comfy_kitchen", "sageattention")
    for name in names:
        monkeypatch.delitem(sys.modules, name, raising=False)
    yield write
    for name in names:
        sys.modules.pop(name, None)


def saved(suite):
    return json.loads(Path("out.json").read_text())["suites"][suite]


def test_the_figures_of_a_shape_agree_with_each_other_and_with_the_table(command):
    status, out, _ = command(f"{BENCH} {SHAPE}")
    (row,) = saved("shapes")
    theirs, ours = row["results"]["torch"], row["results"]["sageattn256"]
    assert status == 0
    assert ours["tops"] == pytest.approx(4 * 2 * 130 * 130 * 64 / ours["ms"] / 1e9)
    assert ours["ratio"] == pytest.approx(theirs["ms"] / ours["ms"])
    assert ours["ceiling_share"] == pytest.approx(ours["tops"] / row["ceiling_tops"])
    assert row["results"]["sageattn256 out=q"]["error"] == ours["error"]
    assert theirs["error"] < 0.005 < ours["error"] < 0.018
    assert f"{ours['ms']:.3f}" in out and f"{ours['error']:.2%}" in out


def test_saved_results_give_the_same_tables_and_a_plot(command):
    suites = "shapes sustained grid masks large-logits router backends"
    status, measured, _ = command(f"{BENCH} {SHAPE} --suite {suites}")
    assert status == 0
    assert command("bench --load out.json --plot out.svg")[:2] == (0, measured)
    assert all(f"<!-- {suite} -->" in Path("out.svg").read_text() for suite in suites.split())
    assert saved("backends")[0]["results"]["reference int8/fp8/fp16"]["ms"] > 0
    assert saved("router")[0]["route"].startswith("torch: ")
    for row in saved("masks"):  # each against the float64 result of its own problem
        assert all(result["error"] < 0.025 for result in row["results"].values())


def test_every_precision_is_measured_on_plain_and_on_biased_values(command):
    assert command(f"{BENCH} --shape 1,1,40,64 --suite precisions")[0] == 0
    plain, biased = saved("precisions")
    assert list(biased["results"]) == ["torch", *(f"reference {p}" for p in PRECISIONS)]
    errors = {name: result["error"] for name, result in plain["results"].items()}
    assert errors["reference int8/fp16/fp32"] < errors["reference fp8/fp8/fp32"] < 0.07


@pytest.mark.skipif("WINEPREFIX" in os.environ, reason="after profiling, torch cannot exit there")
def test_overhead_covers_host_time_growth_and_start_up(command):
    status, out, _ = command(f"{BENCH} --shape 1,1,32,64 --suite overhead")
    rows = saved("overhead")
    assert status == 0
    assert [row["kind"] for row in rows] == 3 * ["host"] + 2 * ["size"] + ["startup"]
    assert rows[4]["case"] == "(1, 1, 320, 64)"
    assert rows[3]["extra_share"] == rows[3]["extra_bytes"] / (3 * 32 * 64 * 2)
    assert f"{rows[5]['cold_s']:.2f}" in out


def test_a_replay_keeps_its_scale_groups_and_name(command, install):
    install({"flash_attn_interface.py": FLASH3})
    q, k, v = (torch.randn(2, heads, 70, 64).bfloat16() for heads in (4, 2, 2))
    v[:, 1] *= 1000  # beyond FP8's range, so the descales matter
    Capture(q, k, v, is_causal=True, sm_scale=0.05, layer=r"a|$\b$").save("call.safetensors")
    status, out, _ = command(f"{BENCH} --replay call.safetensors --plot out.png")
    results = saved("shapes")[0]["results"]
    assert status == 0 and r"a\|$\b$" in out
    assert results["FA3 bf16"]["error"] < 0.005 < results["FA3 FP8, kernel only"]["error"] < 0.06
    assert results["sageattn256"]["error"] < 0.018


def test_a_peer_is_not_timed_on_a_mask_that_it_would_drop(command, install):
    install({"flash_attn_interface.py": FLASH3})
    Capture(*torch.randn(3, 1, 1, 40, 64), attn_mask=torch.rand(40, 40) < 0.5).save("call")
    command(f"{BENCH} --replay call")
    results = saved("shapes")[0]["results"]
    assert "takes no mask" in results["FA3 bf16"]["failure"]
    assert results["sageattn256"]["error"] < 0.025


def test_failing_peers_lose_no_other_result(command, install):
    works_once = "calls = [0]\ndef int8_attention(q, k, v, **_):\n    calls.pop()\n    return v"
    install(
        {
            "comfy_kitchen.py": works_once,
            "sageattention/__init__.py": "raise ImportError('undefined symbol')",
            "flash_attn_interface.py": "def flash_attn_func(q, k, v, **_): return v.float() / 0",
        }
    )
    status, out, _ = command(f"{BENCH} {SHAPE} --plot out.png")
    results = saved("shapes")[0]["results"]
    assert status == 0 and results["sageattn256"]["ms"] > 0
    assert "undefined symbol" in out and "IndexError" in out and "not finite" in out
    assert results["FA3 bf16"]["error"] is None


def test_peers_get_their_own_keywords_and_leave_the_inputs_alone(install):
    install({"sageattention/__init__.py": SAGE})
    install({"comfy_kitchen.py": KITCHEN})
    q, k, v = torch.randn(3, 1, 2, 40, 64)
    before = k.clone()
    results = compare(Capture(q, k, v, sm_scale=0.3), contenders.peers())["results"]
    assert results["SageAttention"]["error"] < 1e-5 and results["comfy-kitchen"]["error"] < 1e-5
    assert torch.equal(k, before)


def test_our_alias_is_not_taken_for_sageattention(install):
    install({"sageattention/__init__.py": "from sageattn256 import sageattn"})
    install({"sageattention/core.py": "from . import *"})
    assert "SageAttention" not in contenders.peers()


@pytest.mark.parametrize("suite", ["shapes", "masks", "router", "backends"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [(lambda q, *_, **__: 1 / 0, "ZeroDivisionError"), (lambda q, *_, **__: q / 0, "not finite")],
)
def test_a_failing_cell_of_ours_fails_the_command(command, monkeypatch, suite, fault, message):
    monkeypatch.setattr(contenders, "sageattn", fault)
    status, _, err = command(f"{BENCH} --shape 1,1,40,64 --suite {suite}")
    assert status == 1 and f"error: {suite}, (1, 1, 40, 64)" in err and message in err
    assert saved(suite)[0]["results"]["torch"]["ms"] > 0


def test_a_model_whose_step_fails_counts_as_a_cell_of_ours():
    rows = [{"model": "Flux", "error": "KeyError: 1"}, {"model": "SDXL", "speedup": 1.1}]
    assert Results({}, {"models": rows}).failed_cells() == ["models, Flux: KeyError: 1"]


def test_a_failing_suite_keeps_its_rows_and_the_other_suites(command, monkeypatch):
    grid = SUITES["grid"]

    def measure(settings):
        yield from grid.measure(settings)
        raise RuntimeError("out of memory")

    monkeypatch.setitem(SUITES, "grid", replace(grid, measure=measure))
    status, out, _ = command(f"{BENCH} {SHAPE} --suite shapes grid router")
    assert status == 1 and "stopped early. RuntimeError: out of memory" in out
    assert [len(saved(suite)) for suite in ("shapes", "grid", "router")] == [1, 1, 1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "too large for a CPU"),
        ("--shape 1,2,0,64", "'1,2,0,64'"),
        ("--shape 1,2,64", "'1,2,64'"),
        ("--shape 1,2,64,512", "got 512"),
        (f"{SHAPE} --json missing/out.json", "'missing' does not exist"),
        (f"{SHAPE} --plot out.txt", "'out.txt' must end in"),
        (f"{SHAPE} --backend fast", "'fast'"),
        (f"{SHAPE} --device cuda:99", "'cuda:99'"),
        (f"{SHAPE} --suite decode", "decode suite takes no --shape"),
        ("--suite decode", "decode suite needs a GPU"),
        ("--suite models", "models suite needs a GPU"),
        ("--suite models --model Flax", "no row matches 'Flax'. The rows are: AuraFlow"),
        (f"{SHAPE} --model Flux*", "shapes suite takes no --model"),
        (f"{SHAPE} --suite overhead --plot out.png", "nothing to plot"),
        ("--replay missing", "missing"),
        ("--replay ..", "'..'"),
        ("--replay notes.json", "cannot read notes.json as a capture"),
        ("--replay notes.json --json notes.json", "would be overwritten"),
    ],
)
def test_bad_input_is_refused_before_anything_is_measured(command, flags, message):
    Path("notes.json").write_text("[1]")
    status, out, err = command(f"bench --device cpu {flags}")
    assert status and message in err and not out
    assert Path("notes.json").read_text() == "[1]"


def test_a_name_that_the_code_page_lacks_is_still_printed(command, monkeypatch):
    Results({"device": "\u663e\u5361"}).save(Path("out.json"))
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    line = [sys.executable, "-m", "sageattn256", "bench", "--load", "out.json"]
    assert subprocess.check_output(line).strip() == rb"device \u663e\u5361"


@pytest.mark.parametrize("text", ["[1]", 100_000 * "["], ids=["list", "deep"])
def test_loading_another_file_names_it(command, text):
    Path("notes.json").write_text(text)
    status, out, err = command("bench --load notes.json")
    assert status and "cannot read notes.json as benchmark results" in err and not out


@pytest.mark.parametrize("flag", ["--device cpu", "--backend reference", "--json other.json"])
def test_loading_refuses_the_flags_of_measuring(command, flag):
    status, _, err = command(f"bench --load out.json {flag}")
    assert status and f"takes no {flag.split()[0]}" in err


@pytest.mark.gpu
def test_on_a_gpu_the_ceiling_and_the_split_are_measured(command):
    assert command("bench --shape 1,8,2048,256 --json out.json")[0] == 0
    ours, split = saved("shapes")[0]["results"]["sageattn256"], saved("split")[0]
    assert ours["error"] < 0.018 and ours["ceiling_share"] is not None
    assert 0 < saved("shapes")[0]["results"]["sageattn256 out=q"]["peak_bytes"] < ours["peak_bytes"]
    assert None not in (split["pre_pass_us"], split["attention_us"])
