import ast
import inspect
import re
from pathlib import Path

import pytest

import sageattn256

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/api.md").read_text(encoding="utf-8")


def test_the_page_lists_what_the_package_exports():
    table = PAGE.partition("## What is public")[2].partition("imported from their modules")[0]
    first_cells = " ".join(line.split("|")[1] for line in table.splitlines() if line[:1] == "|")
    exported = {re.sub(r"(?<=_pv_).*", "*", name) for name in sageattn256.__all__}
    assert set(re.findall(r"`(.+?)`", first_cells)) == exported


def test_the_nodes_the_alias_and_the_examples_import_only_public_names():
    public = re.findall(r"`([\w.]+)`", PAGE.partition("## What is public")[2].partition("\n## ")[0])
    imported = {
        f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
        for path in (ROOT / "examples").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    ours = {name.partition(".")[2] for name in imported if name.startswith("sageattn256.")}
    ours = {re.sub(r"(?<=^integrations.sageattention)\..*", "", name) for name in ours}
    assert "integrations.sageattention" in ours and ours <= {*public, *sageattn256.__all__}


@pytest.mark.parametrize(
    "name",
    ["sageattn", "sageattn_varlen", "scaled_dot_product_attention", "patch_diffusers", "enable"],
)
def test_a_signature_on_the_page_is_the_functions(name):
    shown = PAGE.partition(f"## {name}\n\n```python\n{name}(")[2].partition(")\n```")[0]
    functions = eval(f"lambda {' '.join(shown.split())}: None"), getattr(sageattn256, name)
    documented, real = (
        [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
        for function in functions
    )
    assert documented == real
