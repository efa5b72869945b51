"""Whole queries: searches under outer rows, the function, and what may be put around them."""

import re
from dataclasses import replace

from tools.differential.comparison import Expect, Query
from tools.differential.draw import (
    REFERENCE,
    TESTED,
    Draw,
    Shapes,
    cutoff,
    render,
    require,
    variants,
)
from tools.differential.searches import (
    NO_X,
    SEARCHES,
    Outer,
    Search,
    dense_ranks,
    ranks,
    row_numbers,
)

QUERIES: Shapes[[Draw], Query] = Shapes()
WRAPPERS: Shapes[[Draw, Query], Query] = Shapes()


def outer_rows(draw: Draw) -> tuple[Outer, str]:
    """Return an outer row, and the FROM item that gives it."""
    outer = Outer(draw.name("q"), guarded=draw.chance(0.06))
    rows = draw.expand("<outer_rows>")
    if outer.guarded:
        rows = f"(SELECT * FROM {rows} o WHERE live)"
    return outer, f"{rows} {outer.alias}"


def lateral(draw: Draw, search: Query) -> tuple[str, str]:
    """Return an alias, and the join that attaches a search under it to the FROM items before."""
    n = draw.name("n")
    join = draw.pick(*[" CROSS JOIN LATERAL ({}) {}"] * 2, " LEFT JOIN LATERAL ({}) {} ON true")
    return n, join.format(search.sql, n)


def single_answer(draw: Draw, query: Query) -> bool:
    return all(e.determined and (draw.exact or e.exact) for e in query.expects)


@QUERIES.add(10)
def single(draw: Draw) -> Query:
    return SEARCHES.choose(draw, draw, Outer())


@QUERIES.add(30)
def knn_join(draw: Draw) -> Query:
    outer, rows = outer_rows(draw)
    search = SEARCHES.choose(draw, draw, outer)
    n, join = lateral(draw, search)
    sql = f"SELECT {outer.alias}.id AS query, {n}.id, {n}.d, {n}.x FROM {rows}{join}"
    return replace(search, sql=sql)


@QUERIES.add(3)
def chained_joins(draw: Draw) -> Query:
    """A second search, from the rows that the first found or beside it."""
    require(draw.exact)
    outer, rows = outer_rows(draw)
    first, m = Search(draw, outer), draw.name("m")
    found = f"SELECT {first.t}.* {first.body} ORDER BY {first.d}, {first.t}.id LIMIT 2"
    require(" JOIN users j" not in first.source)
    second = SEARCHES.choose(draw, draw, draw.pick(Outer(m), Outer(m), outer))
    n, join = lateral(draw, second)
    key = f"{outer.alias}.id * 1000000::bigint + {m}.id"
    sql = f"SELECT {key} AS query, {n}.id, {n}.d, {n}.x"
    return replace(second, sql=f"{sql} FROM {rows} CROSS JOIN LATERAL ({found}) {m}{join}")


@QUERIES.add(3)
def nested_join(draw: Draw) -> Query:
    """A whole kNN join that is run again for each row of another table."""
    a, (outer, rows) = draw.name("a"), outer_rows(draw)
    s = Search(draw, outer)
    s.conditions.append(draw.expand("<condition>", t=s.t, q=a))
    n, join = lateral(draw, s.query(f"SELECT {s.columns()} {s.body}{s.order()}{s.limit()}"))
    where = draw.pick("", f" WHERE {outer.alias}.id <> {a}.id", f" WHERE {a}.live")
    inner = f"SELECT {outer.alias}.id AS query, {n}.id, {n}.d, {n}.x FROM {rows}{join}{where}"
    table = draw.expand("(SELECT * FROM queries WHERE id IN (<0..9>, <0..39>))")
    return s.query(
        f"SELECT {a}.id * 1000 + j.query AS query, j.id, j.d, j.x"
        f" FROM {table} {a}, LATERAL ({inner} OFFSET 0) j"
    )


