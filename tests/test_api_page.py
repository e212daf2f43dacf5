import re
from pathlib import Path

import sageattn256


def test_the_api_page_lists_what_the_package_exports():
    page = (Path(__file__).parents[1] / "docs/api.md").read_text(encoding="utf-8")
    table = page.partition("## What is public")[2].partition("imported from their modules")[0]
    first_cells = " ".join(line.split("|")[1] for line in table.splitlines() if line[:1] == "|")
    exported = {re.sub(r"(?<=_pv_).*", "*", name) for name in sageattn256.__all__}
    assert set(re.findall(r"`(.+?)`", first_cells)) == exported
