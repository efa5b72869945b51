"""The examples of docs/python.md that need only Python packages; test/clients has the rest."""

import pytest

from tools.examples import Shop, blocks

TENANT = "items WHERE tenant = 7"
PAIRS = "np.c_[found.query_index, found['id']].tolist()"


@pytest.fixture
def shop(cluster, tmp_path):
    return Shop(cluster, tmp_path)


@pytest.mark.parametrize(
    ("heading", "result", "rows"),
    [
        ("One search", PAIRS, TENANT),
        ("asyncio", PAIRS, "items"),
        ("Streams", PAIRS, "items"),
        ("SQLAlchemy", "[line[:2] for line in printed]", TENANT),
        ("psycopg", "[row[:2] for row in rows]", TENANT),
        ("asyncpg", "[row[:2] for row in rows]", TENANT),
    ],
    ids=["search", "asyncio", "streams", "sqlalchemy", "psycopg", "asyncpg"],
)
def test_example(shop, heading, result, rows):
    capture = "printed = []; print = lambda *line: printed.append(line)"
    assert shop.run(capture, *blocks(heading), result=result) == shop.expected(rows)


def test_row_security_example(shop):
    result = f"[{PAIRS}, {PAIRS.replace('found', 'streamed')}]"
    assert shop.run(*blocks("Row security"), result=result) == [shop.expected(TENANT)] * 2


def test_each_example(shop):
    found = shop.run(*blocks("A filter for each query"), result=PAIRS)
    tenants = [shop.expected(f"items WHERE tenant = {n}") for n in range(10)]
    assert found == [tenants[n // 5 % 10][n] for n in range(500)]


def test_django_example(shop):
    models, usage = blocks("Django")
    (shop.folder / "store").mkdir()
    (shop.folder / "store" / "models.py").write_text(models)
    (shop.folder / "store" / "__init__.py").touch()
    project = """
import django, django.conf
from django.core.management import call_command
django.conf.settings.configure(
    INSTALLED_APPS=["django.contrib.postgres", "store"],
    DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", "NAME": "shop"}},
    DEFAULT_AUTO_FIELD="django.db.models.BigAutoField",
)
django.setup()
call_command("makemigrations", "store")
call_command("migrate")
call_command("makemigrations", "--check")
from store.models import Product
printed = []; print = lambda *line: printed.append(line)
"""
    result = "[line[:2] for line in printed], [[1, product.id] for product in nearest]"
    batch, single = shop.run(project, usage, result=f"[{result}]")
    assert batch == shop.expected("store_product WHERE tenant = 7")
    assert single == shop.expected("store_product")[:5]
    query = "SELECT pg_get_indexdef('product_embedding'::regclass)"
    [(definition,)] = shop.cluster.execute(query, "shop")
    assert definition.endswith("USING batchivf (embedding array_l2_ops)")
