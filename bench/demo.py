"""A first look: index Fashion-MNIST on a throw-away cluster, and search it in batches."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from bench import sources
from bench.client import Client
from bench.report import markdown
from bench.sources import Floats, Ints
from bench.sweep import BATCH, K, interleave, one_by_one, seconds
from bench.truth import nearest
from tools.cluster import Cluster
from tools.server import Server
from tools.vectors import Connection, copy_rows

CLASSES = (
    "t-shirt",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "boot",
)
WANTED = "sneaker"
SINGLES = 50

CREATE_INDEX = "CREATE INDEX ON items USING batchivf (kind, embedding array_l2_ops)"
SEARCH = """SELECT query_index, rank, distance, (item).id, (item).kind
FROM batchivf_search(NULL::items, 'embedding', %s, k => {k}{filter})"""
FILTER = f",\n                     filter => 'kind = $1', params => '{{{WANTED}}}'"


def step(title: str) -> None:
    print(f"\n== {title}\n", flush=True)


def load(conn: Connection, images: Floats, labels: Ints) -> None:
    conn.execute("CREATE EXTENSION batchivf")
    conn.execute("CREATE TABLE items (id int PRIMARY KEY, kind text, embedding real[])")
    for label, kind in enumerate(CLASSES):
        ids = np.flatnonzero(labels == label)
        conn.execute(f"ALTER TABLE items ALTER kind SET DEFAULT '{kind}'")
        copy_rows(conn, "items", id=ids, embedding=images[ids])
    conn.execute("VACUUM ANALYZE items")


def build(cluster: Cluster) -> None:
    """Create the index on one connection, and print its progress from another."""
    query = """SELECT phase, coalesce(10 * (10 * tuples_done / nullif(tuples_total, 0)),
                                      10 * (10 * blocks_done / nullif(blocks_total, 0)))
               FROM pg_stat_progress_create_index"""
    print(CREATE_INDEX)
    start, shown = time.monotonic(), None
    with ThreadPoolExecutor(1) as pool, cluster.connect() as conn:
        building = pool.submit(cluster.execute, CREATE_INDEX)
        while not building.done():
            if (state := conn.execute(query).fetchone()) and state != shown:
                shown, done = state, "" if state[1] is None else f", {state[1]}%"
                print(f"{time.monotonic() - start:6.1f} s  {state[0]}{done}", flush=True)
            time.sleep(0.1)
        building.result()
    print(f"{time.monotonic() - start:6.1f} s  done")


def show(conn: Connection, queries: Floats, filter_text: str) -> None:
    """Print a search, the first rows of its answer, and its plan."""
    print(SEARCH.format(k=K, filter=filter_text).replace("%s", ":queries"), end="\n\n")
    cursor = conn.execute(SEARCH.format(k=3, filter=filter_text), [queries[:2]])
    names = [column.name for column in cursor.description or ()]
    print("The nearest three for the first two queries:\n")
    print(markdown([dict(zip(names, row, strict=True)) for row in cursor]), end="\n\n")
    explain = "EXPLAIN (ANALYZE, COSTS OFF, BUFFERS OFF) " + SEARCH.format(k=K, filter=filter_text)
    print(*(line for (line,) in conn.execute(explain, [queries])), sep="\n")


def main() -> None:
    step("Building the extension and starting a throw-away cluster")
    with Cluster(Server.find().install(), {"shared_buffers": "512MB"}) as cluster:
        client = Client(cluster)
        print(cluster.server.config("version"))
        images, labels = sources.fashion("train")
        queries = sources.fashion("t10k")[0][:BATCH]
        step(f"Loading Fashion-MNIST: {len(images):,} images of {images.shape[1]} pixels")
        print(f"{seconds(partial(load, client.conn, images, labels)):6.1f} s")
        step("Indexing")
        build(cluster)

        rows = []
        matching = np.flatnonzero(labels == CLASSES.index(WANTED))
        only = {"filter": "kind = $1", "params": f"{{{WANTED}}}"}
        for title, text, arguments, ids in (
            ("all items", "", {}, None),
            (f"{WANTED}s only", FILTER, only, matching),
        ):
            step(f"Searching {len(queries):,} other images among {title}")
            show(client.conn, queries, text)
            search = partial(client.search, "items", arguments={"k": K, **arguments})
            jobs: dict[str, Callable[[], object]] = {
                "batch": partial(search, queries),
                "singles": partial(one_by_one, search, queries[:SINGLES]),
            }
            times, found = interleave(jobs, 2), search(queries).matrix(len(queries), K)
            rows.append(
                {
                    "among": title,
                    f"recall@{K}": nearest(images, queries, "l2", 2 * K, ids).recall(found, K),
                    "queries per second, as a batch": len(queries) / times["batch"],
                    "one by one": SINGLES / times["singles"],
                }
            )
        step("Recall against exact search, and speed from the client")
        print(markdown(rows))


if __name__ == "__main__":
    main()
