"""A run's results, as text and as a JSON file."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ..utils.files import replacing
from .contenders import is_ours
from .settings import Row
from .suites import SUITES

FORMAT = "sageattn256-bench"
VERSION = 1


@dataclass
class Results:
    machine: dict[str, str]
    suites: dict[str, list[Row]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # why a suite stopped early

    def heading(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in self.machine.items())

    def report(self, suite: str) -> str:
        parts = [f"## {suite}"]
        if rows := self.suites[suite]:
            parts.append(SUITES[suite].report(rows))
        if suite in self.failures:
            parts.append(f"This suite stopped early. {self.failures[suite]}")
        return "\n\n".join(parts)

    def failed_cells(self) -> list[str]:
        """Where a call of ours raised, or gave values that are not finite. Peers do not count."""
        return [
            f"{suite}, {cell}"
            for suite, rows in self.suites.items()
            for row in rows
            for cell in _failed_cells(row)
        ]

    def save(self, path: Path) -> None:
        text = json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=1)
        with replacing(path) as draft:
            draft.write_text(text + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> "Results":
        """Read saved results. Raises ValueError if the file holds something else."""
        try:
            stored = json.loads(path.read_bytes())
            if not isinstance(stored, dict) or stored.get("format") != FORMAT:
                raise ValueError(f"it lacks format={FORMAT!r}")
            if stored["version"] != VERSION:
                raise ValueError(f"its version is {stored['version']!r}, not {VERSION}")
            results = cls(stored["machine"], stored["suites"], stored["failures"])
            results.heading()
            results.failed_cells()
            for suite in results.suites:  # reporting reads every field
                results.report(suite)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            cause = f"unknown or missing entry {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"cannot read {path} as benchmark results: {cause}") from None
        return results


def _failed_cells(row: Row) -> Iterator[str]:
    if "model" in row and "error" in row:
        yield f"{row['model']}: {row['error']}"
    for name, result in row.get("results", {}).items():
        if is_ours(name) and ("failure" in result or result.get("error", 0) is None):
            yield f"{row['case']}, {name}: {result.get('failure', 'its output is not finite')}"
