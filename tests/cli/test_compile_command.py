from types import SimpleNamespace

import pytest

from sageattn256.backends.cuda.variants import Variant, variants
from sageattn256.core.architectures import TARGETS
from sageattn256.core.recipe import LINEAR
from sageattn256.runtime import nvrtc


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SAGEATTN256_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def attention_only(monkeypatch):
    monkeypatch.setattr("sageattn256.cli.compile.of_target", variants)


def test_the_selection_and_backward_kernels_are_built_too(command, monkeypatch):
    monkeypatch.setattr(nvrtc, "build", lambda *job: nvrtc.Binary(b"cubin", ""))
    status, out, _ = command("compile --arch sm_89 --default-only --match d128 --jobs 1")
    assert status == 0 and "ok   sm_89 mma d128" in out and "ok   sm_89 select d128" in out
    assert " backward " in out


def test_default_only_and_skip_default_share_out_the_variants(command, monkeypatch):
    monkeypatch.setattr(nvrtc, "build", lambda *job: nvrtc.Binary(b"cubin", ""))
    every, default, other = (
        command(f"compile --arch sm_86 --jobs 1 {flag}")[1].splitlines()[1:-1]
        for flag in ("", "--default-only", "--skip-default")
    )
    assert default and other and sorted(default + other) == sorted(every)


def test_several_processes_fill_the_cache(command, monkeypatch, cache):
    monkeypatch.setattr("sageattn256.cli.compile.of_target", lambda arch: variants(arch)[:1])
    status, out, _ = command("compile --arch sm_80 sm_90a --jobs 2")
    assert status == 0 and "2 built and 0 failed" in out
    assert len([path for path in cache.rglob("*") if path.is_file()]) == 2


@pytest.mark.usefixtures("attention_only")
def test_a_compile_error_is_shown_and_the_rest_is_still_built(command, monkeypatch):
    first, *rest = variants("sm_80")

    def build(variant):
        if variant == first:
            raise nvrtc.CompileError("expected a semicolon")
        return SimpleNamespace(spilled_bytes=0)

    monkeypatch.setattr(Variant, "build", build)
    status, out, _ = command("compile --arch sm_80 --jobs 1")
    assert status == 1 and f"FAIL {first}\nexpected a semicolon" in out
    assert f"{len(rest)} built and 1 failed" in out
    assert out.endswith(f" s\n  {first}: does not compile\n")


def test_what_an_old_nvrtc_cannot_build_is_skipped_unless_that_is_all(command, monkeypatch, cache):
    monkeypatch.setattr(nvrtc, "version", lambda: (12, 6))
    monkeypatch.setattr(nvrtc, "_compile", lambda *job: nvrtc.Binary(b"cubin", ""))
    monkeypatch.setattr("sageattn256.cli.compile.of_target", lambda arch: variants(arch)[:1])
    status, out, _ = command("compile --arch sm_86 sm_120 --jobs 1")
    assert status == 0 and "1 built and 0 failed" in out
    assert "Skipped 1: sm_120 needs NVRTC 12.8, and this is 12.6" in out
    status, _, err = command("compile --arch sm_120 --jobs 1")
    assert status == 1 and "needs NVRTC 12.8" in err


@pytest.mark.usefixtures("attention_only")
def test_spills_fail_only_on_request_and_only_in_default_variants(command, monkeypatch):
    monkeypatch.setattr(Variant, "build", lambda variant: SimpleNamespace(spilled_bytes=16))
    defaults = [variant for variant in variants("sm_90a") if variant.default]
    status, out, _ = command("compile --arch sm_90a --jobs 1 --default-only")
    assert status == 0 and out.count("spills 16 bytes") == len(defaults)
    status, out, _ = command("compile --arch sm_90a --jobs 1 --fail-on-spills")
    assert status == 1 and out.count("FAIL") == len(defaults)
    assert out.endswith("".join(f"  {variant}: spills 16 bytes\n" for variant in defaults))


@pytest.mark.parametrize("target", TARGETS)
def test_the_plain_linear_variants_are_held_to_no_spills(target):
    linear = [variant for variant in variants(target) if variant.precision == LINEAR]
    held = [variant for variant in linear if variant.default]
    assert {(v.backend, v.head_dim) for v in held} == {(v.backend, v.head_dim) for v in linear}
    assert {v.head_dim for v in held} == {64, 128, 256}
    assert {str(variant).partition(" bfloat16")[2] for variant in held} == {"", " pools"}
    assert held != linear


@pytest.mark.parametrize(
    ("flags", "message"),
    [("", "Give --arch"), ("--arch sm_61", "'sm_61'"), ("--arch all --match zzz", "'zzz'")],
)
def test_bad_input_gets_a_message(command, monkeypatch, flags, message):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    status, _, err = command(f"compile {flags}")
    assert status and message in err
