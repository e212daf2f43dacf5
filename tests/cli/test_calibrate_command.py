"""`calibrate`, and what `doctor` says of it. The CPU passes for a GPU, with scripted times."""

from types import SimpleNamespace

import pytest
import torch
from support import coin, emptied, qkv

from sageattn256 import SelfCheckError, backends, sageattn
from sageattn256.backends import cuda, reference, selfcheck
from sageattn256.backends.cuda import calibration
from sageattn256.backends.cuda.configuration import candidates
from sageattn256.bench.shapes import Shape
from sageattn256.cli import calibrate
from sageattn256.cli.compile import BuildResult
from sageattn256.cli.doctor import in_force
from sageattn256.core.architectures import ARCHITECTURES
from sageattn256.core.recipe import LINEAR, Precision
from sageattn256.ops import checks, forward
from sageattn256.ops.arguments import Arguments
from sageattn256.runtime import fingerprint

CPU = torch.device("cpu")
CALIBRATE = "calibrate --device cpu --head-dim 64 --softmax exact"
OWN, SECOND, THIRD, FOURTH, *_ = candidates(ARCHITECTURES[8, 9], 64)


@pytest.fixture(autouse=True)
def empty_store(monkeypatch, tmp_path):
    monkeypatch.setenv("SAGEATTN256_CACHE", str(tmp_path / "cache"))
    calibration.stored.cache_clear()
    yield
    calibration.stored.cache_clear()


@pytest.fixture
def card(monkeypatch):
    """`ms` has the times that differ from 1. `refused` fail the self-check, `wrong` only later."""
    card = SimpleNamespace(ms={}, refused=(), wrong=(), capability=(8, 9), timed=[])

    def checked_plan(problem, variant):
        if variant.config in card.refused:
            raise SelfCheckError("it failed its self-check")
        sound = reference.prepare(problem, variant.precision)
        return (lambda tensors: None) if variant.config in card.wrong else sound

    def surviving(calls, *_):
        card.timed = list(calls)
        ms = {str(config): time for config, time in card.ms.items()}
        return {name: ms.get(name, 1.0) for name in calls}, {}

    monkeypatch.setattr(backends, "select", lambda *_: ("mma", Precision()))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: card.capability)
    monkeypatch.setattr(fingerprint, "gpu", lambda _: "RTX 4090")
    monkeypatch.setattr(calibration, "_is_gpu", lambda _: True)
    monkeypatch.setattr(cuda, "checked_plan", checked_plan)
    monkeypatch.setattr(calibrate, "surviving", surviving)
    monkeypatch.setattr(calibrate, "build_all", lambda variants, _: [BuildResult()] * len(variants))
    monkeypatch.setattr(calibrate, "SHAPES", {d: Shape(1, 1, 70, d) for d in calibrate.SHAPES})
    return card


def in_use(name="mma", mask=None, precision=Precision()):  # noqa: B008
    calibration.stored.cache_clear()
    problem = checks.problem_of(Arguments(*qkv(), mask))
    return cuda.variant_in_force(name, problem, precision).config


def test_the_fastest_is_kept_for_the_calls_that_were_timed(command, card):
    card.ms, masked = {SECOND: 0.9, THIRD: 0.8}, in_use(mask=coin(333))
    status, out, err = command(CALIBRATE)
    (kept,) = (line for line in out.splitlines() if line.startswith("|") and "kept" in line)
    assert status == 0 and "RTX 4090" in out and "head_dim 64" in err
    assert f"| {THIRD} " in kept and "1.25x" in kept
    assert in_use() == THIRD
    assert in_use("mma:sm_89") == OWN and in_use(mask=coin(333)) == masked != THIRD
    assert in_use(precision=Precision(pv="fp16")) != THIRD
    assert in_use(precision=LINEAR) != THIRD


def test_each_softmax_keeps_its_own_fastest(command, card, monkeypatch):
    checked_plan = cuda.checked_plan

    def favouring(problem, variant):
        card.ms = {THIRD if variant.precision == LINEAR else SECOND: 0.5}
        return checked_plan(problem, variant)

    monkeypatch.setattr(cuda, "checked_plan", favouring)
    status, out, _ = command("calibrate --device cpu --head-dim 64")
    assert status == 0 and "exact softmax" in out and "linear softmax" in out
    assert (in_use(), in_use(precision=LINEAR)) == (SECOND, THIRD)
    assert "64 (linear)" in command("calibrate --device cpu --softmax linear --reset")[1]
    assert list(calibration.stored(CPU)) == [(64, "exact")]