@QUERIES.add(0.7)
def recursive_walk(draw: Draw) -> Query:
    require(draw.exact)
    s = Search(draw, Outer("w"), joins=False)
    step = f"SELECT {s.t}.*, {s.d} AS d {s.body} ORDER BY d, {s.t}.id LIMIT 2"
    start = draw.expand("SELECT 0 AS step, *, 0::float8 AS d FROM queries WHERE id = <0..39>")
    sql = (
        f"WITH RECURSIVE walk AS ({start} UNION ALL"
        f" SELECT step + 1, n.* FROM walk w, LATERAL ({step}) n WHERE step < 2)"
        f" SELECT step AS query, id, d, {NO_X} AS x FROM walk"
    )
    return s.query(sql, ordered=False, determined=True)


def hits(draw: Draw, outer: Outer) -> tuple[Search, str]:
    """A scalar or ARRAY() subquery: its search, and its text, which gives a hit[]."""
    s = Search(draw, outer)
    order = f" ORDER BY {s.d}{s.tiebreak}"
    pair = f"SELECT ROW({s.id}, {s.d})::hit {s.body}{order}"
    if draw.chance(0.5):
        return s, f"ARRAY({pair}{s.limit()})"
    return s, variants(f"ARRAY[({pair} LIMIT 1)]", candidates=f"ARRAY({pair})")


def unnested(rows: str) -> str:
    return (
        f"SELECT r.query, h.id, h.d, {NO_X} AS x FROM {rows} r LEFT JOIN unnest(r.hits) h ON true"
    )


@QUERIES.add(3)
def subquery_in_select(draw: Draw) -> Query:
    outer, rows = outer_rows(draw)
    guard = draw.expand("<guard>", **outer.scope) if draw.chance(0.2) else None
    s, subquery = hits(draw, replace(outer, guarded=True) if guard else outer)
    if guard:
        subquery = f"CASE WHEN {guard} THEN {subquery} END"
    return s.query(
        unnested(f"(SELECT {outer.alias}.id AS query, {subquery} AS hits FROM {rows} OFFSET 0)")
    )


@QUERIES.add(2)
def ids_in_select(draw: Draw) -> Query:
    """The subquery gives ids alone, so each one's position stands in for its distance."""
    outer, rows = outer_rows(draw)
    s = Search(draw, outer)
    ids = f"SELECT {s.t}.id {s.body} ORDER BY {s.d}, {s.t}.id"
    scalar = variants(f"array_remove(ARRAY[({ids} LIMIT 1)], NULL)", candidates=f"ARRAY({ids})")
    subquery = draw.pick(scalar, f"ARRAY({ids}{s.limit()})")
    inner = f"SELECT {outer.alias}.id AS query, {subquery} AS ids FROM {rows} OFFSET 0"
    position = "h.n::float8" if draw.exact else NO_X
    shown = variants(position, candidates=NO_X)
    sql = f"SELECT query, h.id, {shown} AS d, {NO_X} AS x FROM ({inner}) r"
    return s.query(f"{sql}, unnest(ids) WITH ORDINALITY h (id, n)", determined=True)


@QUERIES.add(1.5)
def subquery_in_where(draw: Draw) -> Query:
    require(draw.exact)
    outer, rows = outer_rows(draw)
    s = Search(draw, outer)
    best = f"{s.body} ORDER BY {s.d}, {s.t}.id LIMIT"
    test = draw.pick(
        f"EXISTS (SELECT FROM (SELECT {s.t}.price {best} 3) e WHERE price < 300)",
        f"NOT EXISTS (SELECT FROM (SELECT {s.t}.price {best} 3) e WHERE price < 300)",
        f"{outer.alias}.tenant IN (SELECT {s.t}.tenant {best} 2)",
        f"(SELECT {s.t}.price {best} 1) < 500",
    )
    # The fence keeps the test from being tried on rows that the outer side's guard excludes.
    fenced = f"(SELECT * FROM {rows} OFFSET 0) {outer.alias}"
    select = f"SELECT {outer.alias}.id AS query, 0 AS id, {NO_X} AS d, {NO_X} AS x"
    return s.query(f"{select} FROM {fenced} WHERE {test}", determined=True)


