"""The connections that a run uses, and what the server says about the plans that it ran."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from os import sched_yield
from pathlib import Path
from typing import Any

import psycopg

from tools.cluster import Cluster, wait_until
from tools.differential.comparison import Row, number
from tools.differential.schemas import Schema, preamble

CLUSTER_SETTINGS = {
    "max_parallel_workers_per_gather": 0,
    "max_parallel_maintenance_workers": 0,
    "log_min_error_statement": "panic",
    "synchronous_commit": "off",
    "statement_timeout": "120s",
}
# auto_explain reports on the very execution that is judged, be it of a cursor or a write.
EXPLAIN_SETUP = """
    LOAD 'auto_explain';
    SET auto_explain.log_analyze = on; SET auto_explain.log_timing = off;
    SET auto_explain.log_format = json; SET auto_explain.log_level = info"""
EXPLAIN = "SET LOCAL auto_explain.log_min_duration = 0"
# Where, among a few queries' distances in order, bounds are taken from.
RADIUS_RANKS = [1, 2, 3, 5, 8, 13, 30, 60, 150, 400]


def plan_nodes(node: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield node
    for child in node.get("Plans", []) + ([node["Plan"]] if "Plan" in node else []):
        yield from plan_nodes(child)


class Session:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.plans: list[str] = []
        self.connect()

    def connect(self) -> None:
        self.conn, self.other = self.cluster.connect(), self.cluster.connect()
        self.conn.prepare_threshold = self.other.prepare_threshold = None
        self.conn.add_notice_handler(self._keep_plan)
        self.conn.execute(EXPLAIN_SETUP)
        for conn in self.conn, self.other:
            conn.execute("SET search_path = trial, public; SET trial.tenant = 1")

    def close(self) -> None:
        self.conn.close()
        self.other.close()

    def _keep_plan(self, notice: psycopg.errors.Diagnostic) -> None:
        if "BatchIvfScan" in (message := notice.message_primary or ""):
            self.plans.append(message.partition("plan:")[2])

    def create(self, schema: Schema) -> None:
        """Run the schema's script, and read the constants that statements take from its data."""
        for command in preamble(schema) + schema.script:
            self.conn.execute(command)
        points = "SELECT v::text FROM queries WHERE v IS NOT NULL AND id < 16 ORDER BY id"
        schema.points = [point for (point,) in self.conn.execute(points)]
        distance = f"{schema.indexed('t.v')} {schema.operator} {schema.indexed('q.v')}"
        radii = f"""
            SELECT (array_agg({distance} ORDER BY {distance}))[1:{RADIUS_RANKS[-1]}]
            FROM queries q, items t WHERE q.id < 3 GROUP BY q.id ORDER BY q.id"""
        schema.radii = [
            repr(nearest[rank - 1])
            for (nearest,) in self.conn.execute(radii)
            for rank in RADIUS_RANKS
        ]

    def run(self, commands: list[str], explain: bool = False) -> list[list[Row]]:
        """Run a transaction in one round trip, and return the rows of each command that has any."""
        cursor = self._execute(commands, explain)
        results = []
        while True:
            if cursor.pgresult and cursor.pgresult.nfields:
                results.append(
                    [Row(q, i, number(d), number(x)) for q, i, d, x in cursor.fetchall()]
                )
            if not cursor.nextset():
                return results

    def _execute(self, commands: list[str], explain: bool) -> psycopg.Cursor[Any]:
        self.plans.clear()
        if explain:
            commands = [commands[0], EXPLAIN, *commands[1:]]
        try:
            return self.conn.execute(";".join(commands))
        except psycopg.Error:
            self._recover()
            raise

    def _recover(self) -> None:
        if not self.conn.broken:
            self.conn.execute("ROLLBACK; DEALLOCATE ALL")
            return
        self.close()
        wait_until(self._reconnects, "the server to recover from a crash")

    def _reconnects(self) -> bool:
        try:
            self.connect()
        except psycopg.OperationalError:
            return False
        return True

    def index_use(self) -> list[str]:
        """What BatchIvfScan nodes did in the last run, if it was explained."""
        nodes = (node for plan in self.plans for node in plan_nodes(json.loads(plan)))
        scans = [node for node in nodes if node.get("Custom Plan Provider") == "BatchIvfScan"]
        facts = {
            "searched": any(scan.get("Queries") for scan in scans),
            "read lists": any(scan.get("Lists Read") for scan in scans),
            "batched": any(scan.get("Queries", 0) > scan.get("Batches", 0) for scan in scans),
            "workers": any(scan.get("Workers Launched") for scan in scans),
        }
        return [name for name, holds in facts.items() if holds]

    def _processor_ms(self) -> float:
        """The backend's processor time, which Linux brings up to date as it falls asleep."""
        process = Path("/proc", str(self.conn.info.backend_pid))
        while (process / "stat").read_text().rpartition(")")[2].split()[0] == "R":
            sched_yield()
        return int((process / "schedstat").read_text().split()[0]) / 1e6

    def time(self, commands: list[str], explain: bool) -> float:
        """Run a transaction, leave its rows undecoded, and return the backend's milliseconds."""
        start = self._processor_ms()
        self._execute(commands, explain)
        return self._processor_ms() - start

    @contextmanager
    def rival(self, command: str | None) -> Iterator[None]:
        """Keep the command's transaction open in another session."""
        if command:
            self.other.execute(f"BEGIN; {command}")
        try:
            yield
        finally:
            if command:
                self.other.execute("ROLLBACK")
