"""Compiling through the disk cache, with a source that takes milliseconds."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from sageattn256.runtime import cache, nvrtc

SOURCES = {
    "tiny.cu": b'#include "step.cuh"\n'
    b'extern "C" __global__ void tiny(int* x) { *x = START + kStep; }',
    "step.cuh": b"constexpr int kStep = 1;",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SAGEATTN256_CACHE", str(tmp_path / "cache"))
    cache._warn_once.cache_clear()
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def sources(monkeypatch):
    files = dict(SOURCES)
    monkeypatch.setattr(nvrtc, "sources", lambda: files)
    return files


@pytest.fixture
def compiles(monkeypatch):
    """Grows by one with each run of the real compiler."""
    runs, real = [], nvrtc._compile
    monkeypatch.setattr(nvrtc, "_compile", lambda *job: runs.append(job) or real(*job))
    return runs


def build(name="tiny.cu", target="sm_80", start=0):
    return nvrtc.build(name, target, [f"START={start}"])


def test_the_second_build_reads_the_cubin_and_its_log_from_disk(compiles):
    first = build()
    assert first.cubin.startswith(b"\x7fELF") and "registers" in first.log
    assert build() == first
    assert len(compiles) == 1


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda stored: b"", id="empty"),
        pytest.param(lambda stored: stored[:10], id="ten bytes"),
        pytest.param(lambda stored: stored[:-1], id="one byte short"),
        pytest.param(lambda stored: bytes(len(stored)), id="zeros"),
        pytest.param(lambda stored: stored[:-1] + bytes([stored[-1] ^ 1]), id="one bit"),
    ],
)
def test_a_damaged_file_is_compiled_again_and_mended(folder, compiles, damage):
    good = build()
    (file,) = folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert build().cubin == build().cubin == good.cubin
    assert len(compiles) == 2


def test_an_intact_file_under_another_name_is_not_taken(folder):
    cache.write("one", b"kernel")
    (folder / "one").rename(folder / "other")
    assert cache.read("other") is None


@pytest.mark.parametrize(
    ("file", "old", "new"), [("tiny.cu", b"+", b"-"), ("step.cuh", b"1", b"2")]
)
def test_a_changed_source_or_header_gives_a_new_binary(sources, file, old, new):
    before = build()
    sources[file] = sources[file].replace(old, new)
    assert build().cubin != before.cubin


@pytest.mark.parametrize("change", [{"start": 5}, {"target": "sm_89"}, {"name": "other.cu"}])
def test_a_changed_option_gives_a_new_binary(sources, change):
    sources["other.cu"] = sources["tiny.cu"].replace(b"+", b"-")
    assert build().cubin != build(**change).cubin


def test_options_from_the_environment_are_used_and_kept_apart(monkeypatch):
    usual = build()
    monkeypatch.setenv("SAGEATTN256_NVRTC_OPTIONS", "-lineinfo -w")
    assert len(build().cubin) > len(usual.cubin)
    assert nvrtc.identity().endswith(" -lineinfo -w")  # so its kernels get their own self-check
    monkeypatch.delenv("SAGEATTN256_NVRTC_OPTIONS")
    assert build() == usual


def test_another_compiler_version_compiles_again(monkeypatch, compiles):
    build()
    major, minor = nvrtc.version()
    monkeypatch.setattr(nvrtc, "version", lambda: (major, minor + 1))
    build()
    assert len(compiles) == 2


def test_a_header_in_the_working_folder_is_not_compiled_in(tmp_path, monkeypatch):
    (tmp_path / "step.cuh").write_text("#error the cache's key does not cover this file")
    monkeypatch.chdir(tmp_path)
    assert build().cubin


def assert_builds_and_warns_once(caplog, cause):
    assert build().cubin != build(start=1).cubin
    (warning,) = caplog.messages
    assert cause in warning and "set SAGEATTN256_CACHE" in warning


def test_a_folder_that_cannot_be_made_only_costs_compiles(folder, caplog):
    folder.write_text("a file of the user's")
    assert_builds_and_warns_once(caplog, str(folder))
    assert folder.read_text() == "a file of the user's"


def test_a_read_only_folder_still_serves_what_it_holds(monkeypatch, caplog, compiles):
    def refuse(*arguments, **options):  # root writes whatever a folder's mode says
        raise OSError(errno.EROFS, "Read-only file system")

    build()
    for change in ("write_bytes", "replace", "unlink"):
        monkeypatch.setattr(Path, change, refuse)
    assert_builds_and_warns_once(caplog, "Read-only file system")
    assert len(compiles) == 2


def test_a_full_disk_leaves_no_partial_file(folder, monkeypatch, caplog):
    def fill(path, content, write=Path.write_bytes):
        write(path, content[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill)
    assert_builds_and_warns_once(caplog, "No space left on device")
    assert not list(folder.iterdir())


@pytest.mark.parametrize("chosen", ["", "~/kernels"])
def test_no_home_directory_only_costs_compiles(tmp_path, monkeypatch, caplog, chosen):
    monkeypatch.setenv("SAGEATTN256_CACHE", chosen)
    for name in ("HOME", "USERPROFILE", "HOMEPATH", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    if sys.platform != "win32":
        monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    assert_builds_and_warns_once(caplog, "no-home-directory")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("chosen", "xdg", "expected"),
    [
        ("", "", "/home/ada/.cache/sageattn256"),
        ("", "/fast", "/fast/sageattn256"),
        ("~/kernels", "/fast", "/home/ada/kernels"),
    ],
)
def test_the_environment_names_the_folder(monkeypatch, chosen, xdg, expected):
    monkeypatch.setenv("USERPROFILE" if sys.platform == "win32" else "HOME", "/home/ada")
    monkeypatch.setenv("XDG_CACHE_HOME", xdg)
    monkeypatch.setenv("SAGEATTN256_CACHE", chosen)
    assert cache.directory() == Path(expected)


def test_a_file_that_another_process_is_reading_gives_no_warning(folder, caplog):
    cache.write("key", b"first")
    with open(folder / "key", "rb"):  # so that Windows refuses to replace it
        cache.write("key", b"first")
        cache.write("key", b"second")
    assert cache.read("key") == (b"first" if sys.platform == "win32" else b"second")
    assert not caplog.messages and [file.name for file in folder.iterdir()] == ["key"]


RACER = f"""
from sageattn256.runtime import cache, nvrtc