@QUERIES.add(2)
def update(draw: Draw) -> Query:
    """UPDATE with a subquery in SET, or with a kNN join in FROM, perhaps of the searched table."""
    q, table, few = draw.name("q"), draw.pick("queries", "items"), draw.expand("<few>")
    s, subquery = hits(draw, Outer(q))
    select = f"SELECT {q}.id AS query, {subquery} AS hits FROM {table} {q} WHERE {few}"
    command = f"UPDATE {table} {q} SET hits = {subquery} WHERE {few} RETURNING id AS query, hits"
    if draw.chance(0.4):
        found = f"SELECT ROW({s.id}, {s.d})::hit AS hit {s.body} ORDER BY {s.d}{s.tiebreak}"
        rows = f"(SELECT * FROM {table} WHERE {few}) {q}, LATERAL ({found}{cutoff(' LIMIT 1')}) n"
        select = f"SELECT {q}.id AS query, ARRAY[hit] AS hits FROM {rows}"
        command = (
            f"UPDATE {table} u SET hits = ARRAY[hit] FROM {rows} WHERE u.id = {q}.id"
            " RETURNING u.id AS query, u.hits"
        )
    sql = f"WITH changed AS MATERIALIZED ({variants(command, select)}) {unnested('changed')}"
    return replace(s.query(sql), writes=True)


@QUERIES.add(2.5)
def numbered_cross_join(draw: Draw) -> Query:
    outer, rows = outer_rows(draw)
    s = Search(draw, Outer(outer.alias), vector="<q>.v", joins=False)
    require("/" not in s.where and "::int" not in s.where)  # A join's conditions have no order.
    function, window = draw.pick(
        *[("row_number", row_numbers)] * 4, ("rank", ranks), ("dense_rank", dense_ranks)
    )
    require(function != "dense_rank" or draw.exact)
    over = f"{function}() OVER (PARTITION BY {outer.alias}.id ORDER BY {s.d}{s.tiebreak})"
    if function != "row_number":
        over = f"{function}() OVER (PARTITION BY {outer.alias}.id ORDER BY {s.d})"
        s.expect = replace(s.expect, determined=True, with_ties=True)
    inner = f"SELECT {outer.alias}.id AS query, {s.id} AS id, {s.d} AS d, {over} AS n"
    keep = cutoff(s.expand(draw.pick(" WHERE n <= <1..8>", " WHERE n < <1..8>", " WHERE n = 1")))
    sql = f"SELECT query, id, d, n::float8 AS x FROM ({inner} FROM {rows}, {s.source}{s.where}) r"
    return Query(sql + keep, (replace(s.expect, window=window),), ordered=False)


@QUERIES.add(1)
def nearest_of_each(draw: Draw) -> Query:
    """DISTINCT ON the outer row, over a cross join."""
    outer, rows = outer_rows(draw)
    q = outer.alias
    s = Search(draw, Outer(q), vector="<q>.v", joins=False)
    require("/" not in s.where and "::int" not in s.where)
    columns = f"{q}.id AS query, {s.id} AS id, {s.d} AS d, {NO_X} AS x"
    select = f"SELECT {cutoff(f'DISTINCT ON ({q}.id) ')}{columns} FROM {rows}, {s.source}"
    return s.query(f"{select}{s.where} ORDER BY {q}.id, d{s.tiebreak}")


