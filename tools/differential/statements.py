"""A statement: a query, the settings that it runs under, and the way that it is sent."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain
from random import Random

from tools.differential.comparison import Query, Row, check
from tools.differential.draw import (
    CANDIDATES,
    REFERENCE,
    TESTED,
    Draw,
    Shapes,
    render,
    require,
)
from tools.differential.queries import draw_query
from tools.differential.schemas import Schema

# PostgreSQL can keep one partition's hash of this subquery from the outer row before, and so give
# a wrong answer.  An OFFSET keeps it from hashing.
HASHED_ON_OUTER_ROW = re.compile(r"docs\.id = \w+\.doc AND owner % 6 = \w+\.tenant(?=\))")

# Each: the settings, whether they promise the true nearest rows, and a weight.
ACCURACIES: dict[str, tuple[list[str], bool, float]] = {
    "every_list": (["batchivf.probes = 65536", "batchivf.refine = 100000"], True, 45),
    "default_recall": ([], False, 34),
    "one_probe": (["batchivf.probes = 1"], False, 12),
    "no_refinement": (["batchivf.recall = 0.5", "batchivf.refine = 1"], False, 3),
    "recall_of_one": (["batchivf.recall = 1"], True, 2),
    "probes_above_lists": (["batchivf.probes = 65536"], True, 2),
    "no_index_scans": (["enable_indexscan = off"], True, 1),
}
WORKERS = [
    "max_parallel_workers_per_gather = 2",
    "parallel_setup_cost = 0",
    "min_parallel_table_scan_size = 0",
]
# Each: a probability, and the settings to choose from.
SETTINGS: list[tuple[float, list[list[str]]]] = [
    (0.55, [[f"batchivf.filter_strategy = {s}"] for s in ["mask", "recheck"] * 3 + ["exact"]]),
    (0.2, [["batchivf.batch_memory = '64kB'"], ["batchivf.batch_memory = '256kB'"]]),
    (0.03, [["batchivf.enable_batching = off"]]),
    (0.3, [["cpu_operator_cost = 0.05"], ["enable_seqscan = off"]]),
    (0.15, [[f"enable_{n} = off"] for n in ["hashjoin", "memoize", "material", "hashagg", "sort"]]),
    (0.04, [["work_mem = '64kB'"]]),
    (
        0.02,
        [
            WORKERS,
            [*WORKERS, "parallel_tuple_cost = 0"],
            [*WORKERS, "parallel_leader_participation = off"],
        ],
    ),
]
RIVAL = "SELECT count(*) FROM (SELECT FROM items WHERE id % 3 = 0 FOR UPDATE) locked"


def last(results: list[list[Row]]) -> list[Row]:
    return results[-1]


@dataclass(frozen=True)
class Delivery:
    """The commands that send a query, and how its rows follow from their results."""

    query: Query
    commands: list[str]
    rows: Callable[[list[list[Row]]], list[Row]] = last


@dataclass(frozen=True)
class Statement:
    delivery: Delivery
    exact: bool
    settings: list[str]
    prelude: list[str]
    # What another session has run, in a transaction that is still open.
    rival: str | None
    shapes: list[str]

    def tested(self, *settings: str) -> list[str]:
        return self._transaction(list(settings), TESTED, self.delivery.commands)

    def reference(self) -> list[str]:
        return self._without_index(REFERENCE, render(self.delivery.query.sql, REFERENCE))

    def candidates(self, ids: set[int]) -> list[str]:
        rows = render(self.delivery.query.sql, CANDIDATES)
        wanted = ",".join(map(str, sorted(ids)))
        sql = f"SELECT * FROM ({rows}) c WHERE id = ANY ('{{{wanted}}}')"
        return self._without_index(CANDIDATES, sql)

    def _without_index(self, variant: int, sql: str) -> list[str]:
        sql = HASHED_ON_OUTER_ROW.sub(r"\g<0> OFFSET 0", sql)
        return self._transaction(["batchivf.enable_scan = off"], variant, [sql])

    def _transaction(self, settings: list[str], variant: int, commands: list[str]) -> list[str]:
        setup = [f"SET LOCAL {setting}" for setting in [*self.settings, *settings]]
        prelude = [render(command, variant) for command in self.prelude]
        return ["BEGIN", *setup, *prelude, *commands, "ROLLBACK"]


DELIVERIES: Shapes[[Draw, Query], Delivery] = Shapes()


@DELIVERIES.add(20)
def direct(draw: Draw, query: Query) -> Delivery:
    require(not draw.prepared)
    return Delivery(query, [render(query.sql, TESTED)])


@DELIVERIES.add(1)
def prepared(draw: Draw, query: Query) -> Delivery:
    """The plan is first run with other values, and must keep nothing from that."""
    require(draw.prepared)

    def listed(values: list[str]) -> str:
        return f"({', '.join(values)})" if values else ""

    types = listed([p.type for p in draw.parameters])
    mode = draw.pick("generic", "generic", "custom")
    commands = [
        f"SET LOCAL plan_cache_mode = force_{mode}_plan",
        f"PREPARE tested{types} AS {render(query.sql, TESTED)}",
    ]
    if not query.writes and draw.chance(0.5):
        commands.append(f"EXECUTE tested{listed([p.other_value for p in draw.parameters])}")
    commands.append(f"EXECUTE tested{listed([p.value for p in draw.parameters])}")
    return Delivery(query, [*commands, "DEALLOCATE tested"])


def declare(draw: Draw, query: Query, kind: str = "") -> str:
    require(not draw.prepared and not query.writes)
    return f"DECLARE tested {kind}CURSOR FOR {render(query.sql, TESTED)}"


@DELIVERIES.add(2)
def cursor(draw: Draw, query: Query) -> Delivery:
    """A few fetches, which may leave rows unread."""
    counts = [draw.pick(1, 2, 7, 30) for _ in range(draw.rng.randint(1, 3))]
    commands = [declare(draw, query), *(f"FETCH {count} FROM tested" for count in counts)]
    if draw.chance(0.5):
        commands.append("FETCH ALL FROM tested")
    else:
        query = replace(query, taken=sum(counts))
    return Delivery(query, [*commands, "CLOSE tested"], lambda parts: list(chain(*parts)))


@DELIVERIES.add(1.5)
def scroll_cursor(draw: Draw, query: Query) -> Delivery:
    """Rows read before a rewind, and rows read backward, are those read forward."""
    require("row_locks" not in draw.shapes)

    def rows(results: list[list[Row]]) -> list[Row]:
        first, forward, backward = results
        check(first == forward[: len(first)], "a rewound cursor differs", forward, first)
        check(backward[::-1] == forward, "a cursor differs backward", backward[::-1], forward)
        return forward

    moves = [f"FETCH {draw.pick(1, 4, 25)}", "MOVE ABSOLUTE 0", "FETCH ALL", "FETCH BACKWARD ALL"]
    commands = [declare(draw, query, "SCROLL "), *(f"{move} FROM tested" for move in moves)]
    return Delivery(query, [*commands, "CLOSE tested"], rows)


@DELIVERIES.add(1.5)
def stopped_early(draw: Draw, query: Query) -> Delivery:
    require(not draw.prepared and not query.writes)
    count = draw.pick(1, 3, 10, 40)
    sql = f"SELECT * FROM ({render(query.sql, TESTED)}) w LIMIT {count}"
    # This LIMIT may reach a search that had none, and so was exact.
    expects = tuple(replace(e, exact=False, bounded=e.bounded or e.exact) for e in query.expects)
    return Delivery(replace(query, expects=expects, taken=count), [sql])


@DELIVERIES.add(60)
def locks_counted(draw: Draw, query: Query) -> Delivery:
    """A search locks the rows that it returns, and no others."""
    sql = render(query.sql, TESTED)
    require(draw.shapes[1:-1] == ["row_locks"] and draw.shapes[0] in ("single", "knn_join"))
    # PostgreSQL itself locks the rows that an OFFSET skips, and all of a security-barrier view's.
    require(not draw.prepared and not draw.prelude and "OFFSET" not in sql and "guarded" not in sql)

    def rows(results: list[list[Row]]) -> list[Row]:
        found, [locked] = results
        returned = {row.id for row in found} - {None}
        check(locked.id == len(returned), "other rows are locked", locked.id, len(returned))
        return found

    count = "SELECT 0, count(*), NULL, NULL FROM items WHERE xmax = pg_current_xact_id()::xid"
    return Delivery(query, [sql, count], rows)


@DELIVERIES.add(1)
def inserted(draw: Draw, query: Query) -> Delivery:
    require(not draw.prepared and not query.writes)
    return Delivery(query, [f"INSERT INTO found {render(query.sql, TESTED)} RETURNING *"])


def draw_statement(
    rng: Random, schema: Schema, skipped: frozenset[str], tuned: bool = True
) -> Statement:
    """Make a statement without the skipped shapes.  Unless `tuned`, it is one for timing: it
    changes no setting, and has few outer rows.
    """
    names = [name for name in ACCURACIES if name not in skipped] if tuned else ["default_recall"]
    [accuracy] = rng.choices(names, [ACCURACIES[name][2] for name in names])
    settings, exact, _ = ACCURACIES[accuracy]
    if accuracy == "no_index_scans":  # Only plain SQL takes this as a request for the exact answer.
        skipped |= {"function"}
    draw = Draw(
        rng,
        schema,
        exact,
        tiebreak=rng.random() < 0.45,
        prepared="prepared" not in skipped and rng.random() < 0.15,
        contended=tuned and rng.random() < 0.6,
        skipped=skipped,
        large=not tuned,
    )
    query = draw_query(draw)
    rival = RIVAL if draw.contended and "row_locks" in draw.shapes else None
    if tuned and not rival and draw.chance(0.02):
        draw.prelude.insert(0, draw.expand("<write>"))
    delivery = DELIVERIES.choose(draw, draw, query)
    if tuned:
        for probability, choices in SETTINGS:
            if draw.chance(probability):
                settings = settings + rng.choice(choices)
    if schema.secured and draw.chance(0.9):
        settings = [*settings, "ROLE reader"]
    return Statement(delivery, exact, settings, draw.prelude, rival, [accuracy, *draw.shapes])
