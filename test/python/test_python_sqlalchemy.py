"""batchivf.sqlalchemy: migrations, and searches under the ORM's expressions."""

import asyncio
import datetime
import decimal
import enum
import functools
import json
import uuid
from types import SimpleNamespace

import numpy as np
import pytest
import sqlalchemy as sa
from alembic.autogenerate import produce_migrations, render_python_code
from alembic.migration import MigrationContext
from alembic.operations import Operations
from batchivf import each
from batchivf.sqlalchemy import index, search
from pgvector.sqlalchemy import BIT, HALFVEC, VECTOR
from sqlalchemy import orm
from sqlalchemy.dialects.postgresql import ARRAY, INT4RANGE, JSONB, Range
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from tools.examples import nearest
from tools.vectors import clustered


class Color(enum.Enum):
    RED = 1
    BLUE = 2


class Base(orm.DeclarativeBase):
    pass


class Tag(Base):
    __tablename__ = "tags"
    item_id = sa.Column(sa.ForeignKey("Shop.it:em%s.id"), primary_key=True)
    name = sa.Column(sa.Text)


class Item(Base):
    __tablename__ = "it:em%s"
    __table_args__ = (index("by_vector", "the vector", metric="l2"), {"schema": "Shop"})
    __mapper_args__ = {"polymorphic_on": "kind", "polymorphic_identity": "item"}  # noqa: RUF012
    id = sa.Column(sa.Integer, primary_key=True)
    kind = sa.Column(sa.Text)
    name = sa.Column(sa.Text)
    color = sa.Column(sa.Enum(Color))
    doc = sa.Column(JSONB)
    embedding = sa.Column("the vector", ARRAY(sa.REAL))
    tags = orm.relationship(Tag)


class Sale(Item):
    __mapper_args__ = {"polymorphic_identity": "sale"}  # noqa: RUF012


class Book(Item):
    __tablename__ = "books"
    __mapper_args__ = {"polymorphic_identity": "book"}  # noqa: RUF012
    id = sa.Column(sa.ForeignKey(Item.id), primary_key=True)
    pages = sa.Column(sa.Integer)


@pytest.fixture
def engine(cluster, database):
    address = {"host": cluster.host, "port": str(cluster.port)}
    url = sa.URL.create("postgresql+psycopg", "postgres", database=database, query=address)
    return sa.create_engine(url, poolclass=sa.NullPool)


@pytest.fixture
def shop(conn, engine, rng):
    conn.execute('CREATE SCHEMA "Shop"')
    Base.metadata.create_all(engine)
    vectors = clustered(rng, 125, 4)
    with orm.Session(engine) as session:
        for n, vector in enumerate(vectors[:120].tolist()):
            item = (Item, Sale, Book)[n % 3](id=n, name=f"{n}% it's", embedding=vector)
            item.color, item.doc, item.pages = Color(1 + n % 2), {"n": n % 4}, n
            item.tags = [Tag(name="new")] if n % 5 == 0 else []
            session.add(item)
        session.commit()

    def expected(ids):
        ids = np.array(ids)
        return nearest(ids, vectors[ids], vectors[120:], 3)

    return SimpleNamespace(queries=vectors[120:], expected=expected)


def pairs(rows):
    return [(row.query_index, row[3].id) for row in rows]


def test_filters_come_first(engine, shop):
    cases = [
        (Item, None, range(120)),
        (Item, Item.id % 7 == 0, range(0, 120, 7)),
        (Item, Item.id * 0.5 > 55.25, range(111, 120)),
        (Item, Item.id.in_([3, 50]) | (Item.name == "9% it's"), [3, 9, 50]),
        (Item, Item.name.endswith("7% it's", autoescape=True), range(7, 120, 10)),
        (Item, Item.color.in_([Color.BLUE]) & (Item.color != Color.RED), range(1, 120, 2)),
        (Item, Item.doc.contains({"n": 1}), range(1, 120, 4)),
        (Item, Item.doc["n"].as_integer() == 2, range(2, 120, 4)),
        (Item, Item.tags.any(Tag.name == "new"), range(0, 120, 5)),
        (Item, (Tag.item_id == Item.id) & (Tag.item_id < 30), range(0, 30, 5)),
        (Item, sa.text("id < :n").bindparams(n=9), range(9)),
        (Sale, None, range(1, 120, 3)),
        (Book, None, range(2, 120, 3)),
        (Book, Book.pages > 100, range(101, 120, 3)),
    ]
    with orm.Session(engine) as session:
        for model, where, ids in cases:
            rows = session.execute(search(model.embedding, shop.queries, k=3, where=where)).all()
            assert pairs(rows) == shop.expected(ids), str(where)
            assert all(isinstance(row[3], model) for row in rows)
        nothing = search(Item.embedding, shop.queries, where=Item.id.in_([]))
        assert session.execute(nothing).all() == []


