"""Runs the examples of docs/python.md, and works out what they should find."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tools.cache import SOURCE
from tools.cluster import Cluster
from tools.vectors import Array

DATABASE = "shop"
QUERIES = np.random.default_rng(0).random((100, 3))


def blocks(heading: str, language: str = "python", page: str = "python") -> list[str]:
    """Return the code blocks between a heading and the next."""
    text = (SOURCE / "docs" / f"{page}.md").read_text()
    [section] = [s for s in re.split(r"(?m)^#+ ", text) if s.startswith(f"{heading}\n")]
    found = re.findall(rf"(?ms)^```{language}\n(.*?)^```", section)
    assert found, f'"{heading}" has no {language} example'
    return found


def nearest(ids: Array, vectors: Array, queries: Array, k: int) -> list[tuple[int, int]]:
    """Return (query_index, id) of each query's k nearest rows under L2, by brute force."""
    differences = queries.astype("f4")[:, None].astype("f8") - vectors.astype("f4")
    order = np.argsort((differences**2).sum(axis=2), axis=1, kind="stable")[:, :k]
    return [(n, int(ids[row])) for n, rows in enumerate(order, 1) for row in rows]


class Shop:
    """The database that the examples use, and a folder to run them in."""

    def __init__(self, cluster: Cluster, folder: Path) -> None:
        self.cluster = cluster
        self.folder = folder
        cluster.execute(f"DROP DATABASE IF EXISTS {DATABASE} WITH (FORCE)")
        cluster.create_database(DATABASE, extension=False)

    def run(
        self,
        *parts: str,
        result: str = "None",
        launcher: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
    ) -> Any:
        """Run the page's set-up and these parts in a new Python, and return `result`'s value."""
        answer = self.folder / "result.json"
        save = f"import json; json.dump({result}, open({str(answer)!r}, 'w'), default=int)"
        script = self.folder / "example.py"
        script.write_text("\n".join([*blocks("Python, ORMs and other clients"), *parts, save]))
        path = os.pathsep.join([str(SOURCE / "python" / "src"), str(self.folder)])
        variables = {**self.cluster.environment(), "PYTHONPATH": path, **(environment or {})}
        command = [*launcher, sys.executable, str(script)]
        subprocess.run(command, cwd=self.folder, env=variables, check=True)
        return json.loads(answer.read_text())

    def expected(self, rows: str = "items") -> list[list[int]]:
        """Return [query_index, id] of the 5 nearest of "SELECT FROM rows" to the page's queries."""
        found = self.cluster.execute(f"SELECT id, embedding FROM {rows}", DATABASE)
        ids, vectors = map(np.array, zip(*found, strict=True))
        return [list(pair) for pair in nearest(ids, vectors, QUERIES, 5)]
