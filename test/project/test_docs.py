"""The SQL examples of the README and the manual; test_python_docs.py has the Python ones."""

import re

import pytest
from psycopg import sql
from support.plans import scans

from tools.cache import SOURCE
from tools.cluster import SUPERUSER

README = SOURCE / "README.md"
SHARDS = SOURCE / "docs" / "shards.md"


def examples(page):
    """Return the statements of each of a page's SQL blocks."""
    blocks = re.findall(r"(?ms)^```sql\n(.*?)^```", page.read_text())
    return [[statement.strip() for statement in block.split(";\n")[:-1]] for block in blocks]


MAY_BE_EMPTY = ("batchivf_info", "batchivf_progress")


def run(conn, *blocks):
    """Run the blocks in order, and return the rows of each search among them."""
    results = []
    for block in blocks:
        for statement in block:
            cursor = conn.execute(statement)
            if cursor.description and not any(name in statement for name in MAY_BE_EMPTY):
                results.append(cursor.fetchall())
    return results


PAGES = [page for page in sorted(SOURCE.glob("docs/*.md")) if examples(page) and page != SHARDS]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page(server, conn, page):
    if page.stem == "pgvector" and not server.has_extension("vector"):
        pytest.skip("this server has no pgvector")
    results = run(conn, *examples(page))
    assert results
    assert all(results), "an example found nothing"


def test_readme(conn):
    conn.execute("DROP EXTENSION batchivf")
    by_function, by_join = run(conn, *examples(README))

    conn.execute("DROP INDEX items_tenant_embedding_idx")
    [truth] = run(conn, examples(README)[-1])
    assert len(truth) == 20
    for found in (by_function, by_join):
        assert [row[:2] for row in found] == [row[:2] for row in truth]
        assert {row[2] % 10 for row in found} == {7}


def test_shards(conn, make_cluster):
    on_shard, on_coordinator = examples(SHARDS)
    shard = make_cluster(extension=False)
    with shard.connect() as remote:
        run(remote, on_shard)
    conn.execute("DROP EXTENSION batchivf")
    run(conn, on_coordinator)

    # Nothing has connected yet.  Point the page's shard at ours, and keep the other half here.
    address = "ALTER SERVER shard0 OPTIONS (SET host {}, ADD port {}, SET dbname 'postgres')"
    conn.execute(sql.SQL(address).format(shard.host, str(shard.port)))
    user = "ALTER USER MAPPING FOR CURRENT_USER SERVER shard0 OPTIONS (SET user {})"
    conn.execute(sql.SQL(user).format(SUPERUSER))
    conn.execute("CREATE TABLE items_1 PARTITION OF items FOR VALUES WITH (MODULUS 2, REMAINDER 1)")
    conn.execute("INSERT INTO items SELECT i, 0, ARRAY[i] FROM generate_series(1, 20) i")

    search = "SELECT (item).id FROM batchivf_search(NULL::items, 'embedding', '{0}')"
    assert conn.execute(search).fetchall() == [(n,) for n in range(1, 11)]
    assert shard.execute("SELECT count(*) > 0 FROM items WHERE id <= 10") == [(True,)]


def test_every_recipe_uses_the_index(conn):
    blocks = re.findall(r"(?s)```sql\n(.*?)```", (SOURCE / "docs" / "plain-sql.md").read_text())
    statements = [text.strip() for text in "".join(blocks).split(";")[:-1]]
    searches = [statement for statement in statements if "<=>" in statement]
    for statement in statements[: statements.index(searches[0])]:
        conn.execute(statement)
    conn.execute("ANALYZE")
    for statement in searches:
        with conn.transaction(force_rollback=True):
            found = scans(conn, statement)
        assert found, statement
        assert not any("Not Batched" in scan for scan in found), statement