nvrtc.sources = lambda: {SOURCES!r}
print("ready", flush=True)
input()
cubin = nvrtc.build("tiny.cu", "sm_80", ["START=0"]).cubin
for key in map(str, range(200)):  # one store each would seldom collide
    cache.write(key, cubin)
    assert cache.read(key) in (cubin, None)  # Windows denies a read during a replacement
print(cubin.hex())
"""


def test_two_processes_compile_and_store_one_kernel_at_once(folder, compiles, request):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command, root = [sys.executable, "-c", RACER], request.config.rootpath
    racers = [subprocess.Popen(command, cwd=root, text=True, **pipes) for _ in range(2)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        os.write(racer.stdin.fileno(), b"\n")
    for out, err in [racer.communicate(timeout=120) for racer in racers]:
        assert out.strip() == build().cubin.hex(), err
        assert "cannot write" not in err
    assert {cache.read(str(key)) for key in range(200)} == {build().cubin}
    assert not compiles and len(list(folder.iterdir())) == 201


def test_a_compile_error_shows_the_log_and_stores_nothing(sources, folder):
    sources["step.cuh"] = b"\nconstexpr int kStep = misspelt;"
    shown = r'(?s)tiny\.cu .*-arch=sm_80.*step\.cuh\(2\).*"misspelt" is undefined'
    with pytest.raises(nvrtc.CompileError, match=shown):
        build()
    assert not folder.exists()


def test_spills_are_read_from_the_real_log_and_survive_the_cache(sources):
    sources["crowded.cu"] = b"""
        extern "C" __global__ __maxnreg__(32) void crowded(volatile int* x) {
          int held[64];
          _Pragma("unroll") for (int i = 0; i < 64; ++i) held[i] = x[i];
          _Pragma("unroll") for (int i = 0; i < 64; ++i) x[i] = held[63 - i];
        }"""
    assert build().spilled_bytes == 0
    assert build("crowded.cu").spilled_bytes == build("crowded.cu").spilled_bytes > 0
