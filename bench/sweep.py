"""Finds each system's fastest settings for a recall, and times them side by side."""

import json
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from typing import TypeVar

from bench.database import Build
from bench.datasets import Dataset
from bench.sources import Floats, Ints
from tools.cache import cache_dir

K = 10
BATCH = 1000
# A ladder is left once it is this much slower than the best setting for the recall.
PRUNING_MARGIN = 1.5
NOISE_MARGIN = 2
# A system that answers queries one by one is timed on as many as take about this long.
SLOW_SECONDS = 0.15

Setting = dict[str, str | float]
Key = TypeVar("Key")


class System(ABC):
    """A way to search one data set, with settings that trade speed for recall."""

    name: str
    data: Dataset
    k = K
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
        """Return a search with this setting: k ids for each query, padded with -1."""

    def with_k(self, k: int) -> "System":
        """Return the same system and indexes, asked for another number of neighbours."""
        twin = copy(self)
        twin.k = k
        return twin


@dataclass(frozen=True)
class Point:
    """What a setting achieved."""

    setting: Setting
    recall: float
    qps: float
    quiet: bool = False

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


def interleave(
    jobs: Mapping[Key, Callable[[], object]],
    rounds: int,
    summary: Callable[[list[float]], float] = median,
) -> dict[Key, float]:
    """Run the jobs in turn, so that noise falls on all alike, and sum up each one's times."""
    times = [{key: seconds(job) for key, job in jobs.items()} for _ in range(rounds)]
    return {key: summary([one_round[key] for one_round in times]) for key in jobs}


class Sweep:
    """The settings of one system that have been tried."""

    def __init__(self, system: System) -> None:
        self.system = system
        self.points: dict[str, Point] = {}
        name = f"{system.cache_name}-{system.name}-{system.k}.json"
        self.file = system.cache_name and cache_dir("sweeps") / name
        if self.file and self.file.exists():
            self.points = {k: Point(**v) for k, v in json.loads(self.file.read_text()).items()}

    def known(self, setting: Setting) -> Point | None:
        return self.points.get(json.dumps(setting, sort_keys=True))

    def measure(self, setting: Setting) -> Point:
        return self.known(setting) or self._try(setting)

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

        # Speeds that were saved on a busy machine must not decide against a peer's best setting.
        if self.file and self.system.shares_work and is_quiet():
            floor = max((point.qps for point in reached), default=0) / NOISE_MARGIN
            reached = [p if p.quiet or p.qps < floor else self._try(p.setting) for p in reached]
        return sorted(reached, key=lambda point: -point.qps)[: self.system.finalists]

    def _try(self, setting: Setting) -> Point:
        system = self.system
        search, queries = system.prepare(setting), system.data.queries[: system.queries]
        search(queries[:1])
        start = system.clock()
        found = search(queries)
        qps = len(queries) / (system.clock() - start)
        point = Point(setting, system.data.truth.recall(found, system.k), qps, is_quiet())
        self.points[json.dumps(setting, sort_keys=True)] = point
        if self.file:
            self.file.write_text(json.dumps({k: vars(p) for k, p in self.points.items()}))
        return point

    def _climb(self, ladder: list[Setting], level: float, rung: int, floor: float) -> int | None:
        """Find the first rung with the recall, by growing steps from a guess and then halving.

        Nothing more is tried once a rung without the recall is slower than the floor.
        """
        seen = {n: point for n, setting in enumerate(ladder) if (point := self.known(setting))}
        above = min((n for n in seen if seen[n].recall >= level), default=len(ladder))
        below, step = max((n for n in seen if n < above), default=-1), 1
        while above - below > 1:
            if below >= 0 and self.measure(ladder[below]).qps < floor:
                return None
            rung = min(max(rung, below + 1), above - 1)
            if self.measure(ladder[rung]).recall >= level:
                above, rung = rung, max(rung - step, (below + rung) // 2)
            else:
                below, rung = rung, min(rung + step, (rung + above) // 2)
            step *= 2
        return above if above < len(ladder) else None


def is_quiet() -> bool:
    """Tell whether the benchmark has the machine to itself."""
    return os.getloadavg()[0] < 1.5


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
