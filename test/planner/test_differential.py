"""A quick run of the differential tester, and proof that its comparison can fail."""

from contextlib import closing

import pytest

from tools.differential.answers import check_answers
from tools.differential.cases import SHAPES, Plan
from tools.differential.comparison import NAN, NULL, Expect, Mismatch, Query, Row, compare, number
from tools.differential.searches import row_numbers
from tools.differential.session import CLUSTER_SETTINGS, Session


@pytest.mark.stress
def test_generated_statements(make_cluster, request, scale):
    seed = request.config.getoption("seed")
    plan = Plan(2000 * scale, seed, per_schema=100)
    with closing(Session(make_cluster(CLUSTER_SETTINGS))) as session:
        report = check_answers(session, plan, 1, lambda number, script: print(script))
    print(report.table())
    assert not report.failures, report.failures[0].partition("\n")[0]
    assert not report.shortfalls()
    assert not {shape for shape in SHAPES if not report.counts[shape]["compared"]}


def rows(*pairs, x=()):
    values = [*map(number, x), *[NULL] * len(pairs)]
    return [Row(1, id, number(d), values[n]) for n, (id, d) in enumerate(pairs)]


CANDIDATES = rows((1, 0.1), (2, 0.2), (3, 0.2), (4, 0.4), (5, float("nan")), (6, None))
NEAREST = CANDIDATES[:2]


def judge(found, exact=False, reference=NEAREST, taken=None, **expect):
    query = Query("", (Expect(**expect),), taken=taken)
    compare(query, exact, found, reference, lambda ids: [r for r in CANDIDATES if r.id in ids])


def test_right_answers_pass():
    assert [row.d for row in CANDIDATES[-2:]] == [NAN, NULL]
    judge(rows((1, 0.1), (3, 0.2)), exact=True)
    judge(rows((2, 0.2), (4, 0.4)))
    judge(rows((2, 0.2)), bounded=True)
    judge(rows((1, 0.1)), exact=True, taken=1)
    judge(rows((1, 0.1), (4, 0.4)), reference=CANDIDATES[:3], with_ties=True)
    judge(rows((2, 0.2), (4, 0.4), x=[1, 2]), window=row_numbers)


@pytest.mark.parametrize(
    ("kind", "found", "options"),
    [
        ("row counts differ", rows((1, 0.1)), {}),
        ("row counts differ", [], {}),
        ("row counts differ", [], {"taken": 1}),
        ("row counts differ", rows((1, 0.1), (6, None)), {}),
        ("row counts differ", rows((1, 0.1)), {"bounded": True, "exact": True}),
        ("row counts differ", CANDIDATES[:3], {"bounded": True}),
        ("row counts differ", rows((1, 0.1)), {"with_ties": True}),
        ("row counts differ", [*NEAREST, NEAREST[0]._replace(query=2)], {}),
        ("out of order", NEAREST[::-1], {}),
        ("out of order", NEAREST, {"descending": True}),
        ("not the nearest", rows((1, 0.1), (4, 0.4)), {"exact": True}),
        ("rows differ", rows((1, 0.1), (3, 0.2)), {"exact": True, "determined": True}),
        ("fails its conditions", rows((1, 0.1), (9, 0.2)), {"exact": True}),
        ("wrong value", rows((1, 0.1), (4, 0.3)), {}),
        ("wrong value", rows((1, 0.1), (2, 0.2), x=[7]), {}),
        ("row comes twice", rows((1, 0.1), (1, 0.1)), {}),
        ("distance comes twice", CANDIDATES[1:3], {"distinct_distances": True}),
        ("window's value", rows((1, 0.1), (2, 0.2), x=[1, 3]), {"window": row_numbers}),
    ],
)
def test_wrong_answers_fail(kind, found, options):
    with pytest.raises(Mismatch, match=kind):
        judge(found, **options)
