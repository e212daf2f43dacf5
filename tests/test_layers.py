"""Imports point down the table in docs/architecture.md."""

import ast
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "sageattn256"


def layers():
    """Each top-level module's row of the table, counted from the top."""
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    section = page.partition("\n## The package\n")[2].partition("\n## ")[0]
    rows = [line for line in section.splitlines() if line.startswith("|")]
    return {
        name: number
        for number, row in enumerate(rows)
        for name in re.findall(r"`(\w+)(?:/|\.py)`", row)
    }


def imports(path):
    """The line and top-level module of each import from the package, inside functions too."""
    package = ".".join(path.parent.relative_to(ROOT).parts)
    modules = top_level_modules()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{source}.{alias.name}" for alias in node.names]
        else:
            continue
        for first, second, *_ in (f"{name}.__init__".split(".") for name in names):
            if first == PACKAGE.name:
                yield node.lineno, second if second in modules else "__init__"


def top_level_modules():
    return {owner(path) for path in PACKAGE.rglob("*.py")}


def owner(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def test_the_table_lists_every_module_and_no_other():
    assert set(layers()) == top_level_modules()


def test_a_row_has_one_folder_and_few_modules_are_loose():
    folders = [row for name, row in layers().items() if (PACKAGE / name).is_dir()]
    assert len(folders) == len(set(folders))
    assert len(list(PACKAGE.glob("[!_]*.py"))) <= 5


def test_no_import_points_up():
    row = layers()
    found = [(path, *each) for path in PACKAGE.rglob("*.py") for each in imports(path)]
    assert {"backends", "core"} <= {name for path, _, name in found if owner(path) == "ops"}
    upward = [
        f"{path.relative_to(ROOT)}:{line} imports {name}"
        for path, line, name in found
        if row[name] < row[owner(path)]
    ]
    assert not upward


def test_private_names_of_torch_are_used_in_one_module():
    private = re.compile(
        r"\b(torch|forward_ad)(\.\w+)*\._[a-zA-Z]|from torch\S* import.* _[a-zA-Z]"
    )
    users = [path.name for path in PACKAGE.rglob("*.py") if private.search(path.read_text("utf-8"))]
    assert users == ["torch_private.py"]


def test_importing_the_package_loads_no_command_and_no_benchmark():
    command = [sys.executable, "-c", "import sys, sageattn256; print(*sys.modules)"]
    loaded = subprocess.check_output(command, cwd=ROOT, text=True).split()
    assert "sageattn256.ops" in loaded
    assert not {"sageattn256.bench", "sageattn256.cli"} & set(loaded)
