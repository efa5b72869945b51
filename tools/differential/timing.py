"""Finds statements that take over twice as long, plus a millisecond, as without the index."""

from dataclasses import replace
from statistics import median

import psycopg

from tools.differential.cases import Plan, cases
from tools.differential.report import Outcome, Report, Show
from tools.differential.schemas import STATISTICS
from tools.differential.session import Session
from tools.differential.statements import Statement

FACTOR, SLACK_MS = 2, 1
# Within this factor at the first try, when either side may be cold, a statement is not timed again.
CLEARLY_FAST = 1.5
# A statement that was too slow when warm is timed this many more times on each side, in turn.
ROUNDS = 5
# One that takes longer than this without the index is left out.
LONGEST_REFERENCE_MS = 1000
# One that takes this many times as long as it may is cut off, and counts as that.
PATIENCE = 5
MOST_PER_SCHEMA = 100
LEAST_SHARES = {"compared": 0.85, "searched": 0.4}
# The function ignores batchivf.enable_scan, and writes would change the table between timings.
UNTIMED = frozenset({"function", "update", "inserted", "locks_counted"})


def timing_plan(plan: Plan, rows: int) -> Plan:
    """Even a short run gets a schema with each state of the statistics."""
    per_schema = min(MOST_PER_SCHEMA, -(-plan.count // len(STATISTICS)))
    return replace(plan, rows=rows, per_schema=per_schema, skipped=plan.skipped | UNTIMED)


def allowed(reference_ms: float) -> float:
    return FACTOR * reference_ms + SLACK_MS


def timed(
    session: Session, statement: Statement, enable_scan: str, most_ms: float, explain: bool = False
) -> float:
    """Milliseconds for planning and running the statement, up to a limit."""
    settings = f"batchivf.enable_scan = {enable_scan}", f"statement_timeout = {most_ms:.0f}"
    try:
        return session.time(statement.tested(*settings), explain)
    except psycopg.errors.QueryCanceled:
        return most_ms


def judge(session: Session, statement: Statement) -> Outcome:
    outcome = Outcome()
    try:
        off = timed(session, statement, "off", LONGEST_REFERENCE_MS)
    except psycopg.DataError:
        return outcome
    if off >= LONGEST_REFERENCE_MS:
        return outcome

    most = max(PATIENCE * allowed(off), 200)
    try:
        # This run warms the backend, and tells what the index did.
        on = timed(session, statement, "on", most, explain=True)
        outcome.facts += ["compared", *session.index_use()]
        if on <= CLEARLY_FAST * off:
            return outcome
        on, off = (timed(session, statement, side, most) for side in ("on", "off"))
        if on <= allowed(off):
            return outcome
        rounds = [
            (timed(session, statement, "on", most), timed(session, statement, "off", most))
            for _ in range(ROUNDS)
        ]
    except psycopg.Error as error:
        return replace(outcome, fault=f"an error that the reference does not raise\n{error}")
    on, off = map(median, zip(*rounds, strict=True))
    if on > allowed(off):
        cut = "over " if on >= most else ""
        outcome.fault = f"{cut}{on:.1f} ms with the index, and {off:.1f} ms without"
    return outcome


def check_times(session: Session, plan: Plan, most_failures: int, show: Show) -> Report:
    """Time the plan's statements, until too many have been slow."""
    report = Report(LEAST_SHARES)
    for case in cases(session, plan):
        report.add(case, judge(session, case.statement), show)
        if len(report.failures) >= most_failures:
            break
    return report
