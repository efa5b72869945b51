"""The shapes of one search, which may refer to an outer row.  To add one, add a function."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tools.differential.comparison import NULL, Expect, Number, Query, number
from tools.differential.draw import Draw, Shapes, cutoff, require, variants

NO_X = "NULL::float8"


@dataclass(frozen=True)
class Outer:
    """The outer row of a search, if it has one."""

    alias: str | None = None
    # Only live rows reach the search.
    guarded: bool = False

    @property
    def scope(self) -> dict[str, str]:
        names = ("q", "g") if self.guarded else ("q",)
        return dict.fromkeys(names, self.alias) if self.alias else {}


class Search:
    """The clauses that most shapes share: a table, a distance and conditions."""

    def __init__(
        self,
        draw: Draw,
        outer: Outer,
        vector: str = "<vector>",
        joins: bool = True,
        bounds: bool = True,
        most_conditions: int = 3,
    ) -> None:
        self.draw, self.outer, self.t = draw, outer, draw.name("t")
        self.scope = {"t": self.t, **outer.scope}
        self.conditions = []
        if outer.alias and not outer.guarded and vector == "<vector>" and draw.chance(0.15):
            self.conditions.append(self.expand("<guard>"))
            self.scope["g"] = outer.alias

        schema = draw.schema
        sides = [schema.indexed(f"{self.t}.v"), schema.indexed(self.expand(vector))]
        if schema.metric != "maxsim" and draw.chance(0.1):
            sides.reverse()
        self.source = self.expand(
            "<table> <t> <join>" if joins and draw.chance(0.1) else "<table> <t>"
        )
        self.d = f" {schema.operator} ".join(sides)
        if schema.function and draw.chance(0.1):
            self.d = f"{schema.function}({', '.join(sides)})"
        self.scope["d"] = self.d
        self.id = self.expand("<id>")

        count = min(draw.pick(0, 0, 1, 1, 1, 2, 2, 3, 3), most_conditions)
        self.conditions += [self.expand("<condition>") for _ in range(count)]
        if schema.predicate and draw.chance(0.9):
            self.conditions.append(f"{self.t}.{schema.predicate}")
        if bounds and draw.chance(0.06):
            self.conditions.append(self.expand("<lower_bound>"))
        bounded = bounds and draw.chance(0.15)
        if bounded:
            self.conditions.append(self.expand("<upper_bound>"))
        self.expect = Expect(determined=draw.tiebreak, bounded=bounded)
        self.tiebreak = f", {self.t}.id{draw.pick('', '', ' DESC')}" if draw.tiebreak else ""

    def expand(self, template: str) -> str:
        return self.draw.expand(template, **self.scope)

    @property
    def where(self) -> str:
        return f" WHERE {' AND '.join(self.conditions)}" if self.conditions else ""

    @property
    def body(self) -> str:
        return f"FROM {self.source}{self.where}"

    def columns(self, d: str | None = None, x: str = NO_X) -> str:
        return f"0 AS query, {self.id} AS id, {d or self.d} AS d, {x} AS x"

    def limit(self, offset: bool = True) -> str:
        """A LIMIT is evaluated before any guard in its WHERE, so it cannot rely on one."""
        template = " LIMIT <count>"
        if offset and self.draw.chance(0.15):
            template += " OFFSET <count>"
        return cutoff(self.draw.expand(template, **self.outer.scope))

    def order(self) -> str:
        return f" ORDER BY {self.draw.pick(self.d, self.d, 'd', '3')}{self.tiebreak}"

    def query(self, sql: str, ordered: bool = True, **expect: Any) -> Query:
        return Query(sql, (replace(self.expect, **expect),), ordered)


SEARCHES: Shapes[[Draw, Outer], Query] = Shapes()


@SEARCHES.add(30)
def nearest(draw: Draw, outer: Outer) -> Query:
    s = Search(draw, outer)
    return s.query(f"SELECT {s.columns()} {s.body}{s.order()}{s.limit()}")


@SEARCHES.add(1.5)
def with_ties(draw: Draw, outer: Outer) -> Query:
    s = Search(draw, outer)
    fetch = cutoff(s.expand(" FETCH FIRST (<1..12>) ROWS WITH TIES"))
    sql = f"SELECT {s.columns()} {s.body} ORDER BY {s.d}{fetch}"
    return s.query(sql, determined=True, with_ties=True)


@SEARCHES.add(0.3)
def unlimited(draw: Draw, outer: Outer) -> Query:
    s = Search(draw, outer)
    s.conditions.append(f"{s.t}.price < 100")
    sql = f"SELECT {s.columns()} {s.body}{s.order()}{draw.pick('', ' LIMIT ALL', ' LIMIT NULL')}"
    return s.query(sql, determined=True, exact=True)


@SEARCHES.add(0.3)
def farthest(draw: Draw, outer: Outer) -> Query:
    s = Search(draw, outer)
    sql = f"SELECT {s.columns()} {s.body} ORDER BY {s.d} DESC{s.tiebreak}{s.limit()}"
    return s.query(sql, exact=True, descending=True)


@SEARCHES.add(1)
def two_branches(draw: Draw, outer: Outer) -> Query:
    """Each outer row takes one branch, and the first would fail for the others."""
    require(outer.alias and not outer.guarded)
    live, other = nearest(draw, replace(outer, guarded=True)), nearest(draw, outer)
    guard = draw.expand("<guard>", **outer.scope)
    sql = (
        f"SELECT * FROM ({live.sql}) a WHERE {guard} UNION ALL "
        f"SELECT * FROM ({other.sql}) b WHERE ({guard}) IS NOT TRUE"
    )
    bounded = live.expects[0].bounded or other.expects[0].bounded
    return Query(sql, (replace(live.expects[0], bounded=bounded),))


@SEARCHES.add(1)
def unreached_branch(draw: Draw, outer: Outer) -> Query:
    """The LIMIT is met by the first branch wherever the second would fail."""
    require(outer.alias and not outer.guarded)
    search = nearest(draw, replace(outer, guarded=True))
    first = (
        f"SELECT 0 AS query, -n AS id, 0::float8 AS d, {NO_X} AS x FROM generate_series(1, 4) n"
        f" WHERE {outer.alias}.live IS NOT TRUE"
    )
    second = variants(
        f"({search.sql})", candidates=f"SELECT * FROM ({search.sql}) b WHERE {outer.alias}.live"
    )
    return replace(search, sql=f"{first} UNION ALL {second}{cutoff(' LIMIT 4')}")


@SEARCHES.add(0.5)
def protected_by_outer_row(draw: Draw, outer: Outer) -> Query:
    """A condition that all queries share would fail on rows that each query's own excludes."""
    require(outer.alias)
    s = Search(draw, outer)
    s.conditions.append(s.expand("<t>.tenant > <q>.tenant AND 10 / <t>.tenant > 2"))
    return s.query(f"SELECT {s.columns()} {s.body}{s.order()}{s.limit()}")


