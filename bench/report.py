"""Prints results as Markdown tables, each figure beside its target, and keeps them as JSON."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

Row = Mapping[str, object]


@dataclass(frozen=True)
class Target:
    """A figure, and the bounds that it is meant to be within."""

    value: float
    at_least: float | None = None
    at_most: float | None = None
    unit: str = "x"

    @property
    def met(self) -> bool:
        above = self.at_least is None or self.value >= self.at_least
        return above and (self.at_most is None or self.value <= self.at_most)

    def __str__(self) -> str:
        bounds = [(">=", self.at_least), ("<=", self.at_most)]
        wanted = ", ".join(f"{sign} {bound:g}" for sign, bound in bounds if bound is not None)
        figure = f"{self.value:.2f}x" if self.unit == "x" else cell(self.value) + self.unit
        return f"{figure} ({wanted}: {'met' if self.met else 'MISSED'})"


def recall_target(recall: float, at_least: float = 0.95, at_most: float | None = None) -> Target:
    return Target(recall, at_least, at_most, unit="")


def cell(value: object) -> str:
    """Format a figure to about three digits, and four for a fraction such as recall."""
    if isinstance(value, bool):
        return "yes" if value else "NO"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float) and value and math.isfinite(value):
        decimals = 4 if value < 1 else max(0, 2 - int(math.log10(value)))
        return f"{value:,.{decimals}f}"
    return "" if value is None else str(value)


def markdown(rows: Sequence[Row]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [
        columns,
        ["---"] * len(columns),
        *([cell(row.get(c)) for c in columns] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


class Report:
    """One section's tables, saved as NAME.md and NAME.json as they come."""

    def __init__(self, path: Path, context: Row) -> None:
        self.path = path
        self.context = context
        self.tables: dict[str, Sequence[Row]] = {}

    def table(self, title: str, rows: Sequence[Row]) -> None:
        self.tables[title] = rows
        parts = [f"### {name}\n\n{markdown(table)}\n\n" for name, table in self.tables.items()]
        print(parts[-1], end="", flush=True)
        self.path.with_suffix(".md").write_text("".join(parts))
        saved = {"context": self.context, "tables": self.tables}
        self.path.with_suffix(".json").write_text(json.dumps(saved, indent=1, default=asdict))
