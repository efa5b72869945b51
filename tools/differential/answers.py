"""Runs statements with the index and without, and compares their rows."""

from dataclasses import replace

import psycopg

from tools.differential.cases import Case, Plan, cases
from tools.differential.comparison import Mismatch, Row, compare, recall
from tools.differential.report import Outcome, Report, Show
from tools.differential.session import Session
from tools.differential.statements import ACCURACIES, Statement

LEAST_SHARES = {"compared": 0.95, "searched": 0.5, "read lists": 0.4, "batched": 0.15}


def fails_without_index(session: Session, statement: Statement) -> bool:
    """Whether PostgreSQL's own plan fails when the statement is sent as the tested one was.

    A generic plan, for one, may evaluate an expression to prune partitions before its guard.
    """
    if "function" in statement.shapes:
        return False
    try:
        session.run(statement.tested("batchivf.enable_scan = off"))
    except psycopg.Error as error:
        return isinstance(error, psycopg.DataError)
    return False


def judge(session: Session, statement: Statement) -> Outcome:
    outcome, query = Outcome(), statement.delivery.query

    def candidates(ids: set[int]) -> list[Row]:
        return session.run(statement.candidates(ids))[-1]

    with session.rival(statement.rival):
        try:
            reference = session.run(statement.reference())[-1]
        except psycopg.DataError:
            return outcome
        except psycopg.Error as error:
            return replace(outcome, fault=f"the reference is invalid\n{error}")
        try:
            found = statement.delivery.rows(session.run(statement.tested(), explain=True))
        except psycopg.Error as error:
            if fails_without_index(session, statement):
                return outcome
            return replace(outcome, fault=f"an error that the reference does not raise\n{error}")
        except Mismatch as mismatch:
            return replace(outcome, fault=str(mismatch))

        outcome.facts += ["compared", *session.index_use()]
        if "default_recall" in statement.shapes and "read lists" in outcome.facts:
            outcome.recall = recall(query, found, reference)
        try:
            compare(query, statement.exact, found, reference, candidates)
        except Mismatch as mismatch:
            outcome.fault = str(mismatch)
        except psycopg.DataError:
            outcome.facts.remove("compared")
        except psycopg.Error as error:
            outcome.fault = f"the query for the candidates is invalid\n{error}"
    return outcome


def shrink(session: Session, case: Case, fault: str) -> Case:
    """Drop each setting that the fault does not need."""
    kind = fault.partition("\n")[0]
    statement = case.statement
    for setting in case.statement.settings:
        if setting not in ACCURACIES[statement.shapes[0]][0]:
            smaller = replace(statement, settings=[s for s in statement.settings if s != setting])
            if (judge(session, smaller).fault or "").partition("\n")[0] == kind:
                statement = smaller
    return replace(case, statement=statement)


def check_answers(session: Session, plan: Plan, most_failures: int, show: Show) -> Report:
    """Judge the plan's statements, until too many have failed."""
    report = Report(LEAST_SHARES)
    for case in cases(session, plan):
        outcome = judge(session, case.statement)
        report.add(shrink(session, case, outcome.fault) if outcome.fault else case, outcome, show)
        if len(report.failures) >= most_failures:
            break
    return report
