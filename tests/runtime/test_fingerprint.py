"""Stored self-checks, calibrations and timings end with a change to the kernels, and only then."""

import ast
import importlib.util
import shutil
from pathlib import Path

import pytest

import sageattn256
from sageattn256.runtime import fingerprint, nvrtc

PACKAGE = Path(sageattn256.__file__).parent
# What the kernels' code imports, though no kernel depends on it.
BYSTANDERS = (
    "backends.selfcheck",
    "errors",
    "runtime.cache",
    "runtime.fingerprint",
    "runtime.libnvrtc",
    "utils",
)


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy to edit, whose fingerprint is taken anew each time."""
    copy = shutil.copytree(PACKAGE, tmp_path / "copy", ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setattr(fingerprint, "_PACKAGE", copy)
    for name in ("sources", "code"):
        monkeypatch.setattr(fingerprint, name, getattr(fingerprint, name).__wrapped__)
    return copy


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("backends/cuda/launcher.py", True),
        ("backends/triton/attention.py", True),
        ("core/recipe.py", True),
        ("runtime/nvrtc.py", True),
        ("backends/reference/forward.py", False),
        ("core/accuracy.py", False),
        ("runtime/cache.py", False),
        ("cli/main.py", False),
    ],
)
def test_an_edit_counts_if_it_can_change_a_kernel(package, name, counts):
    before = fingerprint.sources()
    (package / name).write_bytes((package / name).read_bytes() + b"\n")
    assert (fingerprint.sources() != before) == counts


def test_an_edit_in_csrc_counts(package, monkeypatch):
    before, sources = fingerprint.sources(), nvrtc.sources()
    monkeypatch.setattr(nvrtc, "sources", lambda: sources | {"params.cuh": b""})
    assert fingerprint.sources() != before


@pytest.mark.parametrize("name", ["backends/triton", "core/recipe.py"])
def test_a_moved_path_raises(package, name):
    (package / name).rename(package / "moved")
    with pytest.raises(FileNotFoundError, match=Path(name).name):
        fingerprint.sources()


def imported(path):
    """The package's modules that a file imports, as dotted names below the package."""
    package = ".".join(path.parent.relative_to(PACKAGE.parent).parts)
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{alias.name}".partition(".")[2] for alias in node.names)


def test_what_the_covered_code_imports_is_covered_too():
    covered = [name.removesuffix(".py").replace("/", ".") for name in fingerprint.KERNEL_CODE]
    known = tuple(f"{name}." for name in (*covered, *BYSTANDERS))
    paths = [path for name in fingerprint.KERNEL_CODE for path in fingerprint.modules(name)]
    names = {name for path in paths for name in imported(path)}
    assert "core.problem.Problem" in names
    assert not [name for name in names if not f"{name}.".startswith(known)]
