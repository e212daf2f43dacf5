"""Real launches. Each costs several seconds, so each shows several things."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from sageattn256 import enable
from sageattn256.cli import flash_attn_alias
from sageattn256.cli import run as run_command

ROOT = Path(__file__).parents[2]
RUN = "-m", "sageattn256", "run"
ATTEND = """
import os, sys, torch
from torch.nn.functional import scaled_dot_product_attention

def attend(*_, **options):
    scaled_dot_product_attention(*torch.randn(3, 1, 2, 100, 64, **options))
"""


@pytest.fixture
def launch(tmp_path):
    """Starts Python with these arguments, where app/host.py has this text."""

    def start(text, *arguments, path=ROOT):
        (tmp_path / "app").mkdir()
        (tmp_path / "app/host.py").write_text(ATTEND + textwrap.dedent(text), encoding="utf-8")
        known = [str(path), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(known)}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, *map(str, arguments)]
        return subprocess.Popen(command, cwd=tmp_path, env=environment, **pipes)

    return start


def ended(process):
    """Its status, its output, and its errors, which must hold one report."""
    out, errors = process.communicate(timeout=300)
    assert errors.count("sageattn256:\n") + errors.count("sageattn256, on rank") == 1, errors
    return process.returncode, out, errors


def test_a_script_runs_as_under_python(launch, tmp_path):
    text = """
        import pickle, threading
        def late():
            threading.main_thread().join()
            pickle.loads(pickle.dumps(attend))()
        threading.Thread(target=late).start()
        attend(requires_grad=True)
        print([__name__, __file__, __spec__, sys.path[0], sys.argv])
        sys.exit(3)
    """
    own = ["--help", "--", "-m", "--always", "two words", "--version"]
    status, out, errors = ended(launch(text, *RUN, "--always", "app/host.py", *own))
    script = tmp_path / "app/host.py"
    assert out.strip() == str(
        ["__main__", str(script), None, str(script.parent), ["app/host.py", *own]]
    )
    assert status == 3
    assert "1 quantized, 1 exact" in errors and "--train quantizes" in errors


def test_a_module_keeps_its_error_and_the_report_says_why_nothing_was_quantized(launch):
    text = """
        attend()
        print(__name__, __package__, os.path.basename(sys.argv[0]), *sys.argv[1:])
        open("missing")
    """
    status, out, errors = ended(launch(text, *RUN, "-m", "app.host", "-x"))
    assert (status, out) == (1, "__main__ app host.py -x\n")
    assert 'open("missing")' in errors and "FileNotFoundError" in errors
    assert "Nothing was quantized: not on an NVIDIA GPU.\n--always" in errors


@pytest.mark.skipif(os.name == "nt", reason="Ctrl-C would reach the whole console")
def test_ctrl_c_is_the_programs(launch):
    text = """
        import signal, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        print("ready", flush=True)
        time.sleep(200)
    """
    process = launch(text, *RUN, "app/host.py")
    assert process.stdout.readline() == "ready\n"
    process.send_signal(signal.SIGINT)
    status, _, errors = ended(process)
    assert status == -signal.SIGINT
    assert "KeyboardInterrupt" in errors and "no attention call arrived" in errors


def test_workers_are_quantized_and_flash_attention_is_found_in_every_way(launch, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/flash_attn_interface.py").touch()
    text = """
        import importlib.metadata, importlib.util, multiprocessing
        import flash_attn
        from flash_attn.bert_padding import pad_input
        from flash_attn.flash_attn_interface import _flash_attn_forward, flash_attn_func

        def work():
            attend()
            flash_attn_func(*torch.randn(3, 1, 100, 2, 64))

        if __name__ == "__main__":
            torch.set_num_threads(1)
            assert importlib.util.find_spec("flash_attn")
            assert not importlib.util.find_spec("flash_attn_interface")
            assert importlib.metadata.version("flash-attn") == flash_attn.__version__ == "2.8.2"
            assert "flash_attn" in importlib.metadata.packages_distributions()
            assert flash_attn.flash_attn_interface.flash_attn_gpu  # as xformers imports it
            work()
            for method in {"spawn", "fork"} & set(multiprocessing.get_all_start_methods()):
                multiprocessing.get_context(method).Process(target=work).start()
            _flash_attn_forward()
    """
    flags = "--always", "--flash-attn", "--pv-dtype", "fp16"
    process = launch(text, ROOT, "run", *flags, "app/host.py", path=tmp_path / "site")
    _, _, errors = ended(process)
    assert "calls FlashAttention's _flash_attn_forward" in errors
    assert f"{4 if os.name == 'nt' else 6} quantized, 0 exact" in errors
    assert "int8/fp16" in errors and "int8/int8" not in errors


@pytest.mark.skipif(os.name == "nt", reason="Windows builds of torch lack torchrun's libuv store")
def test_torchrun_gives_one_report(launch):
    text = """
        torch.distributed.init_process_group("gloo")
        quantized = torch.tensor(int(scaled_dot_product_attention.__module__ != "torch._C._nn"))
        torch.distributed.all_reduce(quantized)
        torch.distributed.destroy_process_group()
        attend()
        assert quantized == 2
    """
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"
    where = "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    flags = "--always", "--max-error", "0.05"
    status, _, errors = ended(launch(text, *launcher, *where, *RUN, *flags, "app/host.py"))
    assert status == 0
    assert "on rank 0:\nAttention calls: 1 quantized" in errors


def test_accelerate_launches_it(launch):
    pytest.importorskip("accelerate")
    launcher = "-m", "accelerate.commands.launch", "--cpu", "--num_processes=1"
    text = "attend(requires_grad=True); print(*sys.argv[1:])"
    flags = "--always", "--train", "app/host.py", "--mixed_precision", "bf16"
    status, out, errors = ended(launch(text, *launcher, *RUN, *flags))
    assert (status, out) == (0, "--mixed_precision bf16\n")
    assert "1 quantized" in errors


@pytest.mark.gpu
def test_a_program_can_still_choose_its_gpus(launch):
    text = 'os.environ["CUDA_VISIBLE_DEVICES"] = "-1"; print(torch.cuda.is_available())'
    assert ended(launch(text, *RUN, "app/host.py"))[:2] == (0, "False\n")


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("run", "name a script"),
        ("run missing.py", "'missing.py' is no file"),
        ("run --density 2 -m host", "got 2.0"),
        ("run --pv-dtype fp4 -m host", "'fp4'"),
        ("run --train --max-error 0.03 -m host", "max_error=0.03"),
        ("run --dense-tokens 5 -m host", "got '5'"),
        ("run --dense-tokens=-5: -m host", r"slice(-5, None, None) needs a density"),
    ],
)
def test_a_bad_command_line_starts_nothing(command, line, shown):
    status, _, errors = command(line)
    assert status == 2 and shown in errors


def test_the_report_names_a_library_that_took_the_calls(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "flash_attn", flash_attn_alias)
    with enable() as enabled:
        for served in (False, True):
            run_command._report(enabled.stats, tmp_path, None, served)
            assert ("pass --flash-attn" in capsys.readouterr().err) != served


def test_padding_is_taken_out_and_put_back():
    states, keep = torch.randn(2, 3, 4), torch.tensor([[1, 0, 1], [0, 0, 1]])
    packed, places, starts, longest, used = flash_attn_alias.unpad_input(states, keep)
    assert (starts.tolist(), longest, used.tolist()) == ([0, 2, 3], 2, [2, 1])
    assert starts.dtype == torch.int32
    assert torch.equal(packed, flash_attn_alias.index_first_axis(states.flatten(0, 1), places))
    assert torch.equal(flash_attn_alias.pad_input(packed, places, 2, 3), states * keep[..., None])