@SEARCHES.add(4)
def mixed_conditions(draw: Draw, outer: Outer) -> Query:
    """Conditions of all three kinds at once: shared, for a group of queries, and for each."""
    require(outer.alias)
    s = Search(draw, outer, joins=False, bounds=False, most_conditions=0)
    s.conditions += map(
        s.expand, ["<broad_condition>", "<t>.tenant = <tenant>", "<t>.id <> <q>.id"]
    )
    draw.rng.shuffle(s.conditions)
    return s.query(f"SELECT {s.columns()} {s.body}{s.order()}{s.limit()}")


def ranks(distances: list[Number]) -> list[Number]:
    first: dict[Number, int] = {}
    return [number(first.setdefault(d, n)) for n, d in enumerate(distances, 1)]


def dense_ranks(distances: list[Number]) -> list[Number]:
    seen: dict[Number, int] = {}
    return [number(seen.setdefault(d, len(seen) + 1)) for d in distances]


def row_numbers(distances: list[Number]) -> list[Number]:
    return [number(n) for n in range(1, len(distances) + 1)]


# Window functions that look only at the rows ahead, and their values given those rows.
LEADING_WINDOWS: dict[str, Callable[[list[Number]], list[Number]]] = {
    "rank() OVER (ORDER BY <d>)": ranks,
    "dense_rank() OVER (ORDER BY <d>)": dense_ranks,
    "row_number() OVER (ORDER BY <d>)": row_numbers,
    "count(*) OVER (ORDER BY <d> ROWS UNBOUNDED PRECEDING)": row_numbers,
    "lag(<d>) OVER (ORDER BY <d>)": lambda distances: [NULL, *distances][:-1],
    "first_value(<d>) OVER (ORDER BY <d>)": lambda distances: distances[:1] * len(distances),
}
# These depend on rows past the LIMIT, and must still be true.
WHOLE_WINDOWS = [
    "count(*) OVER ()",
    "max(<t>.price) OVER (PARTITION BY <t>.tenant)",
    "rank() OVER (ORDER BY <t>.price)",
    "rank() OVER (ORDER BY <d> DESC)",
    "count(*) OVER (ORDER BY <d> ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING)",
]
# These have one right value only in an exact search.
EXACT_WINDOWS = [
    "percent_rank() OVER (ORDER BY <d>)",
    "cume_dist() OVER (ORDER BY <d>)",
    "count(*) OVER (ORDER BY <d>)",
    "rank() OVER (ORDER BY <d>)",
    "rank() OVER (PARTITION BY <t>.tenant ORDER BY <d>)",
    "sum(<t>.price) OVER (ORDER BY <d> GROUPS BETWEEN CURRENT ROW AND 2 FOLLOWING)",
]


