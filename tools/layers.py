"""Checks the shape of src/: the order of its folders, their sizes, and circles of includes."""

import re
from collections import Counter
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

# A folder may include only those before it.
LAYERS = (
    *("kernels", "types", "work", "model", "calibration", "storage", "graph", "search", "maxsim"),
    *("linking", "training", "index", "table", "parallel", "executor", "planner", "shard"),
    *("function", "api"),
)
# Of the files directly in src/, these lie below every folder, and the rest above them all.
SHARED = ("compat", "settings")
MOST_FILES = 32


def rank(path: Path) -> int:
    if len(path.parts) == 1:
        return -1 if path.stem in SHARED else len(LAYERS)
    return LAYERS.index(path.parts[0])


def problems(src: Path) -> list[str]:
    """Describe each breach. X.c and X.h count as one unit."""
    files = sorted(path.relative_to(src) for path in src.rglob("*.[ch]"))
    sizes = Counter(path.parts[0] for path in files if len(path.parts) > 1)
    if unknown := [folder for folder in sizes if folder not in LAYERS]:
        return [f"{folder}/ has no place in the order of layers" for folder in unknown]

    found = [
        f"{folder}/ has {size} files, more than {MOST_FILES}"
        for folder, size in sizes.items()
        if size > MOST_FILES
    ]
    uses: dict[Path, set[Path]] = {}
    for path in files:
        unit = path.with_suffix("")
        for name in re.findall(r'(?m)^\s*#\s*include "(.+?)"', (src / path).read_text()):
            # The compiler looks beside the file, then in src/, then among PostgreSQL's headers.
            places = ((src / folder / name).resolve() for folder in (path.parent, Path()))
            place = next((place for place in places if place.exists()), None)
            if place is None:
                continue
            header = place.relative_to(src.resolve())
            if rank(header) > rank(path):
                found.append(f"{path} includes {header}, from a later layer")
            elif header.with_suffix("") != unit:
                uses.setdefault(unit, set()).add(header.with_suffix(""))
    return found + circles(uses)


def circles(uses: dict[Path, set[Path]]) -> list[str]:
    """Find circles one at a time, removing an edge of each."""
    found: list[str] = []
    while True:
        try:
            TopologicalSorter({unit: sorted(used) for unit, used in uses.items()}).prepare()
            return found
        except CycleError as error:
            circle = error.args[1][::-1]
            found.append(f"includes form a circle: {' -> '.join(map(str, circle))}")
            uses[circle[0]].remove(circle[1])
