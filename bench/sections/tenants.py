"""Key and included columns: a tenant for each query, single queries, and very many tenants."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from bench.client import Client, knn, knn_join, npy
from bench.database import MemoryWatch, progress, relation_size, resident_megabytes
from bench.extensions import ITERATIVE
from bench.report import Row, Target, recall_target
from bench.run import Run
from bench.sources import Floats, Ints, normalized
from bench.sweep import BATCH, K, interleave, rungs, seconds
from bench.tenant_peers import IndexForEach, Tenants, WithSelector, tune
from bench.truth import Truth, nearest
from tools.cluster import Cluster
from tools.vectors import Connection, clustered, copy_rows, encode

ROWS, DIMENSIONS, TENANTS = 100_000, 768, 500
MANY_ROWS, SHORT_DIMENSIONS, ROWS_FOR_A_TENANT = 1_000_000, 128, 5
LATENT_DIMENSIONS, TOPICS = 128, 1000
SPECTRUM = 0.65
LOTS = 10_000
RECALL = 0.95
SINGLES = 200
# pgvector answers queries one by one, so it is timed on fewer.
PGVECTOR_QUERIES = 200

PLAIN = "batchivf (embedding array_cosine_ops)"
KEYED = "batchivf (tenant, embedding array_cosine_ops)"


@dataclass(frozen=True)
class Contender:
    """A search that returns K ids for each of the first queries, and their true answers."""

    search: Callable[[], Ints]
    truth: Truth


def embeddings(rng: np.random.Generator, count: int, dimensions: int) -> Floats:
    """Make vectors like a text model's: topics overlap, and variance falls off by a power law.

    The exponent makes an unfiltered search score about the share of rows that WordNet's does.
    """
    latent = clustered(rng, count, LATENT_DIMENSIONS, clusters=TOPICS, spread=1)
    latent *= np.arange(1, LATENT_DIMENSIONS + 1, dtype=np.float32) ** -SPECTRUM
    vectors = latent @ rng.standard_normal((LATENT_DIMENSIONS, dimensions), np.float32)
    return normalized(vectors + rng.standard_normal(vectors.shape, np.float32))


def separate_topics(rng: np.random.Generator, count: int, dimensions: int) -> Floats:
    """Make vectors in clusters so far apart that a search with no filter scores very few rows."""
    latent = clustered(rng, count, LATENT_DIMENSIONS, clusters=200, spread=1)
    vectors = latent @ rng.standard_normal((LATENT_DIMENSIONS, dimensions), np.float32)
    return normalized(vectors + 2 * rng.standard_normal(vectors.shape, np.float32))


Maker = Callable[[np.random.Generator, int, int], Floats]
KINDS: dict[str, Maker] = {"overlapping topics": embeddings, "separate topics": separate_topics}


def zipf(rng: np.random.Generator, count: int, tenants: int) -> Ints:
    weights = 1 / np.arange(1, tenants + 1)
    return rng.choice(tenants, count, p=weights / weights.sum())


def generate(rng: np.random.Generator, make: Maker, count: int) -> Tenants:
    """A tenant asks as often as it has rows.  Each has at least K, so that recall is plain."""
    vectors = make(rng, count + BATCH, DIMENSIONS)
    rows, queries = vectors[:count], vectors[count:]
    tenants = min(TENANTS, count // (4 * K))
    owners = np.concatenate(
        [np.arange(tenants * K) % tenants, zipf(rng, count - tenants * K, tenants)]
    )
    owners = rng.permutation(owners)
    askers = rng.choice(owners, BATCH)
    ids, distances = np.empty((BATCH, K), np.int64), np.empty((BATCH, K))
    for tenant in set(askers):
        own = askers == tenant
        truth = nearest(rows, queries[own], "cosine", K, np.flatnonzero(owners == tenant))
        ids[own], distances[own] = truth.ids, truth.distances
    return Tenants(rows, owners, queries, askers, Truth(ids, distances))


def load(
    conn: Connection, table: str, column_type: str = "real[]", **columns: Floats | Ints
) -> None:
    """Vectors stay uncompressed, and pgvector's inline, as it advises."""
    storage = "EXTERNAL" if column_type == "real[]" and table != "queries" else "PLAIN"
    conn.execute(f"CREATE TABLE {table} (id int, tenant int, lot int, embedding {column_type})")
    conn.execute(
        f"ALTER TABLE {table} ALTER embedding SET STORAGE {storage}, "
        "ALTER embedding SET STATISTICS 0"
    )
    copy_rows(conn, table, id=np.arange(len(columns["embedding"])), **columns)
    conn.execute(f"VACUUM (FREEZE, ANALYZE) {table}")


def race(contenders: Mapping[str, Contender], rounds: int) -> dict[str, tuple[float, float]]:
    """Return each one's recall, and its median microseconds for a query."""
    found = {name: contender.search() for name, contender in contenders.items()}
    jobs = {name: contender.search for name, contender in contenders.items()}
    times = interleave(jobs, rounds, statistics.median)
    return {
        name: (contenders[name].truth.recall(ids, K), 1e6 * times[name] / len(ids))
        for name, ids in found.items()
    }


