"""Runs the tests: unit programs, pg_regress, isolation specs and pytest, and counts them."""

import argparse
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from xml.etree import ElementTree

from tools.cache import SOURCE
from tools.cluster import Cluster
from tools.server import FLAVORS, Server

Tally = Counter[str]

KINDS = {
    "unit": "test/*/*_test.c",
    "regress": "sql/*.sql",
    "isolation": "test/specs/*.spec",
    "pytest": "test/*/test_*.py",
    "clients": "test/clients/test_*.py",
}
# The clients' tests need more packages, and run only when named.
DEFAULT_KINDS = ["unit", "regress", "isolation", "pytest"]
DIFF_LINES = 200


@dataclass(frozen=True)
class Driver:
    """One of PostgreSQL's programs that compare a script's output with an expected file."""

    program: str
    inputs: Path


DRIVERS = {
    "regress": Driver("regress/pg_regress", SOURCE),
    "isolation": Driver("isolation/pg_isolation_regress", SOURCE / "test"),
}


def select(wanted: list[str]) -> dict[str, list[Path]]:
    """Find each kind's tests that a wanted kind, room, name or glob matches; by default all."""

    def matches(kind: str, path: Path, pattern: str) -> bool:
        names = [kind, path.stem, path.stem.removeprefix("test_").removesuffix("_test")]
        if kind not in DRIVERS:
            names.append(path.parent.name)
        return any(fnmatch(name, pattern) for name in names)

    # A file that two kinds' patterns match belongs to the later kind.
    kinds = {path: kind for kind, files in KINDS.items() for path in sorted(SOURCE.glob(files))}
    tests = [(kind, path) for path, kind in kinds.items()]
    for pattern in wanted:
        if pattern not in KINDS and not any(matches(*test, pattern) for test in tests):
            sys.exit(f'no test is called "{pattern}"')
    chosen: dict[str, list[Path]] = {}
    for kind, path in tests:
        if any(matches(kind, path, pattern) for pattern in wanted or DEFAULT_KINDS):
            chosen.setdefault(kind, []).append(path)
    return chosen


def run_unit(server: Server, tests: list[Path]) -> Tally:
    programs = [str(test.relative_to(SOURCE).with_suffix("")) for test in tests]
    server.make(*programs)
    tally = Tally()
    for program in programs:
        verdict = "failed" if subprocess.call([server.build_dir / program]) else "passed"
        print(f"{program} ... {verdict}")
        tally[verdict] += 1
    return tally


def run_driver(server: Server, kind: str, tests: list[Path], accept: bool) -> Tally:
    """Run scripts in one database, as `make installcheck` does."""
    driver = DRIVERS[kind]
    program = Path(server.config("pgxs")).parent.parent / "test" / driver.program
    names = [test.stem for test in tests]
    if not server.has_extension("vector"):
        names = [name for name in names if not name.startswith("pgvector")]
    if not names or not program.exists():
        return Tally(skipped=len(tests))

    out = server.home / kind
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    expected = {name: driver.inputs / "expected" / f"{name}.out" for name in names}
    for path in expected.values() if accept else ():
        path.parent.mkdir(exist_ok=True)
        path.touch()
    command = [str(program), f"--inputdir={driver.inputs}", f"--outputdir={out}"]
    command += [f"--bindir={server.bindir}", "--load-extension=batchivf", *names]
    with Cluster(server) as cluster:
        result = subprocess.run(
            command, env=cluster.environment(), stdout=subprocess.PIPE, text=True, check=False
        )
        (out / "server.log").write_text(cluster.log())
    print(re.sub(r"(?m)^(={5}|\(using|[A-Z]+( [A-Z]+)*$).*\n", "", result.stdout).strip())

    if result.returncode:
        show_failure(out)
    if accept:
        for path in out.glob("results/*.out"):
            shutil.copyfile(path, expected[path.stem])
            print(f"wrote {expected[path.stem].relative_to(SOURCE)}: read it before committing")
    passed = len(re.findall(r"(?m)^ok \d|\.\.\. ok ", result.stdout))
    failed = max(len(names) - passed, int(result.returncode != 0))
    return Tally(passed=passed, failed=failed, skipped=len(tests) - len(names))


def show_failure(out: Path) -> None:
    if (diffs := out / "regression.diffs").exists():
        print(*diffs.read_text(errors="replace").splitlines()[:DIFF_LINES], sep="\n")
    crash = r"TRAP:|AddressSanitizer|runtime error:|terminated by signal|^ +#\d+ 0x"
    lines = (out / "server.log").read_text().splitlines()
    print(*[line for line in lines if re.search(crash, line)][:DIFF_LINES], sep="\n")
    print(f"The results, their differences and the server's log are in {out}")


def run_pytest(server: Server, tests: list[Path], arguments: list[str]) -> Tally:
    report = server.home / "pytest.xml"
    report.unlink(missing_ok=True)
    command = [sys.executable, "-m", "pytest", f"--junitxml={report}", f"--flavor={server.flavor}"]
    environment = os.environ | {"PG": str(server.pg_config)}
    status = subprocess.call([*command, *map(str, tests), *arguments], cwd=SOURCE, env=environment)
    tally = Tally()
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
        tags = {child.tag for child in case}
        broken = tags & {"failure", "error"}
        tally["failed" if broken else "skipped" if "skipped" in tags else "passed"] += 1
    tally["failed"] = max(tally["failed"], int(status != 0))
    return tally


def main() -> None:
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    parser = argparse.ArgumentParser(description=__doc__, epilog="What follows -- goes to pytest.")
    parser.add_argument("only", nargs="*", help=f"names, rooms, globs, or {', '.join(KINDS)}")
    parser.add_argument("--servers", nargs="+", default=[None], help="versions or pg_configs")
    parser.add_argument("--flavor", choices=FLAVORS, default="plain")
    parser.add_argument("--accept", action="store_true", help="make the results the expected files")
    options = parser.parse_args(sys.argv[1:split])

    chosen = select(options.only)
    tally = Tally()
    for choice in options.servers:
        server = Server.find(choice, options.flavor)
        for kind, tests in chosen.items():
            print(f"== PostgreSQL {server.version}: {kind}", flush=True)
            if kind == "unit":
                tally += run_unit(server, tests)
            elif kind in ("pytest", "clients"):
                tally += run_pytest(server.install(), tests, sys.argv[split + 1 :])
            else:
                tally += run_driver(server.install(), kind, tests, options.accept)
    skipped = f", {tally['skipped']} skipped" if tally["skipped"] else ""
    print(f"{tally['passed']} passed, {tally['failed']} failed{skipped}")
    sys.exit(1 if tally["failed"] or not tally["passed"] else 0)


if __name__ == "__main__":
    main()