@QUERIES.add(2.5)
def threshold_join(draw: Draw) -> Query:
    """With no LIMIT the answer is exact: as a join, an outer join, EXISTS or a count."""
    outer, rows = outer_rows(draw)
    q = outer.alias
    s = Search(draw, Outer(q), vector="<q>.v", joins=False, bounds=False)
    require("/" not in s.where and "::int" not in s.where)
    s.conditions.append(s.expand("<upper_bound>"))
    if draw.chance(0.3):
        s.conditions.append(f"{q}.id < {s.t}.id")
    on = f"{s.source} ON {' AND '.join(s.conditions)}"
    pairs = f"SELECT {q}.id AS query, {s.id} AS id, {s.d} AS d, {NO_X} AS x FROM {rows}"
    outers = f"SELECT {q}.id AS query, 0 AS id, {NO_X} AS d"
    sql = draw.pick(
        f"{pairs} JOIN {on}",
        f"{pairs} JOIN {on}",
        f"{pairs} LEFT JOIN {on}",
        f"{outers}, {NO_X} AS x FROM {rows} WHERE EXISTS (SELECT {s.body})",
        f"{outers}, {NO_X} AS x FROM {rows} WHERE NOT EXISTS (SELECT {s.body})",
        f"{outers}, (SELECT count(*) {s.body})::float8 AS x FROM {rows}",
    )
    return s.query(sql, ordered=False, determined=True, exact=True)


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def filter_arguments(draw: Draw, table: str) -> tuple[list[str], list[str]]:
    """Conditions for the function, as its arguments and as plain SQL."""
    own = replace(draw, prepared=True, parameters=[])
    conditions = [own.expand("<condition>", t=table) for _ in range(draw.pick(0, 1, 1, 2))]
    if draw.schema.predicate:
        conditions.append(f"{table}.{draw.schema.predicate}")
    if not conditions:
        return [], []
    text = " AND ".join(conditions)
    typed = re.sub(r"\$\d+", r"\g<0>::int", render(text, TESTED))
    arguments = [f"filter => {literal(typed)}"]
    if own.parameters:
        arguments.append(f"params => '{{{','.join(p.value for p in own.parameters)}}}'")
    return arguments, [render(text, REFERENCE)]


@QUERIES.add(8)
def function(draw: Draw) -> Query:
    """batchivf_search over a batch, or over one query for each outer row."""
    schema = draw.schema
    tables = ["items"] * 6 + ["shown", "guarded"] if schema.expression == "{}" else []
    table = draw.pick("indexed", *tables)
    vector = schema.indexed("q.v")
    d = f"{table}.v {schema.operator} {vector}"
    arguments, conditions = filter_arguments(draw, table)
    conditions.append(f"{d} <> 'NaN'")
    k, bounded = draw.expand("<count>"), draw.chance(0.2)
    k = f"greatest({k}, 1)"
    for name, operator, wanted in ("min", ">=", draw.chance(0.1)), ("max", "<=", bounded):
        if wanted and not (name == "min" and bounded):
            radius = draw.expand("<distance>")
            arguments.append(f"{name}_distance => {radius}")
            conditions.append(f"{d} {operator} {radius}")
    if bounded and draw.chance(0.3):
        k = "NULL"
    exact = draw.chance(0.05)
    arguments += [f"k => {k}", f"metric => '{schema.metric}'", *["exact => true"] * exact]

    rows = draw.expand(
        "(SELECT *, row_number() OVER (ORDER BY id) AS n FROM queries WHERE <few>) q"
    )
    if draw.chance(0.25):
        queries, key, before = vector, "q.n", f"{rows}, LATERAL "
    else:
        gather = "jsonb_agg" if schema.indexed_type == "real[]" else "array_agg"
        queries, key, before = (
            f"(SELECT {gather}({vector} ORDER BY id) FROM {rows})",
            "query_index",
            "",
        )
    call = f"batchivf_search(NULL::{table}, 'v', {queries}, {', '.join(arguments)})"
    shown = draw.expand("<id>", t="ROW")
    tested = (
        f"SELECT {key} AS query, {shown.replace('ROW', '(item)')} AS id, distance AS d,"
        f" rank::float8 AS x FROM {before}{call}"
    )
    plain = (
        f"SELECT {shown.replace('ROW', table)} AS id, {d} AS d FROM {table}"
        f" WHERE {' AND '.join(conditions)} ORDER BY d{cutoff(f' LIMIT {k}')}"
    )
    x = variants("row_number() OVER (PARTITION BY q.n ORDER BY d)::float8", candidates=NO_X)
    reference = f"SELECT q.n AS query, s.id, d, {x} AS x FROM {rows}, LATERAL ({plain}) s"
    expect = Expect(exact=exact, bounded=bounded, window=row_numbers)
    return Query(variants(tested, reference), (expect,))


