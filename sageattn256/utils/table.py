"""Text tables that line up in a terminal and paste into Markdown."""

from collections.abc import Iterable, Sequence


def render(headers: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table. Cells are shown by `str`, and None is an empty cell."""
    head, *body = ([_cell(value) for value in row] for row in (headers, *rows))
    widths = [max(map(len, column)) for column in zip(head, *body, strict=True)]
    rule = ["-" * width for width in widths]
    return "\n".join(
        "| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in (head, rule, *body)
    )


def _cell(value: object) -> str:
    return "" if value is None else " ".join(str(value).split()).replace("|", r"\|")
