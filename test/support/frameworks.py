"""What the tests of LangChain and LlamaIndex share."""

import os
import zlib
from contextlib import contextmanager

import numpy as np
import sqlalchemy as sa

from tools.examples import blocks

QUESTIONS = ["first question", "second question"]


def embed(text):
    """Stands in for a model: a vector of 64 dimensions that follows from the text."""
    vector = np.random.default_rng(zlib.crc32(text.encode())).standard_normal(64, np.float32)
    return (vector / np.linalg.norm(vector) * (0.5 + len(text) % 3 / 4)).tolist()


def nearest_notes(question, numbers, k, metric="cosine"):
    """Return the texts of the k nearest of these notes, by brute force."""
    query, rows = np.array(embed(question)), np.array([embed(f"note {n}") for n in numbers])
    distances = {
        "cosine": -(rows @ query) / np.linalg.norm(rows, axis=1),
        "ip": -(rows @ query),
        "l2": np.linalg.norm(rows - query, axis=1),
    }[metric]
    return [f"note {numbers[place]}" for place in np.argsort(distances)[:k]]


def url(cluster, database, driver):
    return f"postgresql+{driver}://postgres@/{database}?host={cluster.host}&port={cluster.port}"


def definitions(conn):
    query = "SELECT indexdef FROM pg_indexes WHERE indexdef LIKE '%USING batchivf%' ORDER BY 1"
    return [row[0].partition("USING batchivf ")[2] for row in conn.execute(query)]


@contextmanager
def statements():
    """Collect the statements and parameters that any engine sends."""
    sent = []

    def note(conn, cursor, statement, parameters, *_):
        sent.append((statement, parameters))

    sa.event.listen(sa.Engine, "before_cursor_execute", note)
    try:
        yield sent
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", note)


def searches(sent):
    """Count the calls of batchivf_search, and the searches in plain SQL."""
    calls = sum("batchivf_search(" in statement for statement, _ in sent)
    return calls, sum("ORDER BY" in statement for statement, _ in sent)


def run_example(heading, cluster, monkeypatch, **names):
    """Run a section of docs/frameworks.md on a bare database, and return its variables."""
    cluster.execute("DROP DATABASE IF EXISTS shop WITH (FORCE)")
    cluster.create_database("shop", extension=False)
    for name in [name for name in os.environ if name.startswith("PG")]:
        monkeypatch.delenv(name)
    for name, value in cluster.environment().items():
        monkeypatch.setenv(name, value)
    exec("\n".join(blocks(heading, page="frameworks")), names)
    return names