def join(client: Client, table: str, where: str, queries: str = "queries") -> Callable[[], Ints]:
    source = f"(SELECT id + 1 AS query_index, tenant, embedding FROM {queries}) q"
    count = client.conn.execute(f"SELECT count(*) FROM {queries}").fetchall()[0][0]
    rows = knn_join(source, table, "cosine", K, where)
    return lambda: client.answer(rows).matrix(count, K)


def function_with_tenants(client: Client, data: Tenants) -> Ints:
    rows = f"""SELECT query_index, (item).id, distance
               FROM batchivf_search(NULL::keyed, 'embedding', $1::bytea, {K},
                                    filter => 'tenant = ($1::int[])[query_index]',
                                    params => ARRAY[$2::text])"""
    tenants = "{" + ",".join(map(str, data.askers.tolist())) + "}"
    return client.answer(rows, npy(data.queries), tenants.encode()).matrix(BATCH, K)


def pgvector_contenders(run: Run, cluster: Cluster, data: Tenants) -> dict[str, Contender]:
    column_type, client = f"vector({DIMENSIONS})", Client(cluster)
    some = slice(PGVECTOR_QUERIES)
    load(client.conn, "theirs", column_type, tenant=data.owners, embedding=data.rows)
    load(client.conn, "few", column_type, tenant=data.askers[some], embedding=data.queries[some])
    client.conn.execute("CREATE INDEX ON theirs (tenant)")
    search = join(client, "theirs", "t.tenant = q.tenant", "few")
    contenders = {"pgvector, btree and sort": Contender(search, data.truth)}
    if "hnsw" not in run.peers:
        return contenders

    progress("building hnsw")
    client = Client(cluster)
    load(client.conn, "graph", column_type, tenant=data.owners, embedding=data.rows)
    client.conn.execute("CREATE INDEX ON graph USING hnsw (embedding vector_cosine_ops)")
    client.set({**ITERATIVE, "enable_seqscan": "off"})
    search = join(client, "graph", "t.tenant = q.tenant", "few")
    for breadth in rungs(K, 1000, 1.6):
        client.set({"hnsw.ef_search": breadth})
        if data.truth.recall(search(), K) >= RECALL:
            break
    return contenders | {"pgvector, iterative hnsw": Contender(search, data.truth)}


def batch_rows(run: Run, cluster: Cluster, data: Tenants, everyone: Truth) -> list[Row]:
    client = Client(cluster)
    contenders = {
        "join, no filter, no keys": Contender(join(client, "plain", "true"), everyone),
        "join, no filter, keys left open": Contender(join(client, "keyed", "true"), everyone),
        "join, a tenant each": Contender(join(client, "keyed", "t.tenant = q.tenant"), data.truth),
        "function, no filter, no keys": Contender(
            lambda: client.search("plain", data.queries, {"k": K}).matrix(BATCH, K), everyone
        ),
        "function, a tenant each": Contender(
            partial(function_with_tenants, client, data), data.truth
        ),
    }
    for kind in (WithSelector, IndexForEach) if "faiss" in run.peers else ():
        progress(f"building and tuning {kind.name}")
        contenders[kind.name] = Contender(tune(data, kind(data), RECALL), data.truth)
    if cluster.server.has_extension("vector"):
        contenders |= pgvector_contenders(run, cluster, data)

    results = race(contenders, 3 * run.rounds)
    ours = results["join, a tenant each"][1]
    limits = {"join, no filter, no keys": 1, WithSelector.name: 1, IndexForEach.name: 1.5}
    return [
        {
            "search": name,
            "recall": recall_target(recall),
            "q/s": 1e6 / time,
            "time of the tenants' join / this": Target(ours / time, at_most=limits[name])
            if name in limits
            else f"{ours / time:.2f}x",
        }
        for name, (recall, time) in results.items()
    ]


def one_at_a_time(client: Client, table: str, where: str, queries: Floats) -> Callable[[], Ints]:
    statement = knn(table, "cosine", "$1::real[]", K, where)
    parameters = [encode(query[None], "_float4").tobytes() for query in queries]

    def ids(parameter: bytes) -> Ints:
        result = client.run(statement, parameter)
        values = b"".join(result.get_value(row, 0) or b"" for row in range(result.ntuples))
        return np.frombuffer(values, ">i4")

    return lambda: np.array([ids(parameter) for parameter in parameters])