def test_a_filter_for_each_query(engine, shop):
    with orm.Session(engine) as session:
        for where, values in [
            (lambda v: Item.id % 7 == v, [0, 3, 3, 9, 6]),
            (lambda v: (Item.id >= v) & (Item.name != "$1"), [117, 118.2, 3, 118.7, 200]),
            (lambda v: Item.id == sa.any_(v), [[1, 2], [], [7], [None, 9], [2**40, 3]]),
            (lambda v: Item.id.in_([v, 5]), [1, 2, 3, 4, 5]),
            (lambda v: Item.color == v, [Color.RED, Color.BLUE, "RED", Color.RED, "BLUE"]),
            (lambda v: Item.name.like(v), ["7%", "_", "%", "%'s", "11_\\%%"]),
            (lambda v: Item.doc.contains(v), [{"n": n} for n in range(5)]),
            (lambda v: Item.doc["n"].as_integer() == v, [0, 1, 2, 3, 4]),
            (lambda v: Item.tags.any(Tag.item_id > v), [0, 110.5, 20, 115, 109.5]),
            (lambda v: (Tag.item_id == Item.id) & (Tag.name == v), ["new", "old"] * 2 + ["new"]),
            (lambda v: sa.text("id < :n").bindparams(n=v), [1, 2, 3, 4, 50]),
        ]:
            expected = [
                pair
                for n, value in enumerate(values, 1)
                if (ids := session.scalars(sa.select(Item.id).where(where(value))).all())
                for pair in shop.expected(ids)
                if pair[0] == n
            ]
            statement = search(Item.embedding, shop.queries, k=3, where=where(each(values)))
            assert pairs(session.execute(statement)) == expected != [], values
        with pytest.raises(ValueError, match="it has 2, for 5"):
            session.execute(search(Item.embedding, shop.queries, where=Item.id == each([1, 2])))


def test_keys_and_included_columns(conn, engine):
    row = model("t", tenant=sa.Column("Tenant", sa.Text), at=sa.Column("made", sa.Date))
    index("i", row.v, metric="ip", keys=[row.tenant, "id"], include=[row.at])
    row.metadata.create_all(engine)
    [definition] = conn.execute("SELECT pg_get_indexdef('i'::regclass)").fetchone()
    assert definition.endswith('batchivf ("Tenant", id, v array_ip_ops) INCLUDE (made)')


def test_statement_composes(engine, shop):
    queries = [None, *shop.queries[1:]]
    statement = search(Item.embedding, queries, k=3).options(orm.joinedload(Item.tags))
    with orm.Session(engine) as session:
        rows = session.execute(statement).unique().all()
    assert pairs(rows) == shop.expected(range(120))[3:]
    for row in rows:
        assert len(row.Item.tags) == (row.Item.id % 5 == 0)
        difference = shop.queries[row.query_index - 1] - row.Item.embedding
        assert row.distance == pytest.approx(np.linalg.norm(difference), rel=1e-5)


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
def test_async_session(engine, shop, driver):
    async def run():
        other = create_async_engine(engine.url.set(f"postgresql+{driver}"), poolclass=sa.NullPool)
        where = Item.name.like("1%")
        async with AsyncSession(other) as session:
            statement = search(Item.embedding, shop.queries, k=3, where=where, options={})
            return pairs(await session.execute(statement))

    assert asyncio.run(run()) == shop.expected([1, *range(10, 20), *range(100, 120)])


@pytest.mark.parametrize(
    ("column_type", "opclass"),
    [(ARRAY(sa.REAL), "array"), (VECTOR(2), "vector"), (HALFVEC(2), "halfvec")],
)
def test_alembic_migration(request, conn, engine, column_type, opclass):
    if opclass != "array":
        request.getfixturevalue("pgvector")

    class Own(orm.DeclarativeBase):
        pass

    class Point(Own):
        __tablename__ = "points"
        id = sa.Column(sa.Integer, primary_key=True)
        v = sa.Column(column_type)

    Own.metadata.create_all(engine)
    index("near", Point.v, metric="Cosine", lists=4, store_vectors=False, where=sa.text("id > 0"))
    with engine.begin() as connection:
        context = MigrationContext.configure(connection)
        code = render_python_code(produce_migrations(context, Own.metadata).upgrade_ops)
        exec(f"if True:\n    {code}", {"op": Operations(context), "sa": sa})
        assert produce_migrations(context, Own.metadata).upgrade_ops.is_empty()
    assert (
        conn.execute("SELECT pg_get_indexdef('near'::regclass)")
        .fetchone()[0]
        .endswith(
            f"USING batchivf (v {opclass}_cosine_ops) WITH (lists='4', store_vectors='false') "
            "WHERE (id > 0)"
        )
    )

    with orm.Session(engine) as session:
        session.add_all([Point(id=1, v=[1, 0]), Point(id=2, v=[0, 1])])
        rows = session.execute(search(Point.v, [[0, 2], [3, 0]], k=1, where=Point.id > 0))
        assert pairs(rows) == [(1, 2), (2, 1)]