def test_a_gain_within_the_noise_changes_nothing(command, card):
    card.ms = {SECOND: 0.99}
    assert command(CALIBRATE)[0] == 0 and in_use() == OWN


def test_a_wrong_configuration_is_never_kept_however_fast(command, card):
    card.ms, card.refused, card.wrong = {SECOND: 0.1, THIRD: 0.1, FOURTH: 0.9}, [SECOND], [THIRD]
    status, out, _ = command(CALIBRATE)
    assert status == 1 and "failed its self-check" in out and "wrong result" in out
    assert in_use() == FOURTH


def test_only_what_fits_the_shared_memory_is_tried(command, card):
    card.capability = (7, 5)
    assert command("calibrate --device cpu --head-dim 256")[0] == 0
    assert len(card.timed) > 2 and not [name for name in card.timed if "x64" in name]
    assert all(name.endswith("t") for name in card.timed[1:])


def test_one_width_is_calibrated_or_reset_without_the_others(command, card):
    card.ms = {THIRD: 0.5}
    command(CALIBRATE), command(CALIBRATE.replace("64", "128"))
    assert in_use() == THIRD and list(calibration.stored(CPU)) == [(64, "exact"), (128, "exact")]
    assert command(f"{CALIBRATE} --reset")[0] == 0
    assert in_use() == OWN and list(calibration.stored(CPU)) == [(128, "exact")]


@pytest.mark.parametrize("change", ["gpu", "sources", "damage"])
def test_a_calibration_is_dropped_when_it_no_longer_holds(card, monkeypatch, tmp_path, change):
    calibration.store(CPU, {(64, "exact"): THIRD})
    if change == "damage":
        (path,) = (tmp_path / "cache").iterdir()
        path.write_bytes(path.read_bytes().replace(b"64", b"65"))
    else:
        monkeypatch.setattr(fingerprint, change, lambda *_: "another")
    assert in_use() == OWN


def test_a_cache_that_cannot_be_written_is_reported_before_any_work(command, card, tmp_path):
    (tmp_path / "cache").touch()
    status, _, err = command(CALIBRATE)
    assert status == 1 and "SAGEATTN256_CACHE" in err and not card.timed


def test_a_cpu_has_nothing_to_calibrate(command):
    status, _, err = command(CALIBRATE)
    assert status == 1 and "nothing to calibrate" in err


def test_the_doctor_shows_what_is_in_force(card, monkeypatch):
    verdicts = [selfcheck.Verdict("one", None), selfcheck.Verdict("two", "it is wrong")]
    monkeypatch.setattr(selfcheck, "stored", lambda _: verdicts)
    assert "calibrate" in {f.subject: f for f in in_force.findings(CPU)}["calibration"].hint
    calibration.store(CPU, {(64, "exact"): THIRD})
    found = {finding.subject: finding for finding in in_force.findings(CPU)}
    assert f"{THIRD} at head_dim 64" in found["configurations"].text
    assert "at head_dim 64" in found["linear softmax"].text
    assert f"{THIRD} at head_dim 64" not in found["linear softmax"].text
    assert found["calibration"].text.endswith("head_dim 64 (exact)") and "routing" in found
    assert found["self-checks"].text == "1 passed" and found["two"].is_problem


@pytest.mark.gpu
@pytest.mark.parametrize("softmax", ["exact", "linear"])
def test_every_candidate_passes_on_this_gpu_and_the_kept_one_serves(command, monkeypatch, softmax):
    monkeypatch.setattr(forward, "_prepared", emptied(forward._prepared))
    status, out, _ = command(f"calibrate --head-dim 64 --softmax {softmax}")
    assert status == 0, out
    q, k, v = (x.cuda() for x in qkv())
    problem = checks.problem_of(Arguments(q, k, v))
    config = cuda.variant_in_force("mma", problem, Precision(softmax=softmax)).config
    assert [line for line in out.splitlines() if f"| {config} " in line and "kept" in line]
    assert sageattn(q, k, v, backend="mma", softmax=softmax).isfinite().all()
