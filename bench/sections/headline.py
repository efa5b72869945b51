"""Each system's best throughput at recall@10 of 0.90, 0.95 and 0.99, on one core."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from bench.datasets import Dataset
from bench.extensions import Batchivf, Hnsw, Ivfflat
from bench.libraries import Faiss, Lance, Scann
from bench.plot import Curves, plot
from bench.report import Row, Target, recall_target
from bench.run import Run
from bench.sweep import BATCH, Point, Sweep, System, interleave, one_by_one, retime

LEVELS = (0.90, 0.95, 0.99)
PLOT_LEVELS = (0.975,)
SINGLES = 50


@dataclass
class Results:
    """Each system's timed settings on one data set."""

    systems: list[System]
    points: Curves

    def best(self, name: str, level: float) -> Point | None:
        reached = [point for point in self.points.get(name, []) if point.recall >= level]
        return max(reached, key=lambda point: point.qps, default=None)


def peers(run: Run, data: Dataset) -> list[System]:
    makers: dict[str, Callable[[Dataset], System]] = {
        "faiss": Faiss,
        "scann": Scann,
        "lance": Lance,
        "hnsw": partial(Hnsw, run.cluster),
        "ivfflat": partial(Ivfflat, run.cluster),
    }
    return [makers[name](data) for name in run.peers]


def compete(run: Run, ours: Batchivf) -> tuple[Results, Point]:
    """Sweep every system, then time the finalists and batchivf's defaults together."""
    sweep = Sweep(ours)
    default = sweep.measure({})
    twin, others = ours.with_real_arrays(), peers(run, ours.data)
    entries: list[tuple[System, Point]] = [(ours, default), (twin, default)]
    entries += [(ours, point) for point in sweep.fastest(default.recall)]
    for system in (ours, *others):
        system_sweep = sweep if system is ours else Sweep(system)
        for level in LEVELS + PLOT_LEVELS if run.plot and system.shares_work else LEVELS:
            finalists = system_sweep.fastest(level)[: None if level in LEVELS else 1]
            entries += [(system, point) for point in finalists]
            if system is ours and level in LEVELS:
                entries += [(twin, point) for point in finalists[:1]]

    timed = retime(entries, run.rounds)
    points: Curves = {}
    for (system, _), point in zip(entries, timed, strict=True):
        points.setdefault(system.name, []).append(point)
    return Results([ours, twin, *others], points), timed[0]


def throughput_rows(results: Results) -> list[Row]:
    rows: list[Row] = []
    for system in results.systems:
        row: dict[str, object] = {"system": system.name}
        for level in LEVELS:
            point = results.best(system.name, level)
            row[f"q/s at {level:.2f}"] = point.qps if point else "not reached"
        for level in LEVELS:
            point = results.best(system.name, level)
            row[f"setting for {level:.2f}"] = point and f"{point.label} ({point.recall:.3f})"
        rows.append(row)
    return rows


def cost_rows(results: Results, rounds: int) -> list[Row]:
    """Describe each system's index, and its single queries, at its setting for recall 0.95."""
    chosen = {s: point for s in results.systems if (point := results.best(s.name, 0.95))}
    jobs = {
        system: partial(one_by_one, system.prepare(point.setting), system.data.queries[:SINGLES])
        for system, point in chosen.items()
    }
    rows: list[Row] = []
    for system, seconds in interleave(jobs, rounds).items():
        build, gain = system.build(chosen[system].setting), chosen[system].qps * seconds / SINGLES
        size, ours = build.size / system.data.base.nbytes, system is results.systems[0]
        rows.append(
            {
                "system": system.name,
                "single query, ms": 1000 * seconds / SINGLES,
                "batch / singles": Target(gain, 3) if ours else f"{gain:.2f}x",
                "build, CPU s": build.seconds,
                "size, MB": build.size / 1e6,
                "size / vectors": Target(size, at_most=1.3) if ours else f"{size:.2f}x",
            }
        )
    return rows


def ratio_rows(data: Dataset, results: Results) -> list[Row]:
    rows: list[Row] = []
    for ours in results.systems[:2]:
        for peer in results.systems[2:]:
            row: dict[str, object] = {"data": data.name, "system": ours.name, "peer": peer.name}
            for level in LEVELS:
                mine, theirs = results.best(ours.name, level), results.best(peer.name, level)
                if mine and theirs:
                    ratio = mine.qps / theirs.qps
                    aimed = peer.name in ("FAISS", "ScaNN") and level >= 0.95
                    row[f"at {level:.2f}"] = Target(ratio, 1) if aimed else f"{ratio:.2f}x"
            if ours is results.systems[0] or peer.name == "FAISS":
                rows.append(row)
    return rows


def measure(run: Run) -> None:
    ratios: list[Row] = []
    defaults: list[Row] = []
    curves = {}
    for data in run.datasets():
        ours = run.batchivf(data)
        results, default = compete(run, ours)
        title = f"{data.name}, {len(data.base):,} x {data.dimensions}, {data.metric}"
        run.report.table(f"{title}: batches of {BATCH:,}", throughput_rows(results))
        run.report.table(f"{title}: at recall 0.95", cost_rows(results, run.short_rounds))
        ratios += ratio_rows(data, results)
        swept = results.best(ours.name, default.recall) or default
        defaults.append(
            {
                "data": data.name,
                "index": f"{ours.info('quantizer')}, {ours.info('lists')} lists",
                "recall": recall_target(default.recall, at_most=0.985),
                "q/s": default.qps,
                "of the best swept at that recall": Target(default.qps / swept.qps, 0.75),
            }
        )
        curves[title] = results.points
    if ratios:
        run.report.table("Throughput against each peer's best, by recall@10", ratios)
    run.report.table("batchivf with no settings", defaults)
    if run.plot:
        plot(curves, run.report.path.with_suffix(".png"))