def test_bad_index():
    for error, message, options in [
        (ValueError, "unknown metric", {"metric": "chebyshev"}),
        (ValueError, "unknown quantizer", {"metric": "l2", "quantizer": "pq4) --"}),
        (TypeError, "unknown index option", {"metric": "l2", "m": 16}),
        (TypeError, "cannot be", {"metric": "l2", "lists": "4"}),
    ]:
        with pytest.raises(error, match=message):
            index("i", "v", **options)
    with pytest.raises(TypeError, match="not FLOAT"):
        sa.Table("t", sa.MetaData(), sa.Column("v", ARRAY(sa.Float)), index("i", "v", metric="l2"))


def model(name, schema=None, vector="v", **columns):
    class Own(orm.DeclarativeBase):
        pass

    fields = {"id": sa.Column(sa.Integer, primary_key=True), "v": sa.Column(vector, ARRAY(sa.REAL))}
    table = {"__tablename__": name, "__table_args__": {"schema": schema}}
    return type("Row", (Own,), table | fields | columns)


def assert_same_rows(session, row, where=None, **options):
    """A search with room for all rows returns those of the ORM's own query; gives their ids."""
    own = sa.select(row.id).where(sa.true() if where is None else where).order_by(row.id)
    expected = session.scalars(own, execution_options=options).all()
    found = session.execute(search(row.v, [0], metric="l2", where=where), execution_options=options)
    assert sorted(hit[3].id for hit in found) == expected, str(where)
    return expected


def test_values_match_what_the_orm_matches(engine):
    odd = 'it\'s \\ "{é,NULL}" %s :x'
    noon = datetime.datetime(2020, 2, 3, 12)
    kinds = {
        "blob": (sa.LargeBinary, b"a''b\\\\", b"a'b\\"),
        "blobs": (ARRAY(sa.LargeBinary), [b"a''b"], [b"a'b"]),
        "pickled": (sa.PickleType, "''", "'"),
        "words": (sa.Text, "", odd),
        "labels": (ARRAY(sa.Text), ["NULL"], [odd, None]),
        "at": (sa.DateTime, noon.replace(hour=0), noon),
        "span": (sa.Interval, datetime.timedelta(1), datetime.timedelta(-1, 5)),
        "key": (sa.Uuid, uuid.UUID(int=1), uuid.UUID(int=2)),
        "price": (sa.Numeric, decimal.Decimal("0.1"), decimal.Decimal("0.1" + "0" * 20 + "1")),
        "color": (sa.Enum(Color), Color.RED, Color.BLUE),
        "doc": (JSONB, {"a": None}, {"a": odd, "only the engine can write": noon}),
        "during": (INT4RANGE, Range(1, 3), Range(3, 5)),
        "flag": (sa.Boolean, True, None),
    }
    row = model("things", **{name: sa.Column(kind[0]) for name, kind in kinds.items()})
    serializer = functools.partial(json.dumps, default=str)
    engine = sa.create_engine(engine.url, poolclass=sa.NullPool, json_serializer=serializer)
    row.metadata.create_all(engine)
    with orm.Session(engine) as session:
        for n in (1, 2):
            session.add(row(id=n, v=[n], **{name: kind[n] for name, kind in kinds.items()}))
        for where in [
            *(getattr(row, name) == kind[2] for name, kind in kinds.items()),
            row.blob.in_([kinds["blob"][2], b"\0\xff"]),
            row.words.like("%\\\\%", escape="\\"),
            row.doc["a"].as_string() == odd,
            sa.tuple_(row.id, row.words).in_([(2, odd), (1, odd)]),
        ]:
            assert assert_same_rows(session, row, where) == [2]
        for name, kind in kinds.items():
            where = getattr(row, name) == each(kind[1:])
            found = pairs(session.execute(search(row.v, [[0], [0]], metric="l2", where=where)))
            assert found == [(1, 1), (2, 2)][: 1 if kind[2] is None else 2], name


