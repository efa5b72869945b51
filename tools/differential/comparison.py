"""What makes an answer right.

Every query returns (query, id, d, x).  `query` tells the searches of one statement apart, `id` and
`d` are a row and its distance, and `x` is a window function's value or NULL.  A NULL id is the
padding of an outer join.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

# A float8 that compares as in PostgreSQL: numbers, then NaN, then NULL.
Number = tuple[int, float]
NAN, NULL = (1, 0.0), (2, 0.0)


def number(value: float | None) -> Number:
    return NULL if value is None else NAN if value != value else (0, value)


class Row(NamedTuple):
    query: int
    id: int | None
    d: Number
    x: Number

    def __repr__(self) -> str:
        d, x = ({NAN: "NaN", NULL: "NULL"}.get(n, n[1]) for n in (self.d, self.x))
        return f"({self.query}, {'NULL' if self.id is None else self.id}, {d}, {x})"


@dataclass(frozen=True)
class Expect:
    """What holds for the rows of one search."""

    # No tie is left open.
    determined: bool = False
    # The answer is exact whatever the recall.
    exact: bool = False
    # An upper bound beside a LIMIT: rows in range may be missed.
    bounded: bool = False
    # WITH TIES: the count depends on which row comes last.
    with_ties: bool = False
    descending: bool = False
    # No id comes twice, though it does among the candidates.
    distinct_ids: bool = False
    distinct_distances: bool = False
    # Gives x from the distances that were returned.  Without it, x must be the candidate's.
    window: Callable[[list[Number]], list[Number]] | None = None


@dataclass(frozen=True)
class Query:
    """SQL in its three variants, and what holds for its rows."""

    sql: str
    # The rows of search n follow expects[n % len(expects)].
    expects: tuple[Expect, ...]
    # Each search's rows come in order.
    ordered: bool = True
    # Only this many rows are taken, of those that the reference returns.
    taken: int | None = None
    # It writes, so it must be a statement of its own.
    writes: bool = False

    def expect(self, search: int) -> Expect:
        return self.expects[search % len(self.expects)]


class Mismatch(Exception):
    """A wrong answer.  The message's first line is its kind."""


def check(condition: object, kind: str, found: object, expected: object) -> None:
    if not condition:
        raise Mismatch(f"{kind}\nfound:     {found!s:.700}\nreference: {expected!s:.700}")


def by_search(rows: Iterable[Row]) -> defaultdict[int, list[Row]]:
    searches = defaultdict(list)
    for row in rows:
        searches[row.query].append(row)
    return searches


def compare(
    query: Query,
    exact: bool,
    found: Sequence[Row],
    reference: Sequence[Row],
    candidates: Callable[[set[int]], Sequence[Row]],
) -> None:
    """Raise Mismatch unless the rows found are a right answer.

    `candidates` gives every row with one of some ids that passes the statement's conditions.
    """
    if query.taken is not None and (
        exact or not any(e.bounded or e.with_ties for e in query.expects)
    ):
        count = min(query.taken, len(reference))
        check(len(found) == count, "row counts differ", len(found), count)
    ours, theirs = by_search(found), by_search(reference)
    for search in sorted(ours if query.taken is not None else {*ours, *theirs}):
        expect = query.expect(search)
        rows, right = (
            sorted(side[search], key=lambda row: row.d, reverse=expect.descending)
            for side in (ours, theirs)
        )
        if query.ordered:
            in_order = [row.d for row in ours[search]] == [row.d for row in rows]
            check(in_order, "rows are out of order", ours[search], right)
        if query.taken is not None and len(rows) < len(right):
            if not query.ordered:
                continue
            # The cut may fall among tied rows that a later sort has shuffled.
            right, expect = right[: len(rows)], replace(expect, determined=False, window=None)
        compare_search(expect, exact or expect.exact, rows, right)

    def identities(rows: Iterable[Row]) -> Counter[Row]:
        real = (row for row in rows if row.id is not None)
        return Counter(r._replace(x=NULL) if query.expect(r.query).window else r for r in real)

    returned = identities(found)
    others = returned - identities(reference)
    if ids := {row.id for row in others if row.id is not None}:
        allowed = identities(candidates(ids))
        for row, times in returned.items():
            if row in others:
                same = [other for other in allowed if other[:2] == row[:2]]
                check(same, "a row fails its conditions", row, theirs[row.query])
                check(allowed[row], "a row has a wrong value", row, same)
                check(times <= allowed[row], "a row comes twice", row, theirs[row.query])


def compare_search(expect: Expect, exact: bool, rows: list[Row], right: list[Row]) -> None:
    """Compare one search's rows with the reference's, both in the order asked for."""
    # How many rows are padding, and how many have a number, NaN, NULL or -Infinity for d.
    kinds, right_kinds = (
        Counter(
            (r.id is None, r.d[0], r.d[1] == -inf)
            for r in side
            if r.id is not None or not expect.bounded
        )
        for side in (rows, right)
    )
    if expect.with_ties and not exact:
        # The reference's LIMIT is more than its rows before the last tie, and at most all of them.
        least, ahead = (sum(row.d != side[-1].d for row in side) for side in (right, rows))
        enough = expect.bounded or len(rows) > least or not right
        check(enough and ahead < max(len(right), 1), "row counts differ", rows, right)
    elif expect.bounded and not exact:
        check(kinds.total() <= right_kinds.total(), "row counts differ", rows, right)
    else:
        check(len(rows) == len(right) and kinds == right_kinds, "row counts differ", rows, right)

    distances = [row.d for row in rows]
    if exact:
        check(distances == [row.d for row in right], "rows are not the nearest", rows, right)
        if expect.determined:
            check(Counter(rows) == Counter(right), "rows differ", rows, right)
    if expect.distinct_ids:
        check(len({row.id for row in rows}) == len(rows), "a row comes twice", rows, right)
    if expect.distinct_distances:
        check(len(set(distances)) == len(rows), "a distance comes twice", rows, right)
    if expect.window and all(row.id is not None for row in rows):
        values = sorted(zip(distances, expect.window(distances), strict=True))
        check(sorted(r[2:] for r in rows) == values, "a window's value is wrong", rows, right)


def recall(query: Query, found: Sequence[Row], reference: Sequence[Row]) -> float | None:
    """The share of the reference's rows that were found, a tie counting as one."""
    if query.taken is not None or not reference:
        return None
    ours, hits = by_search(found), 0
    for search, right in by_search(reference).items():
        sign = -1 if query.expect(search).descending else 1
        last = max((sign * row.d[0], sign * row.d[1]) for row in right)
        near = sum((sign * row.d[0], sign * row.d[1]) <= last for row in ours[search])
        hits += min(near, len(right))
    return hits / len(reference)