def single_rows(
    run: Run, cluster: Cluster, data: Tenants, lots: Ints, everyone: Truth
) -> list[Row]:
    queries = data.queries[:SINGLES]
    tenant = int(np.argmin(abs(np.bincount(data.owners) - len(data.rows) / 100)))
    own, cheap = (
        nearest(data.rows, queries, "cosine", K, np.flatnonzero(passing))
        for passing in (data.owners == tenant, lots < LOTS // 100)
    )
    cluster.execute("""CREATE ROLE tenant; GRANT SELECT ON keyed TO tenant;
                       ALTER TABLE keyed ENABLE ROW LEVEL SECURITY;
                       CREATE POLICY own ON keyed
                           USING (tenant = current_setting('app.tenant')::int)""")
    client, secured = Client(cluster), Client(cluster)
    secured.set({"role": "tenant", "app.tenant": tenant})
    cases = {
        "no filter, no keys": (client, "plain", "true", everyone, None),
        "a 1% tenant, by WHERE": (client, "keyed", f"tenant = {tenant}", own, 1),
        "a 1% tenant, by row security": (secured, "keyed", "true", own, 1),
        "1% by an included column": (client, "keyed", f"lot < {LOTS // 100}", cheap, 4),
    }
    contenders = {
        name: Contender(one_at_a_time(who, table, where, queries), truth)
        for name, (who, table, where, truth, _) in cases.items()
    }
    results = race(contenders, 3 * run.rounds)
    unfiltered = results["no filter, no keys"][1]
    return [
        {
            "search": name,
            "recall": recall_target(recall),
            "ms": time / 1000,
            "/ no filter": cases[name][4] and Target(time / unfiltered, at_most=cases[name][4]),
        }
        for name, (recall, time) in results.items()
    ]


def build_and_search(cluster: Cluster, definition: str, where: str) -> tuple[float, ...]:
    """Return a build's seconds, peak megabytes and bytes, and a searcher's megabytes."""
    with cluster.connect() as conn:
        conn.execute("DROP INDEX IF EXISTS many_index")
        with MemoryWatch(conn.info.backend_pid) as watch:
            time = seconds(
                partial(conn.execute, f"CREATE INDEX many_index ON many USING {definition}")
            )
        size = relation_size(conn, "many_index")
    client = Client(cluster)
    join(client, "many", where, "visits")()
    memory = resident_megabytes(client.conn.info.backend_pid)
    client.conn.close()
    return time, watch.growth, size, memory


def many_tenants_rows(run: Run, cluster: Cluster, rng: np.random.Generator) -> list[Row]:
    """Every tenant has a row, and the other rows are shared out by Zipf's law."""
    count = 2 * run.rows if run.rows else MANY_ROWS
    tenants, visits = count // ROWS_FOR_A_TENANT, count // 50
    owners = rng.permutation(
        np.concatenate([np.arange(tenants), zipf(rng, count - tenants, tenants)])
    )
    vectors = embeddings(rng, count + visits, SHORT_DIMENSIONS)
    with cluster.connect() as conn:
        load(conn, "many", tenant=owners, embedding=vectors[:count])
        load(conn, "visits", tenant=rng.integers(tenants, size=visits), embedding=vectors[count:])
    rounds = [
        [
            build_and_search(cluster, PLAIN, "true"),
            build_and_search(cluster, KEYED, "t.tenant = q.tenant"),
        ]
        for _ in range(run.short_rounds)
    ]
    plain, keyed = np.median(rounds, axis=0).tolist()
    stored = vectors[:count].nbytes
    names = {0: "build, s", 1: "build's peak, MB", 3: f"backend after {visits:,} searches, MB"}
    return [
        {
            "figure": "index / vectors",
            "no keys": f"{plain[2] / stored:.2f}x",
            f"{tenants:,} tenants": Target(keyed[2] / stored, at_most=1.3),
        },
        *(
            {
                "figure": name,
                "no keys": plain[at],
                f"{tenants:,} tenants": keyed[at],
                "ratio": Target(keyed[at] / plain[at], at_most=2),
            }
            for at, name in names.items()
        ),
    ]


def measure_zipf_tenants(run: Run, kind: str) -> None:
    rng = np.random.default_rng(0)
    data = generate(rng, KINDS[kind], min(ROWS, run.rows or ROWS))
    lots = rng.integers(LOTS, size=len(data.rows))
    everyone = nearest(data.rows, data.queries, "cosine", K)
    options = f" WITH ({run.index_options})" if run.index_options else ""
    title = f"{len(data.rows):,} x {DIMENSIONS} in {data.owners.max() + 1} Zipf tenants, {kind}"
    with run.scratch_cluster() as cluster, cluster.connect() as conn:
        load(conn, "queries", tenant=data.askers, embedding=data.queries)
        for table, definition in (("plain", PLAIN), ("keyed", f"{KEYED} INCLUDE (lot)")):
            progress(f"loading and indexing {table}")
            load(conn, table, tenant=data.owners, lot=lots, embedding=data.rows)
            conn.execute(f"CREATE INDEX ON {table} USING {definition}{options}")
        run.report.table(f"{title}: a batch of {BATCH:,}", batch_rows(run, cluster, data, everyone))
        run.report.table(
            f"{title}: single queries", single_rows(run, cluster, data, lots, everyone)
        )


def measure(run: Run) -> None:
    for kind in KINDS:
        measure_zipf_tenants(run, kind)
    with run.scratch_cluster() as cluster:
        rows = many_tenants_rows(run, cluster, np.random.default_rng(0))
    run.report.table(f"Many rows of {SHORT_DIMENSIONS} dimensions, five for each tenant", rows)