@SEARCHES.add(2)
def leading_window(draw: Draw, outer: Outer) -> Query:
    s = Search(draw, outer)
    window = draw.pick(*LEADING_WINDOWS)
    x = f"({s.expand(window)})::float8"
    sql = f"SELECT {s.columns(x=x)} {s.body}"
    if "rank" in window:
        return s.query(sql + s.order() + s.limit(offset=False), window=LEADING_WINDOWS[window])
    # The others number tied rows in any order, which a further sort key would shuffle.
    sql += f" ORDER BY {s.d}{s.limit(offset=False)}"
    return s.query(sql, window=LEADING_WINDOWS[window], determined=False)


@SEARCHES.add(1)
def whole_window(draw: Draw, outer: Outer) -> Query:
    s = Search(draw, outer)
    window = draw.pick(*WHOLE_WINDOWS, *(EXACT_WINDOWS if draw.exact else ()))
    x = f"({s.expand(window)})::float8"
    return s.query(f"SELECT {s.columns(x=x)} {s.body}{s.order()}{s.limit()}")


@SEARCHES.add(1.5)
def distinct(draw: Draw, outer: Outer) -> Query:
    s = Search(draw, outer)
    s.id = draw.pick(s.id, s.id, f"{s.t}.tenant")
    order = " ORDER BY d, id" if draw.tiebreak else " ORDER BY d"
    return s.query(f"SELECT DISTINCT {s.columns()} {s.body}{order}{s.limit()}")


@SEARCHES.add(1)
def distinct_on_distance(draw: Draw, outer: Outer) -> Query:
    s = Search(draw, outer)
    select = f"SELECT {cutoff(f'DISTINCT ON ({s.d}) ')}{s.columns()}"
    sql = f"{select} {s.body} ORDER BY {s.d}{s.tiebreak}{s.limit()}"
    return s.query(sql, distinct_distances=True)


