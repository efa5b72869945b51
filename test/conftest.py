"""Fixtures for the Python tests: throw-away clusters, fresh databases and seeded data."""

import itertools
import zlib
from contextlib import ExitStack

import numpy as np
import pytest
from support.servers import assert_no_crash

from tools.cluster import Cluster
from tools.server import Server

database_numbers = itertools.count(1)


def pytest_addoption(parser):
    parser.addoption("--flavor", default="plain", help="how the extension is compiled")
    parser.addoption("--scale", type=int, default=1, help="how much longer stress tests run")
    parser.addoption("--seed", type=int, default=0, help="changes every test's random data")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("stress") and not item.get_closest_marker("timeout"):
            seconds = float(config.getini("timeout")) * config.getoption("scale")
            item.add_marker(pytest.mark.timeout(seconds))


@pytest.fixture(scope="session")
def server(request):
    """The PostgreSQL that $PG names, with this checkout installed in a private copy."""
    return Server.find(flavor=request.config.getoption("flavor")).install()


@pytest.fixture(scope="session")
def shared_cluster(server):
    with Cluster(server) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """The cluster that most tests share.  To restart or crash one, use make_cluster."""
    start = len(shared_cluster.log())
    yield shared_cluster
    shared_cluster.wait_until_ready()
    assert_no_crash(shared_cluster.log()[start:])


@pytest.fixture
def database(cluster):
    """The name of a fresh database with the extension, in the shared cluster."""
    name = cluster.create_database(f"test_{next(database_numbers)}")
    yield name
    cluster.wait_until_ready()
    cluster.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def connect(cluster, database):
    """connect(user=...) opens another autocommit connection to the test's database."""
    with ExitStack() as stack:

        def open_connection(**options):
            connection = cluster.connect(database, **options)
            stack.callback(connection.close)
            return connection

        yield open_connection


@pytest.fixture
def conn(connect):
    """An autocommit connection to the test's database; NumPy parameters go as arrays."""
    return connect()


@pytest.fixture
def pgvector(server, conn):
    """Adds pgvector and batchivf_pgvector to the test's database, or skips the test."""
    if not server.has_extension("vector"):
        pytest.skip("this server has no pgvector")
    conn.execute("CREATE EXTENSION batchivf_pgvector CASCADE")


@pytest.fixture
def own_clusters():
    clusters = []
    yield clusters
    logs = [cluster.log() for cluster in clusters]
    for cluster in reversed(clusters):
        cluster.close()
    assert_no_crash("".join(logs))


@pytest.fixture
def make_cluster(server, own_clusters):
    """make_cluster(settings) starts a cluster with the extension in its default database."""

    def make(settings=None, extension=True):
        cluster = Cluster(server, settings)
        own_clusters.append(cluster)
        cluster.start()
        if extension:
            cluster.execute("CREATE EXTENSION batchivf")
        return cluster

    return make


@pytest.fixture
def make_standby(own_clusters):
    """make_standby(primary, settings) starts a streaming standby."""

    def make(primary, settings=None):
        own_clusters.append(primary.standby(settings))
        return own_clusters[-1]

    return make


@pytest.fixture
def rng(request):
    """A generator seeded by the test's name and --seed."""
    name = zlib.crc32(request.node.name.encode())
    return np.random.default_rng([name, request.config.getoption("seed")])


@pytest.fixture
def scale(request):
    """What a test marked `stress` multiplies its rounds by: 1, or more under `make stress`."""
    return request.config.getoption("scale")
