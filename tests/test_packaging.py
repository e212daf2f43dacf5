"""The wheel is built from the sdist, as an installer would, and used away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from sageattn256 import __version__
from sageattn256.backends.cuda.variants import variants

ROOT = Path(__file__).parents[1]


def python(*arguments, cwd, **environment):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in ("sageattn256", "csrc", "tests"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    python("-m", "build", "--no-isolation", cwd=source)
    (built,) = source.glob("dist/*.whl")
    return built


def test_one_pure_wheel_carries_every_source_and_nothing_else(wheel):
    modules = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("sageattn256/**/*.py")}
    kernels = {
        f"sageattn256/{path.relative_to(ROOT).as_posix()}" for path in ROOT.glob("csrc/**/*.*")
    }
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert wheel.name == f"sageattn256-{__version__}-py3-none-any.whl"
    assert {name for name in names if ".dist-info/" not in name} == modules | kernels | {
        "sageattn256/py.typed"
    }
    assert any(name.endswith("/LICENSE") for name in names)


def test_the_command_and_the_changelog_give_the_version():
    assert python("-m", "sageattn256", "--version", cwd=ROOT) == f"sageattn256 {__version__}\n"
    assert f"\n## {__version__}\n" in (ROOT / "CHANGELOG.md").read_text("utf-8")


def stand_in(name, version, *requirements):
    """The files of a distribution that has nothing but its metadata."""
    stem = f"{name.replace('-', '_')}-{version}"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += [f"Requires-Dist: {requirement}" for requirement in requirements]
    files = {"METADATA": "\n".join(lines), "WHEEL": "Wheel-Version: 1.0", "RECORD": ""}
    return stem, {f"{stem}.dist-info/{file}": text for file, text in files.items()}


# What builds of torch pin, of the packages that we might ask for.
PINS = {
    "2.7.1+cu128": {},  # too old for us, which is no reason to replace it
    "2.8.0+cu126": {"nvidia-cuda-nvrtc-cu12": "12.6.77", "triton": "3.4.0"},
    "2.10.0+cu128": {"nvidia-cuda-nvrtc-cu12": "12.8.93", "cuda-bindings": "12.9.4"},
    "2.11.0+cu130": {"nvidia-cuda-nvrtc": "13.0.88", "cuda-bindings": "13.0.3", "triton": "3.6.0"},
}
LATEST = {
    "torch": "2.14.1",
    "triton": "3.10.0",
    "triton-windows": "3.10.0",
    "cuda-bindings": "13.5.1",
    "nvidia-cuda-nvrtc": "13.5.0",
}


@pytest.mark.parametrize("torch", PINS)
def test_no_extra_makes_pip_change_torch_or_what_it_pins(wheel, tmp_path, torch):
    home, index = tmp_path / "venv", tmp_path / "index"
    venv.create(home, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": str(home)}))
    installed = PINS[torch] | {
        "filelock": "3.0",
        "numpy": "2.0",
        "safetensors": "0.5",
        "tqdm": "4.0",
    }
    pins = [f"{name}=={version}" for name, version in PINS[torch].items()]
    for _, files in [stand_in("torch", torch, *pins), *(stand_in(*x) for x in installed.items())]:
        for name, text in files.items():
            (site / name).parent.mkdir(exist_ok=True)
            (site / name).write_text(text)
    index.mkdir()
    for stem, files in (stand_in(*x) for x in LATEST.items()):
        with zipfile.ZipFile(index / f"{stem}-py3-none-any.whl", "w") as archive:
            for name, text in files.items():
                archive.writestr(name, text)

    pip = ["-m", "pip", "--isolated", "--python", home, "install", "--quiet", "--dry-run"]
    sources = ["--no-index", "--find-links", index, f"{wheel}[cu13,triton]"]
    report = json.loads(python(*pip, "--report", "-", *sources, cwd=tmp_path, PYTHONPATH=""))
    changed = {each["metadata"]["name"] for each in report["install"]}
    assert "sageattn256" in changed and not changed & {"torch", *installed}


def test_the_installed_wheel_compiles_a_kernel_from_its_own_sources(wheel, tmp_path):
    site, cache = tmp_path / "site", tmp_path / "cache"
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel, cwd=tmp_path)
    where = {"cwd": tmp_path, "PYTHONPATH": str(site), "SAGEATTN256_CACHE": str(cache)}
    locate = "import importlib.util; print(importlib.util.find_spec('sageattn256').origin)"
    found = python("-c", locate, **where)
    assert Path(found.strip()).is_relative_to(site)

    variant = max(map(str, variants("sm_90a")), key=len)  # part of no other name
    out = python("-m", "sageattn256", "compile", "--arch", "sm_90a", "--match", variant, **where)
    assert f"ok   {variant}" in out
    assert any(b"\x7fELF" in path.read_bytes() for path in cache.rglob("*") if path.is_file())