@SEARCHES.add(2)
def outer_limit(draw: Draw, outer: Outer) -> Query:
    """A LIMIT over a sorted subquery, CTE or view, with or without conditions between."""
    as_view = not outer.alias and not draw.prepared and draw.chance(0.4)
    s = Search(draw, outer)
    inner = f"SELECT {s.columns()}, {s.t}.live, {s.t}.price {s.body}{s.order()}"
    where = draw.pick("", "", " WHERE live", " WHERE price < <price>", " WHERE opaque(id) % 3 = 0")
    rest = draw.expand(where, **outer.scope) + s.limit()
    name, select = draw.name("s"), "SELECT query, id, d, x FROM"
    if as_view:
        draw.prelude.append(f"CREATE VIEW {name} AS {inner}")
        return s.query(f"{select} {name}{rest}")
    if draw.chance(0.3):
        return s.query(f"WITH {name} AS ({inner}) {select} {name}{rest}")
    return s.query(f"{select} ({inner}) {name}{rest}")


@SEARCHES.add(1.5)
def row_locks(draw: Draw, outer: Outer) -> Query:
    s = Search(draw, outer)
    require("UNION" not in s.source)
    strength = draw.pick("UPDATE", "UPDATE", "NO KEY UPDATE", "SHARE")
    wait = " SKIP LOCKED" if draw.contended else draw.pick("", " NOWAIT", " SKIP LOCKED")
    lock = f" FOR {strength} OF {s.t}{wait}"
    return s.query(f"SELECT {s.columns()} {s.body}{s.order()}{s.limit()}{lock}")


@SEARCHES.add(2)
def most_similar(draw: Draw, outer: Outer) -> Query:
    s = Search(draw, outer)
    similarity = s.expand("<similarity>")
    order = f" ORDER BY {draw.pick('d', similarity)} DESC{s.tiebreak}"
    return s.query(f"SELECT {s.columns(similarity)} {s.body}{order}{s.limit()}", descending=True)


@SEARCHES.add(0.5)
def nulls_moved(draw: Draw, outer: Outer) -> Query:
    """NULL distances sort at the other end, and are shown as an infinity that sorts there too."""
    s = Search(draw, outer)
    descending = draw.chance(0.7)
    key = s.expand("<similarity>") if descending else s.d
    order = f" ORDER BY {key} {'DESC NULLS LAST' if descending else 'NULLS FIRST'}{s.tiebreak}"
    shown = s.columns(f"coalesce({key}, '-Infinity')")
    return s.query(f"SELECT {shown} {s.body}{order}{s.limit()}", descending=descending)


@SEARCHES.add(0.7)
def scaled_distance(draw: Draw, outer: Outer) -> Query:
    s = Search(draw, outer)
    shown = s.columns(s.expand("<remoteness>"))
    return s.query(f"SELECT {shown} {s.body} ORDER BY d{s.tiebreak}{s.limit()}")


@SEARCHES.add(2)
def joined_vector(draw: Draw, outer: Outer) -> Query:
    """The vector comes from the same FROM, out of a table that gives none, one or two rows."""
    p = draw.name("p")
    s = Search(draw, outer, vector=f"{p}.v")
    table = draw.pick("items", "queries")
    wanted = draw.pick("= <0..41>", "= <0..41>", "= <q>.id" if outer.alias else "IN (3, <0..9>)")
    wanted = s.expand(wanted)
    start = ""
    if draw.chance(0.5):
        s.source += f", {table} {p}"
        s.conditions.append(f"{p}.id {wanted}")
    else:
        kind = draw.pick("", "", "MATERIALIZED ")
        start = f"WITH {p} AS {kind}(SELECT id, v FROM {table} WHERE id {wanted}) "
        s.source += f", {p}"
    if draw.chance(0.4):
        s.conditions.append(f"{s.t}.id <> {p}.id")
    return s.query(f"{start}SELECT {s.columns()} {s.body}{s.order()}{s.limit()}")


