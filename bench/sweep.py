"""Finds each system's fastest settings for a recall, and times them side by side."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import TypeVar

from bench.database import Build
from bench.datasets import Dataset
from bench.sources import Floats, Ints
from tools.cache import cache_dir

K = 10
BATCH = 1000
# A ladder is left once it is this much slower than the best setting for the recall.
PRUNING_MARGIN = 1.5
# A system that answers queries one by one is timed on as many as take about this long.
SLOW_SECONDS = 0.15

Setting = dict[str, str | float]
Key = TypeVar("Key")


class System(ABC):
    """A way to search one data set, with settings that trade speed for recall."""

    name: str
    data: Dataset
    # Whether a batch is faster than its queries; if not, fewer are timed.
    shares_work = True
    # How many queries its recall is measured on.
    queries = BATCH
    # How many of the settings that the sweep found fastest are timed again.
    finalists = 1
    # Names the file in which the sweep's measurements outlive the run.
    cache_name: str | None = None
    # What the sweep ranks settings by.
    clock: Callable[[], float] = time.perf_counter

    @abstractmethod
    def ladders(self) -> Iterable[list[Setting]]:
        """Yield lists of settings, each ordered so that recall and cost rise along it."""

    @abstractmethod
    def build(self, setting: Setting) -> Build:
        """Return what the index behind a setting cost, making it if need be."""

    @abstractmethod
    def prepare(self, setting: Setting) -> Callable[[Floats], Ints]:
        """Return a search with this setting: K ids for each query, padded with -1."""


@dataclass(frozen=True)
class Point:
    """What a setting achieved."""

    setting: Setting
    recall: float
    qps: float

    @property
    def label(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in self.setting.items()) or "defaults"


def rungs(low: int, high: int, ratio: float = 1.08) -> list[int]:
    """Return whole numbers from low to high, each about `ratio` times the last."""
    numbers = [low]
    while numbers[-1] < high:
        numbers.append(min(high, max(numbers[-1] + 1, round(numbers[-1] * ratio))))
    return numbers


def seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def interleave(jobs: Mapping[Key, Callable[[], object]], rounds: int) -> dict[Key, float]:
    """Run the jobs in turn, so that noise falls on all alike, and return each one's best time."""
    times = [{key: seconds(job) for key, job in jobs.items()} for _ in range(rounds)]
    return {key: min(one_round[key] for one_round in times) for key in jobs}


class Sweep:
    """The settings of one system that have been tried."""

    def __init__(self, system: System) -> None:
        self.system = system
        self.points: dict[str, Point] = {}
        self.file = system.cache_name and cache_dir("sweeps") / f"{system.cache_name}.json"
        if self.file and self.file.exists():
            self.points = {k: Point(**v) for k, v in json.loads(self.file.read_text()).items()}

    def measure(self, setting: Setting) -> Point:
        system, key = self.system, json.dumps(setting, sort_keys=True)
        if key not in self.points:
            search, queries = system.prepare(setting), system.data.queries[: system.queries]
            search(queries[:1])
            start = system.clock()
            found = search(queries)
            qps = len(queries) / (system.clock() - start)
            self.points[key] = Point(setting, system.data.truth.recall(found, K), qps)
            if self.file:
                self.file.write_text(json.dumps({k: asdict(p) for k, p in self.points.items()}))
        return self.points[key]

    def fastest(self, level: float, to_beat: float = 0) -> list[Point]:
        """Return the finalists for a recall, from the cheapest rung of each ladder that has it."""
        reached: list[Point] = []
        start: dict[int, int] = {}
        for ladder in self.system.ladders():
            floor = max([to_beat, *(point.qps for point in reached)]) / PRUNING_MARGIN
            rung = self._climb(ladder, level, start.get(len(ladder), 0), floor)
            if rung is not None:
                start[len(ladder)] = rung
                reached.append(self.measure(ladder[rung]))
        return sorted(reached, key=lambda point: -point.qps)[: self.system.finalists]

    def _climb(self, ladder: list[Setting], level: float, rung: int, floor: float) -> int | None:
        """Find the first rung with the recall, by growing steps from a guess and then halving."""
        below, above, step = -1, len(ladder), 1
        while above - below > 1:
            point = self.measure(ladder[rung])
            if point.recall >= level:
                above, rung = rung, max(rung - step, (below + rung) // 2)
            elif point.qps < floor:
                return None
            else:
                below, rung = rung, min(rung + step, (rung + above) // 2)
            step *= 2
        return above if above < len(ladder) else None


def retime(entries: Sequence[tuple[System, Point]], rounds: int) -> list[Point]:
    """Time settings against each other, on the wall clock and from the client."""
    jobs: dict[tuple[str, str], Callable[[], object]] = {}
    counts = {}
    for system, point in entries:
        key = (system.name, point.label)
        count = BATCH if system.shares_work else max(10, int(point.qps * SLOW_SECONDS))
        queries = system.data.queries[: min(count, system.queries)]
        jobs[key], counts[key] = partial(system.prepare(point.setting), queries), len(queries)
    best = interleave(jobs, rounds)
    keys = [(system.name, point.label) for system, point in entries]
    return [
        replace(p, qps=counts[key] / best[key]) for key, (_, p) in zip(keys, entries, strict=True)
    ]


def one_by_one(search: Callable[[Floats], object], queries: Floats) -> None:
    for query in queries:
        search(query[None])
