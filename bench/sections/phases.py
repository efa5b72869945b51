"""Where a batch's time goes, from perf's call stacks, beside the least that each step takes."""

import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np

from bench.client import npy
from bench.extensions import Batchivf
from bench.report import Row
from bench.run import Run
from bench.sweep import BATCH, K, seconds

# A sample belongs to the innermost of these functions that is on its stack.
PHASES = {
    "reduction_apply": "route",
    "coarse_score": "route",
    "score_one_level": "route",
    "score_two_levels": "route",
    "probe_next": "route",
    "probe_start": "tables",
    "scan_probe_sets": "scan",
    "walk_all": "walk",
    "rerank_candidates": "rerank",
    "ask_filter": "fetch",
    "search_index": "rerank",
}
REST = "input and output"
BATCHES = 60
HERTZ = 1000
CACHE_LINE = 64


def sampled_stacks(pid: int, job: Callable[[], object]) -> list[list[str]]:
    """Return the functions on a process's stack, innermost first, at moments during a job."""
    with tempfile.TemporaryDirectory() as folder:
        data = str(Path(folder, "perf.data"))
        record = ["perf", "record", "-q", f"-F{HERTZ}", "--call-graph=dwarf,32768", f"-p{pid}"]
        with subprocess.Popen([*record, "-m1024", "-o", data]) as recorder:
            time.sleep(1)
            job()
            recorder.send_signal(signal.SIGINT)
        script = ["perf", "script", "--no-inline", "-Fip,sym", "-i", data]
        text = subprocess.run(script, capture_output=True, text=True, check=True).stdout
    samples = (sample.strip().splitlines() for sample in text.strip().split("\n\n"))
    return [[frame.split()[-1].partition(".")[0] for frame in sample] for sample in samples]


def peak_rates() -> tuple[float, float]:
    """Return this core's float products and bytes from memory in a microsecond."""
    square, long = np.ones((2000, 2000), np.float32), np.ones(1 << 27, np.float32)
    multiplying = min(seconds(lambda: square @ square) for _ in range(20))
    reading = min(seconds(lambda: long @ long) for _ in range(5))
    return len(square) ** 3 / multiplying / 1e6, long.nbytes / reading / 1e6


def work_for_a_query(system: Batchivf) -> dict[str, float]:
    call = f"batchivf_search(NULL::{system.table}, 'embedding', %s::bytea)"
    explain = f"EXPLAIN (ANALYZE, FORMAT JSON) SELECT count(*) FROM {call}"
    [(plan,)] = system.client.conn.execute(explain, [npy(system.data.queries[:BATCH])])
    node = plan[0]["Plan"]
    while "Rows Scored" not in node:
        node = node["Plans"][0]
    names = "Rows Scored", "Rows Reranked", "Graph Steps"
    return {name: node.get(name, 0) / BATCH for name in names}


def limits(system: Batchivf, work: dict[str, float]) -> dict[str, float]:
    """An instruction does twice as many 16-bit products as float ones, or thrice the lookups."""
    products, memory = peak_rates()
    code = int(str(system.stat("code_bytes")))
    dimensions, steps = system.data.dimensions, work["Graph Steps"]
    reduced = int(str(system.stat("reduced_dimensions") or 0))
    coded = reduced or dimensions
    return {
        "route": (int(str(system.info("lists"))) * coded + reduced * dimensions) / (2 * products),
        "tables": 16 * coded / products,
        "scan": (work["Rows Scored"] - 32 * steps) * 2 * (code - 8) / (3 * products),
        "walk": steps * (32 * (code + 8) + coded) / memory,
        "rerank": work["Rows Reranked"] * 4 * dimensions / memory,
        "fetch": K * 3 * CACHE_LINE / memory,
        REST: 3 * 4 * dimensions / memory,
    }


def profile(system: Batchivf) -> Row:
    search, queries = system.prepare({}), system.data.queries[:BATCH]
    each = float(np.median([seconds(lambda: search(queries)) for _ in range(9)])) / BATCH * 1e6
    pid = system.client.conn.info.backend_pid
    stacks = sampled_stacks(pid, lambda: [search(queries) for _ in range(BATCHES)])
    counts = Counter(next((PHASES[f] for f in stack if f in PHASES), REST) for stack in stacks)
    work = work_for_a_query(system)
    spent = {phase: count / HERTZ / BATCHES / BATCH * 1e6 for phase, count in counts.items()}
    return (
        {"data": system.data.name, "from the client": each}
        | {
            phase: f"{spent[phase]:.1f} ({limit:.2f})" if phase in spent else None
            for phase, limit in limits(system, work).items()
        }
        | {name.lower(): count for name, count in work.items()}
    )


def measure(run: Run) -> None:
    if not shutil.which("perf"):
        print("This section needs perf: apt-get install linux-perf\n")
        return
    rows = [profile(run.batchivf(data)) for data in run.datasets()]
    run.report.table("Microseconds for a query, and in brackets the processor's limit", rows)