@WRAPPERS.add(2)
def cte(draw: Draw, query: Query) -> Query:
    name, kind = draw.name("c"), draw.pick("", "MATERIALIZED ")
    return replace(query, sql=f"WITH {name} AS {kind}({query.sql}) SELECT * FROM {name}")


@WRAPPERS.add(1)
def cte_read_twice(draw: Draw, query: Query) -> Query:
    name = draw.name("c")
    sql = f"WITH {name} AS ({query.sql}) SELECT * FROM {name} WHERE EXISTS (SELECT FROM {name})"
    return replace(query, sql=sql)


@WRAPPERS.add(2)
def sorted_again(draw: Draw, query: Query) -> Query:
    require(not any(e.descending for e in query.expects))
    order = draw.pick("query, d", "d", "query DESC, d, id")
    return replace(query, sql=f"SELECT * FROM ({query.sql}) w ORDER BY {order}", ordered=True)


@WRAPPERS.add(2)
def joined_after(draw: Draw, query: Query) -> Query:
    join = draw.pick(
        "JOIN users u ON u.id = w.query % 200", "LEFT JOIN docs u ON u.id = w.id AND u.live"
    )
    sql = f"SELECT w.* FROM ({query.sql}) w {join}"
    if "LEFT" in join:
        sql += " WHERE u.owner IS DISTINCT FROM -1"
    return replace(query, sql=sql, ordered=False)


@WRAPPERS.add(2)
def union_all(draw: Draw, query: Query) -> Query:
    other = QUERIES.choose(draw, draw)
    require(len(query.expects) == 1 and not other.writes)
    sql = " UNION ALL ".join(
        f"SELECT query * 2 + {n} AS query, id, d, x FROM ({side.sql}) w"
        for n, side in enumerate([query, other])
    )
    return Query(sql, query.expects + other.expects, query.ordered and other.ordered)


@WRAPPERS.add(2)
def set_operation(draw: Draw, query: Query) -> Query:
    other = knn_join(draw)
    require(single_answer(draw, query) and single_answer(draw, other))
    operation = draw.pick("UNION", "EXCEPT", "EXCEPT ALL", "INTERSECT")
    sides = (f"SELECT query, id, d, x FROM ({side.sql}) w" for side in (query, other))
    return Query(f" {operation} ".join(sides), (Expect(determined=True, exact=True),), False)


@WRAPPERS.add(2)
def filtered_after(draw: Draw, query: Query) -> Query:
    """A condition outside a LIMIT sees only the rows already chosen."""
    require(single_answer(draw, query))
    where = draw.expand(draw.pick("id % 2 = 0", "d < <radius>", "d > <radius>", "query <> id"))
    sql = f"SELECT * FROM ({query.sql}) w WHERE {where}"
    return replace(query, sql=sql, expects=tuple(replace(e, window=None) for e in query.expects))


@WRAPPERS.add(1)
def aggregated(draw: Draw, query: Query) -> Query:
    require(single_answer(draw, query))
    select = "SELECT query, max(id) AS id, min(d) AS d, count(*)::float8 AS x"
    sql = f"{select} FROM ({query.sql}) w GROUP BY query"
    return Query(sql, (Expect(determined=True, exact=True),))


def draw_query(draw: Draw) -> Query:
    query = QUERIES.choose(draw, draw)
    while not query.writes and draw.chance(0.22):
        query = WRAPPERS.choose(draw, draw, query)
    # PostgreSQL may do this outer join after the search, by a hash, which keeps no order.
    return replace(query, ordered=False) if "LEFT JOIN queries o" in query.sql else query