@SEARCHES.add(2)
def nearest_groups(draw: Draw, outer: Outer) -> Query:
    """At default recall a group's nearest row may be missed, but its other aggregates are true."""
    s = Search(draw, outer)
    group = s.expand(draw.pick("<t>.doc", "<t>.doc", "<t>.tenant", "<t>.price % 50"))
    s.id, least = group, f"min({s.d})"
    rest = f" ORDER BY {draw.pick('d', least)}{', 2' if draw.tiebreak else ''}{s.limit()}"
    if draw.chance(0.2):
        select = f"SELECT {s.columns(least, 'count(*)::float8')}"
        having = draw.pick("", " HAVING count(*) > 3")
        return s.query(f"{select} {s.body} GROUP BY 2{having}{rest}")
    grouped = f"SELECT {s.columns(least)} {s.body} GROUP BY 2{rest}"
    rows = f"SELECT {s.columns()} {s.body}"
    return s.query(variants(grouped, candidates=rows), distinct_ids=True)


@SEARCHES.add(0.7)
def best_of_each_group(draw: Draw, outer: Outer) -> Query:
    s = Search(draw, outer)
    s.id = f"{s.t}.doc"
    each = f"SELECT {cutoff(f'DISTINCT ON ({s.id}) ')}{s.columns()} {s.body} ORDER BY {s.id}, d"
    order = " ORDER BY d, id" if draw.tiebreak else " ORDER BY d"
    return s.query(f"SELECT * FROM ({each}) e{order}{s.limit()}", distinct_ids=True)


@SEARCHES.add(1)
def bounded_rank(draw: Draw, outer: Outer) -> Query:
    s = Search(draw, outer)
    ranked = f"SELECT {s.columns()}, rank() OVER (ORDER BY {s.d}) AS n {s.body}"
    bound = cutoff(s.expand(draw.pick(" WHERE n <= <1..12>", " WHERE <2..12> > n")))
    sql = f"SELECT query, id, d, x FROM ({ranked}) e{bound} ORDER BY d"
    return s.query(sql, determined=True, with_ties=True)


@SEARCHES.add(0.7)
def first_of_each_partition(draw: Draw, outer: Outer) -> Query:
    s = Search(draw, outer)
    s.id = f"{s.t}.doc"
    number = f"row_number() OVER (PARTITION BY {s.id} ORDER BY {s.d})"
    each = f"SELECT {s.columns()}, {number} AS n {s.body}"
    order = " ORDER BY d, id" if draw.tiebreak else " ORDER BY d"
    sql = f"SELECT query, id, d, x FROM ({each}) e{cutoff(' WHERE n = 1')}{order}{s.limit()}"
    return s.query(sql, distinct_ids=True)


@SEARCHES.add(0.7)
def most_similar_groups(draw: Draw, outer: Outer) -> Query:
    s = Search(draw, outer)
    s.id, similarity = s.expand(draw.pick("<t>.doc", "<t>.price % 50")), s.expand("<similarity>")
    order = f" ORDER BY d DESC{', 2' if draw.tiebreak else ''}{s.limit()}"
    grouped = f"SELECT {s.columns(f'max({similarity})')} {s.body} GROUP BY 2{order}"
    rows = f"SELECT {s.columns(similarity)} {s.body}"
    return s.query(variants(grouped, candidates=rows), distinct_ids=True, descending=True)


@SEARCHES.add(1.5)
def within_threshold(draw: Draw, outer: Outer) -> Query:
    s = Search(draw, outer, bounds=False)
    s.conditions.append(s.expand("<upper_bound>"))
    order = draw.pick("", s.order())
    sql = f"SELECT {s.columns()} {s.body}{order}"
    return s.query(sql, ordered=bool(order), determined=True, exact=True)


@SEARCHES.add(1)
def pages(draw: Draw, outer: Outer) -> Query:
    """The first pages of one size, taken together, have no row twice."""
    s = Search(draw, outer)
    require("random()" not in s.body)  # docs/plain-sql.md makes no such promise for these
    size = draw.pick(1, 3, 10, 10, 25)
    rows = f"SELECT {s.columns()} {s.body} ORDER BY {s.d}, {s.t}.id"
    each = [f"({rows} LIMIT {size} OFFSET {size * n})" for n in range(draw.rng.randint(2, 5))]
    sql = variants(" UNION ALL ".join(each), candidates=rows)
    return s.query(sql, ordered=False, determined=True)
