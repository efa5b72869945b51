"""The statements of a run, and the script that shows one of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from random import Random

from tools.differential.queries import QUERIES, WRAPPERS
from tools.differential.schemas import STATISTICS, Schema, draw_schema, preamble
from tools.differential.searches import SEARCHES
from tools.differential.session import Session
from tools.differential.statements import ACCURACIES, DELIVERIES, Statement, draw_statement

SHAPES = [*ACCURACIES, *SEARCHES.makers, *QUERIES.makers, *WRAPPERS.makers, *DELIVERIES.makers]


@dataclass(frozen=True)
class Plan:
    """Which statements to generate."""

    count: int
    seed: int = 0
    per_schema: int = 200
    skipped: frozenset[str] = frozenset()
    # If any are given, each statement has one of these shapes.
    wanted: frozenset[str] = frozenset()
    # If any are given, only the statements with these numbers, counted from 1.
    numbers: frozenset[int] = frozenset()
    # For timing: tables of this size, and statements that change no setting.
    rows: int | None = None


@dataclass(frozen=True)
class Case:
    seed: int
    number: int
    schema: Schema
    statement: Statement
    is_timed: bool

    def script(self, fault: str) -> str:
        """SQL for a scratch database, which runs the statement with the index and without."""
        statement = self.statement
        heading = f"Seed {self.seed}, statement {self.number}: {fault}"
        parts = [
            "".join(f"-- {line}\n" for line in heading.splitlines()),
            f"-- Shapes: {', '.join(statement.shapes)}\n",
            *(f"{command};\n" for command in preamble(self.schema) + self.schema.script),
        ]
        if statement.rival:
            parts.append(f"\n-- First, in another session: BEGIN; {statement.rival};\n")
        timed = statement.tested("batchivf.enable_scan = off")
        without = timed if self.is_timed else statement.reference()
        for title, commands in ("With", statement.tested()), ("Without", without):
            parts += [f"\n-- {title} the index\n", *(f"{command};\n" for command in commands)]
        return "".join(parts)


def cases(session: Session, plan: Plan) -> Iterator[Case]:
    """Yield the plan's statements, each while its schema is in the database."""
    pgvector = session.cluster.server.has_extension("vector")
    created = None
    for number in sorted(n - 1 for n in plan.numbers) or range(plan.count):
        first = number - number % plan.per_schema
        if first != created:
            turn = STATISTICS[number // plan.per_schema % len(STATISTICS)] if plan.rows else None
            schema = draw_schema(Random(f"schema {plan.seed} {first}"), pgvector, plan.rows, turn)
            session.create(schema)
            created = first
        rng = Random(f"statement {plan.seed} {number}")
        for attempt in count():
            statement = draw_statement(rng, schema, plan.skipped, tuned=not plan.rows)
            if not plan.wanted or plan.wanted.intersection(statement.shapes):
                break
            if attempt > 10000:
                raise ValueError(f"no statement has any of the shapes {sorted(plan.wanted)}")
        yield Case(plan.seed, number + 1, schema, statement, is_timed=bool(plan.rows))
