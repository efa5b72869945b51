"""Compares generated statements with what PostgreSQL answers without the index."""

import argparse
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from tools.cluster import Cluster
from tools.differential.answers import check_answers
from tools.differential.cases import SHAPES, Plan
from tools.differential.session import CLUSTER_SETTINGS, Session
from tools.differential.timing import check_times, timing_plan
from tools.package import unpacked, write_archive
from tools.server import FLAVORS, Server


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="make differential", description=__doc__, epilog=f"Shapes: {', '.join(SHAPES)}"
    )
    add = parser.add_argument
    add("--count", type=int, help="statements: 100,000, or 2,000 with --times")
    add("--seed", type=int, default=0)
    add("--revision", help="test this git revision, and not the checkout")
    add("--flavor", choices=FLAVORS, default="plain", help="how the extension is compiled")
    shapes: dict[str, Any] = {"nargs": "+", "default": [], "choices": SHAPES, "metavar": "SHAPE"}
    add("--only", **shapes, help="only statements with one of these shapes")
    add("--skip", **shapes, help="no statement with any of these")
    add("--numbers", type=int, nargs="+", default=[], help="only these statements of the run")
    add("--times", action="store_true", help="compare times, and not answers")
    add("--rows", type=int, default=100_000, help="the size of the table, with --times")
    add("--failures", type=int, default=5, help="stop after this many")
    add("--save", type=Path, help="write each failure to a file in this folder, and not out")
    return parser.parse_args()


def make_plan(options: argparse.Namespace) -> Plan:
    count = options.count or (2000 if options.times else 100_000)
    plan = Plan(
        count,
        options.seed,
        skipped=frozenset(options.skip),
        wanted=frozenset(options.only),
        numbers=frozenset(options.numbers),
    )
    return timing_plan(plan, options.rows) if options.times else plan


def main() -> None:
    options = parse_options()

    def show(number: int, script: str) -> None:
        if options.save:
            options.save.mkdir(parents=True, exist_ok=True)
            (options.save / f"{options.seed}-{number}.sql").write_text(script)
        print(script.partition("\n")[0] if options.save else script, flush=True)

    with ExitStack() as stack:
        server = Server.find(flavor=options.flavor)
        if options.revision:
            archive = Path(stack.enter_context(tempfile.TemporaryDirectory()), "source.tar")
            write_archive(options.revision, archive)
            server = stack.enter_context(unpacked(server, archive))
        cluster = stack.enter_context(Cluster(server.install(), CLUSTER_SETTINGS))
        session = stack.enter_context(closing(Session(cluster)))
        plan = make_plan(options)
        start = time.monotonic()
        check = check_times if options.times else check_answers
        report = check(session, plan, options.failures, show)
    # The shares that a run must reach are those of the whole mix of shapes.
    problems = [] if plan.wanted or plan.numbers or report.failures else report.shortfalls()
    print(report.table(), *problems, sep="\n")
    print(f"{len(report.failures)} failed, in {time.monotonic() - start:.0f} s")
    sys.exit(1 if report.failures or problems else 0)


if __name__ == "__main__":
    main()
