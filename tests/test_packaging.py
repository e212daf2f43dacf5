"""The wheel is built from the sdist, as an installer would, and used away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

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
    assert wheel.name.endswith("-py3-none-any.whl")
    assert {name for name in names if ".dist-info/" not in name} == modules | kernels
    assert any(name.endswith("/LICENSE") for name in names)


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