@pytest.mark.parametrize("declared", [None, "tenant"])
def test_schema_translate_map(conn, engine, declared):
    row = model("items", declared, color=sa.Column(sa.Enum(Color, schema=declared)))
    marks = sa.Table("marks", row.metadata, sa.Column("id", sa.Integer), schema=declared)
    conn.execute('CREATE SCHEMA tenant; CREATE SCHEMA "It\'s.B"')
    schemas = ["public", "tenant", "It's.B"]
    for n, schema in enumerate(schemas):
        translated = engine.execution_options(schema_translate_map={declared: schema})
        row.metadata.create_all(translated)
        with orm.Session(translated) as session, session.begin():
            session.add_all(row(id=i, v=[(i - n) % 3], color=Color(1 + (i == n))) for i in range(3))
            session.execute(marks.insert().values(id=n))

    nearest_row = search(row.v, [0], k=1, metric="l2")
    for n, schema in [*enumerate(schemas), (0, None)]:
        options = {"schema_translate_map": {declared: schema}}
        with orm.Session(engine) as session:
            [hit] = session.execute(nearest_row, execution_options=options)
            assert (hit[3].id, hit.distance) == (n, 0)
            for where in [
                sa.cast(row.color, row.color.type) == Color.BLUE,
                row.id.in_(sa.select(marks.c.id)),
                row.id == marks.c.id,
            ]:
                assert assert_same_rows(session, row, where, **options) == [n]


@pytest.mark.parametrize("kind", ["", "TEMP"])
def test_table_is_the_one_that_the_orm_names(engine, kind):
    unquoted = sa.quoted_name("Folded", quote=False)
    with orm.Session(engine) as session:
        run = session.connection().exec_driver_sql
        run("CREATE SCHEMA first; CREATE TYPE first.shadowed AS ENUM (); CREATE ROLE reader")
        run("SET LOCAL search_path = first, public")
        for name in ["line", "point", "name", "text", "shadowed", 'A."b%s:c', unquoted]:
            row = model(name, vector=name)
            quoted = engine.dialect.identifier_preparer.quote(name)
            table = quoted if kind else f"public.{quoted}"
            run(f"CREATE {kind} TABLE {table} (id int, {quoted} real[], t int)", ())
            run(f"GRANT SELECT (id, {quoted}), INSERT ON {table} TO reader; SET ROLE reader", ())
            session.add_all([row(id=1, v=[1]), row(id=2, v=[2])])
            assert assert_same_rows(session, row) == [1, 2]
            assert assert_same_rows(session, row, row.id > 1) == [2]
            run("RESET ROLE")


def test_the_nearest_groups(engine, shop):
    with orm.Session(engine) as session:
        colors = set(session.scalars(sa.select(Item.color)))
        for keys in [Item.color, ["color"]]:
            found = session.execute(search(Item.embedding, shop.queries[:1], distinct_on=keys))
            assert sorted(repr(row.Item.color) for row in found) == sorted(map(repr, colors))


def test_bits_and_l1(pgvector, conn, engine):
    class Other(orm.DeclarativeBase):
        pass

    class Code(Other):
        __tablename__ = "codes"
        __table_args__ = (index("a", "bits", metric="hamming"), index("b", "v", metric="l1"))
        id = sa.Column(sa.Integer, primary_key=True)
        bits = sa.Column(BIT(4))
        v = sa.Column(VECTOR(2))

    Other.metadata.create_all(engine)
    conn.execute("INSERT INTO codes VALUES (0, '0000', '[2,2]'), (1, '1111', '[0,3]')")
    with orm.Session(engine) as session:
        for column, query, expected in [
            (Code.bits, ["0100"], [(0, 1), (1, 3)]),
            (Code.v, [0, 0], [(1, 3), (0, 4)]),
        ]:
            rows = session.execute(search(column, query))
            assert [(row.Code.id, row.distance) for row in rows] == expected
    for column, metric in [(Code.bits, "l2"), (Code.v, "jaccard"), (Item.embedding, "l1")]:
        copy = sa.Table("t", sa.MetaData(), sa.Column("c", column.type))
        with pytest.raises(ValueError, match=f"has no {metric} distance"):
            index("c", copy.c.c, metric=metric)


def test_options_that_are_words():
    for given, written in [(True, "on"), (False, "off"), ("AUTO", "auto")]:
        made = index("i", "v", metric="l2", graph=given, include_bytes=64)
        assert made.dialect_options["postgresql"]["with"] == {
            "graph": written,
            "include_bytes": "64",
        }
    with pytest.raises(ValueError, match="unknown graph"):
        index("i", "v", metric="l2", graph="on) --")
