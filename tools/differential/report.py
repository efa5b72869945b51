"""What a run found, and how much of it reached the index."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from tools.differential.cases import Case

COLUMNS = ["statements", "compared", "searched", "read lists", "batched", "workers", "failed"]
# Below the index's 0.95, by what a quick run's few hundred statements may scatter.
LEAST_RECALL = 0.9

# Takes a failing statement's number and script.
Show = Callable[[int, str], None]


@dataclass
class Outcome:
    """The columns that a statement counts in, its recall by default, and what is wrong with it."""

    facts: list[str] = field(default_factory=lambda: ["statements"])
    recall: float | None = None
    fault: str | None = None


@dataclass
class Report:
    # A run in which a smaller share of statements counts in these columns proves too little.
    least_shares: dict[str, float]
    # These two are by shape, and for "all".
    counts: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    recalls: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    failures: list[str] = field(default_factory=list)

    def add(self, case: Case, outcome: Outcome, show: Show) -> None:
        for shape in {"all", *case.statement.shapes}:
            self.counts[shape].update(outcome.facts + ["failed"] * bool(outcome.fault))
            if outcome.recall is not None:
                self.recalls[shape].append(outcome.recall)
        if outcome.fault:
            self.failures.append(case.script(outcome.fault))
            show(case.number, self.failures[-1])

    def table(self) -> str:
        lines = [f"{'':22}" + "".join(f"{column:>11}" for column in [*COLUMNS, "recall"])]
        for shape in sorted(self.counts, key=lambda shape: (shape == "all", shape)):
            recalls = self.recalls[shape]
            mean = f"{sum(recalls) / len(recalls):.3f}" if recalls else ""
            cells = [*(self.counts[shape][column] for column in COLUMNS), mean]
            lines.append(f"{shape:22}" + "".join(f"{cell:>11}" for cell in cells))
        return "\n".join(lines)

    def shortfalls(self) -> list[str]:
        total, recalls = self.counts["all"], self.recalls["all"]
        found = [
            f'only {total[name]} of {total["statements"]} statements count as "{name}"'
            for name, share in self.least_shares.items()
            if total[name] < share * total["statements"]
        ]
        if sum(recalls) < LEAST_RECALL * len(recalls):
            found.append(f"the mean recall by default is {sum(recalls) / len(recalls):.3f}")
        return found
