"""Each system's best throughput on one core, at recall@10 of 0.90 to 0.99 and at k = 100."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from bench.datasets import Dataset
from bench.extensions import Batchivf, Hnsw, Ivfflat
from bench.libraries import Faiss, FaissReduced, Lance, Library, Lorann, Scann, SymphonyQG
from bench.plot import Curves, plot
from bench.report import Row, Target, recall_target
from bench.run import Run
from bench.sweep import BATCH, Point, Sweep, System, interleave, one_by_one, retime

LEVELS = (0.90, 0.95, 0.99)
PLOT_LEVELS = (0.975,)
USUAL = 0.95
MANY = 100
SINGLES = 50


@dataclass
class Results:
    """Each system's timed settings on one data set.  The first is batchivf, then its twin."""

    systems: list[System]
    points: Curves

    def best(self, name: str, level: float) -> Point | None:
        reached = [point for point in self.points.get(name, []) if point.recall >= level]
        return max(reached, key=lambda point: point.qps, default=None)

    def lead(self, kind: type, level: float, aim: float, ours: int = 0) -> Target | None:
        """Compare batchivf with the fastest system of a kind."""
        rivals = (self.best(s.name, level) for s in self.systems if isinstance(s, kind))
        theirs = max((point.qps for point in rivals if point), default=None)
        mine = self.best(self.systems[ours].name, level)
        return Target(mine.qps / theirs, aim) if mine and theirs else None


def peers(run: Run, data: Dataset) -> list[System]:
    makers: dict[str, Callable[[Dataset], System]] = {
        "faiss": Faiss,
        "faiss-reduced": FaissReduced,
        "symphonyqg": SymphonyQG,
        "lorann": Lorann,
        "scann": Scann,
        "lance": Lance,
        "hnsw": partial(Hnsw, run.cluster),
        "ivfflat": partial(Ivfflat, run.cluster),
    }
    return [makers[name](data) for name in run.peers]


def by_system(entries: list[tuple[System, Point]], timed: list[Point]) -> Curves:
    points: Curves = {}
    for (system, _), point in zip(entries, timed, strict=True):
        points.setdefault(system.name, []).append(point)
    return points


def compete(run: Run, ours: Batchivf, others: list[System]) -> tuple[Results, Point]:
    """Sweep every system, then time the finalists and batchivf's defaults together."""
    sweep = Sweep(ours)
    default = sweep.measure({})
    twin = ours.with_real_arrays()
    entries: list[tuple[System, Point]] = []
    for system in (ours, *others):
        system_sweep = sweep if system is ours else Sweep(system)
        for level in LEVELS + PLOT_LEVELS if run.plot and system.shares_work else LEVELS:
            finalists = system_sweep.fastest(level)[: None if level in LEVELS else 1]
            entries += [(system, point) for point in finalists]
            if system is ours and level in LEVELS:
                entries += [(twin, point) for point in finalists[:1]]
        # A system's first setting finds the caches cold, and that one is for the lowest recall.
        if system is ours:
            entries += [(twin, default), (ours, default)]
    timed = retime(entries, run.rounds)
    results = Results([ours, twin, *others], by_system(entries, timed))
    return results, results.points[ours.name][-1]


def compete_for_many(run: Run, ours: Batchivf, others: list[System]) -> Results:
    """The same for many neighbours, at one recall and among the libraries."""
    libraries = [system for system in others if isinstance(system, Library)]
    systems = [system.with_k(MANY) for system in (ours, *libraries)]
    entries = [(system, point) for system in systems for point in Sweep(system).fastest(USUAL)]
    return Results(systems, by_system(entries, retime(entries, run.rounds)))


def throughput_rows(results: Results, many: Results) -> list[Row]:
    rows: list[Row] = []
    for system in results.systems:
        points = {f"{level:.2f}": results.best(system.name, level) for level in LEVELS}
        points[f"k = {MANY}"] = many.best(system.name, USUAL)
        rows.append(
            {"system": system.name}
            | {f"q/s at {at}": point and point.qps for at, point in points.items()}
            | {f"setting for {at}": p and f"{p.label} ({p.recall:.3f})" for at, p in points.items()}
        )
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
        slower = build.seconds / results.systems[0].build({}).seconds
        is_graph = isinstance(system, SymphonyQG | Hnsw)
        rows.append(
            {
                "system": system.name,
                "single query, ms": 1000 * seconds / SINGLES,
                "batch / singles": Target(gain, 3) if ours else f"{gain:.2f}x",
                "build, CPU s": build.seconds,
                "build / batchivf's": Target(slower, 3) if is_graph else f"{slower:.2f}x",
                "size / vectors": Target(size, at_most=2.2) if ours else f"{size:.2f}x",
            }
        )
    return rows


def ratio_row(data: Dataset, results: Results, many: Results) -> Row:
    return {
        "data": data.name,
        "the fastest library at 0.95": results.lead(Library, USUAL, 1.25),
        "at 0.99": results.lead(Library, 0.99, 1),
        f"at k = {MANY}": many.lead(Library, USUAL, 1),
        "FAISS's best at 0.95": results.lead(Faiss, USUAL, 2),
        "the same, with real[] in": results.lead(Faiss, USUAL, 1, ours=1),
    }


def default_row(ours: Batchivf, results: Results, default: Point) -> Row:
    swept = results.best(ours.name, USUAL) or default
    return {
        "data": ours.data.name,
        "index": f"{ours.info('quantizer')}, {ours.info('lists')} lists",
        "reduced to": ours.stat("reduced_dimensions"),
        "graph": "yes" if ours.stat("graph_nodes") else "no",
        "recall": recall_target(default.recall, at_most=0.975),
        "q/s": default.qps,
        "of the best at 0.95": Target(default.qps / swept.qps, 0.8),
    }


def measure(run: Run) -> None:
    ratios: list[Row] = []
    defaults: list[Row] = []
    curves = {}
    for data in run.datasets():
        ours, others = run.batchivf(data), peers(run, data)
        results, default = compete(run, ours, others)
        many = compete_for_many(run, ours, others)
        title = f"{data.name}, {len(data.base):,} x {data.dimensions}, {data.metric}"
        run.report.table(f"{title}: batches of {BATCH:,}", throughput_rows(results, many))
        run.report.table(f"{title}: at recall 0.95", cost_rows(results, run.short_rounds))
        ratios.append(ratio_row(data, results, many))
        defaults.append(default_row(ours, results, default))
        curves[title] = results.points
    run.report.table("batchivf's throughput as a multiple of the peers'", ratios)
    run.report.table("batchivf with no settings", defaults)
    if run.plot:
        plot(curves, run.report.path.with_suffix(".png"))
