"""batchivf.django: the field, the index, and searches under a QuerySet's filters."""

import datetime
import uuid
from decimal import Decimal
from types import SimpleNamespace

import django
import numpy as np
import pgvector.django
import pytest
from batchivf import each
from batchivf.django import BatchIvfExtension, BatchIvfIndex, Distance, VectorField, search
from django.apps import AppConfig
from django.apps.registry import Apps
from django.conf import settings
from django.contrib.postgres.fields import ArrayField, IntegerRangeField
from django.core import serializers
from django.core.exceptions import ValidationError
from django.core.serializers.json import DjangoJSONEncoder
from django.db import connection, models
from django.db.models import Count, Exists, F, OuterRef, Q
from django.forms import modelform_factory

from tools.examples import nearest
from tools.vectors import clustered

# Django warns of a removal with these two, in turn.
pytestmark = pytest.mark.filterwarnings(
    "error::DeprecationWarning", "error::PendingDeprecationWarning"
)


class Shop(AppConfig):
    name = __name__
    label = "shop"


settings.configure(
    DATABASES={"default": {"ENGINE": "django.db.backends.postgresql"}},
    INSTALLED_APPS=[f"{__name__}.Shop"],
)
django.setup()


class Maker(models.Model):
    name = models.TextField()


class Item(models.Model):
    maker = models.ForeignKey(Maker, models.CASCADE)
    name = models.TextField()
    doc = models.JSONField()
    embedding = VectorField(dimensions=4, null=True, db_column="The Vector")

    class Meta:
        indexes = (BatchIvfIndex(name="by_vector", fields=["embedding"], metric="l2"),)


class Tag(models.Model):
    item = models.ForeignKey(Item, models.CASCADE)


class Book(Item):
    rank = models.IntegerField()


class Point(models.Model):
    full = pgvector.django.VectorField(dimensions=2)
    half = pgvector.django.HalfVectorField(dimensions=2)

    class Meta:
        indexes = (
            BatchIvfIndex(name="by_full", fields=["full"], metric="ip", quantizer="SQ8", lists=2),
            BatchIvfIndex(name="by_half", fields=["half"], metric="cosine"),
        )


@pytest.fixture(params=[False, True], ids=["client_binding", "server_binding"])
def create(request, cluster, database):
    address = {"HOST": cluster.host, "PORT": cluster.port, "NAME": database, "USER": "postgres"}
    connection.settings_dict.update(address, OPTIONS={"server_side_binding": request.param})
    vars(connection.features).pop("uses_server_side_binding", None)

    def create_tables(*chosen):
        with connection.schema_editor() as editor:
            for model in chosen:
                editor.create_model(model)

    yield create_tables
    connection.close()


@pytest.fixture
def shop(create, rng):
    create(Maker, Item, Tag, Book)
    vectors = clustered(rng, 65, 4)
    makers = [Maker.objects.create(name=name) for name in "ab"]
    for n, vector in enumerate(vectors[:60]):
        fields = {"maker": makers[n % 2], "name": f"{n}% it's", "doc": {"n": n % 4}}
        item = Book(id=n, rank=n, **fields) if n % 3 == 0 else Item(id=n, **fields)
        item.embedding = vector
        item.save()
    Tag.objects.bulk_create(Tag(item_id=n) for n in [*range(0, 60, 5), *range(0, 60, 10)])

    def expected(ids):
        ids = np.array(ids)
        return nearest(ids, vectors[ids], vectors[60:], 3)

    return SimpleNamespace(queries=vectors[60:], expected=expected)


def pairs(items):
    return [(item.query_index, item.id) for item in items]


def test_filters_come_first(shop):
    items = Item.objects
    for rows, ids in [
        (Item, range(60)),
        (items.filter(Q(id__in=[3, 50]) | Q(name="9% it's")), [3, 9, 50]),
        (items.filter(name__endswith="7% it's").order_by("name"), range(7, 60, 10)),
        (items.alias(half=F("id") * 0.5).filter(half__gt=25.25), range(51, 60)),
        (items.alias(odd=F("id") % 2).exclude(odd=1), range(0, 60, 2)),
        (items.filter(doc__n=1), range(1, 60, 4)),
        (items.filter(doc__contains={"n": 2}), range(2, 60, 4)),
        (items.filter(maker__name="b"), range(1, 60, 2)),
        (Maker.objects.get(name="a").item_set, range(0, 60, 2)),
        (items.filter(Exists(Tag.objects.filter(item=OuterRef("pk")))), range(0, 60, 5)),
        (items.filter(tag__isnull=False).distinct(), range(0, 60, 5)),
        (items.annotate(tags=Count("tag")).filter(tags=2), range(0, 60, 10)),
    ]:
        assert pairs(search(rows, "embedding", shop.queries, k=3)) == shop.expected(ids)
    assert not search(items.filter(id__in=[]), "embedding", shop.queries)

    books = search(Book.objects.filter(rank__gt=20), "embedding", shop.queries, k=3, prefix="hit_")
    assert list(books.values_list("hit_query_index", "id")) == shop.expected(range(21, 60, 3))


def test_a_filter_for_each_query(shop):
    items = Item.objects
    a, b = Maker.objects.order_by("name")
    tagged = Tag.objects.filter(item=OuterRef("pk"))
    for rows, values in [
        (lambda v: items.filter(maker=v), [a, b, b, a, b]),
        (lambda v: items.filter(maker__name=v, id__gt=20), list("abbca")),
        (lambda v: items.exclude(maker_id=v).filter(doc__n=2), [a.pk, b.pk] * 2 + [0]),
        (lambda v: items.filter(id__gte=v), [57.5, 58, 3, 58.1, 99]),
        (lambda v: items.filter(id__range=(v, 58)), [57, 58, 3, 50, 99]),
        (lambda v: items.filter(id__in=v), [[1, 2], [], [7], [None, 9], range(30)]),
        (lambda v: items.exclude(maker__in=v), [[a], [b, None], [], [a, b], [b.pk]]),
        (lambda v: items.filter(Q(name__contains=v) | Q(id=4)), ["7%", "_", "%", "'", "$1"]),
        (lambda v: items.filter(name__iexact=v), [f"{n}% IT'S" for n in range(5)]),
        (lambda v: items.filter(doc__n=v), [0, 1, 2, 3, "1"]),
        (lambda v: items.filter(doc__contains=v), [{"n": n} for n in range(5)]),
        (lambda v: items.filter(id__lt=F("maker_id") * v), [1, 2, 3, 4, 5]),
        (lambda v: items.filter(tag__id=v), list(Tag.objects.values_list("id", flat=True)[:5])),
        (lambda v: items.exclude(tag__item_id__gt=v), [0, 10, 20, 30, 40]),
        (lambda v: items.filter(Exists(tagged.filter(item__gt=v))), [0, 50, 20, 55, 40]),
        (lambda v: items.annotate(tags=Count("tag")).filter(tags=v), [0, 1, 2, 3, 2]),
    ]:
        expected = [
            pair
            for n, value in enumerate(values, 1)
            if (ids := list(rows(value).values_list("id", flat=True)))
            for pair in shop.expected(ids)
            if pair[0] == n
        ]
        given = rows(each(values))
        for _ in range(2):
            found = search(given, "embedding", shop.queries, k=3)
            assert pairs(found) == expected != [], values
        assert found.count() == len(expected)
    with pytest.raises(ValueError, match="it has 2, for 5"):
        list(search(items.filter(id=each([1, 2])), "embedding", shop.queries))


def test_keys_and_included_fields(conn, create):
    index = BatchIvfIndex(name="i", fields=["maker", "embedding"], include=["name"], metric="ip")
    create(Maker, Item)
    with connection.schema_editor() as editor:
        editor.add_index(Item, index.clone())
    [definition] = conn.execute("SELECT pg_get_indexdef('i'::regclass)").fetchone()
    assert definition.endswith('batchivf (maker_id, "The Vector" array_ip_ops) INCLUDE (name)')


def test_result_is_a_queryset(shop):
    expected = shop.expected(range(60))
    found = search(
        Item.objects.select_related("maker"), "embedding", [None, *shop.queries[1:]], k=3
    )
    assert found.count() == 12
    assert pairs(found.filter(rank=1)) == expected[3::3]
    inside = Item.objects.filter(id__in=found.values("id"))
    assert {item.id for item in inside} == {pk for _, pk in expected[3:]}
    for item in found:
        assert Item.maker.is_cached(item)
        difference = shop.queries[item.query_index - 1] - item.embedding
        assert item.distance == pytest.approx(np.linalg.norm(difference), rel=1e-5)
    single = Item.objects.order_by(Distance("embedding", shop.queries[0], metric="l2"))[:3]
    assert [(1, item.id) for item in single] == expected[:3]


def test_field(shop):
    item = Item.objects.get(id=1)
    item.embedding = np.array([1, 2.5, 3, 4])
    item.full_clean()
    item.save()
    assert Item.objects.get(embedding=[1, 2.5, 3, 4]).embedding == [1, 2.5, 3, 4]
    assert '"[1.0, 2.5, 3.0, 4.0]"' in serializers.serialize("json", [item])
    item.embedding = None
    Item.objects.bulk_update([item], ["embedding"])
    assert Item.objects.get(embedding=None) == item

    form = modelform_factory(Item, fields=["embedding"])
    assert form({"embedding": "[1, 2, 3, 4]"}, instance=item).is_valid()
    assert "Expected 4 dimensions" in str(form({"embedding": "[1]"}, instance=item).errors)
    for bad in ["words", [1, 2, 3, float("nan")], [1, 2, 3, None], [[1], [2, 3]]]:
        with pytest.raises(ValidationError):
            VectorField().clean(bad, None)


def test_pgvector_fields(pgvector, conn, create):
    create(Point)
    Point.objects.bulk_create(Point(id=n, full=v, half=v) for n, v in [(1, [1, 0]), (2, [0, 1])])
    for field in ("full", "half"):
        assert pairs(search(Point, field, [[0, 2], [3, 0]], k=1)) == [(1, 2), (2, 1)]
        assert Point.objects.order_by(Distance(field, [0, 2], metric="cosine"))[0].id == 2
    definitions = conn.execute("""SELECT split_part(indexdef, 'USING ', 2) FROM pg_indexes
                                  WHERE indexname LIKE 'by%' ORDER BY indexname""")
    assert definitions.fetchall() == [
        ("batchivf (\"full\" vector_ip_ops) WITH (quantizer=sq8, lists='2')",),
        ("batchivf (half halfvec_cosine_ops)",),
    ]


def test_extension_operation(conn, create):
    conn.execute("DROP EXTENSION batchivf")
    with connection.schema_editor() as editor:
        BatchIvfExtension().database_forwards("shop", editor, None, None)
    assert conn.execute("SELECT '{3}'::real[] <-> '{1}'").fetchone() == (2,)


def assert_same_rows(rows):
    """A search with room for all rows returns those of the ORM's own query; gives their ids."""
    expected = sorted(row.pk for row in rows)
    assert sorted(row.pk for row in search(rows, "v", [0], metric="l2")) == expected, rows.query
    return expected


def model(table, column="v", key="id", **fields):
    meta = type("Meta", (), {"db_table": table, "app_label": "shop", "apps": Apps()})
    fields |= {"id": models.IntegerField(primary_key=True, db_column=key)}
    fields |= {"v": VectorField(db_column=column), "Meta": meta, "__module__": __name__}
    return type("Row", (models.Model,), fields)


def test_values_match_what_the_orm_matches(create):
    odd = 'it\'s \\ "{é,NULL}" %s $1'
    noon = datetime.datetime(2020, 2, 3, 12, tzinfo=datetime.timezone.utc)
    kinds = {
        "blob": (models.BinaryField(), b"a''b\\\\", b"a'b\\"),
        "blobs": (ArrayField(models.BinaryField()), [b"a''b"], [b"a'b"]),
        "words": (models.TextField(), "", odd),
        "labels": (ArrayField(models.TextField()), ["NULL"], [odd]),
        "at": (models.DateTimeField(), noon.replace(hour=0), noon),
        "span": (models.DurationField(), datetime.timedelta(1), datetime.timedelta(-1, 5)),
        "key": (models.UUIDField(), uuid.UUID(int=1), uuid.UUID(int=2)),
        "price": (models.DecimalField(max_digits=5, decimal_places=2), 1, Decimal("1.01")),
        "doc": (models.JSONField(encoder=DjangoJSONEncoder), {"a": None}, {"a": odd, "b": noon}),
        "during": (IntegerRangeField(), (1, 3), (3, 5)),
        "address": (models.GenericIPAddressField(), "10.0.0.1", "::1"),
        "flag": (models.BooleanField(null=True), True, None),
    }
    row = model("things", **{f"{name}_value": kind[0] for name, kind in kinds.items()})
    create(row)
    for n in (1, 2):
        row.objects.create(id=n + 1, v=[n], **{f"{name}_value": k[n] for name, k in kinds.items()})
    for name, kind in kinds.items():
        assert assert_same_rows(row.objects.filter(**{f"{name}_value": kind[2]})) == [3]
        rows = row.objects.filter(**{f"{name}_value": each(kind[1:])})
        found = pairs(search(rows, "v", [[0], [0]], metric="l2"))
        assert found == [(1, 2), (2, 3)][: 1 if kind[2] is None else 2], name
    assert assert_same_rows(row.objects.filter(words_value__contains="\\")) == [3]
    # 0.1 is a numeric if the client binds it, and a float8 if the server does.
    tenths = assert_same_rows(row.objects.alias(x=F("id") * 0.1).filter(x=0.3))
    assert tenths == ([] if connection.features.uses_server_side_binding else [3])


@pytest.mark.parametrize("kind", ["", "TEMP"])
def test_table_is_the_one_that_the_orm_names(create, kind):
    names = ["line", "point", "name", "text", "shadowed", "Mixed.Case", '"Quoted"', "100%%"]
    tables = names if kind else [*names, 'a"."b', '"a"."C"']
    with connection.cursor() as cursor:
        cursor.execute("CREATE SCHEMA a; CREATE TYPE a.shadowed AS ENUM ()")
        for table in tables:
            row = model(table, column='"The ""V"" %%"', key='"Key"')
            quoted = connection.ops.quote_name(table)
            cursor.execute("SET search_path = public")
            cursor.execute(f'CREATE {kind} TABLE {quoted} ("Key" int, "The ""V"" %%" real[])', [])
            cursor.execute(f"INSERT INTO {quoted} VALUES (1, '{{1}}'), (2, '{{2}}')", [])
            cursor.execute("SET search_path = a, public")
            assert assert_same_rows(row.objects.all()) == [1, 2]
            assert assert_same_rows(row.objects.filter(id__gt=1)) == [2]
            assert assert_same_rows(row.objects.filter(id__gt=1).distinct()) == [2]


def test_the_nearest_groups(shop):
    found = search(Item, "embedding", shop.queries[:1], k=5, distinct_on="maker")
    assert sorted(item.maker.name for item in found) == ["a", "b"]


class Code(models.Model):
    bits = pgvector.django.BitField(length=8)
    half = pgvector.django.HalfVectorField(dimensions=2)

    class Meta:
        indexes = (
            BatchIvfIndex(name="by_hamming", fields=["bits"], metric="hamming"),
            BatchIvfIndex(name="by_jaccard", fields=["bits"], metric="Jaccard"),
            BatchIvfIndex(name="by_l1", fields=["half"], metric="l1"),
        )


@pytest.mark.usefixtures("pgvector")
def test_bits_and_l1(create):
    create(Code)
    for n, (bits, half) in enumerate([("00000000", [2, 2]), ("11111100", [0, 3])]):
        Code.objects.create(id=n, bits=bits, half=half)
    for field, metric, queries, expected in [
        ("bits", "hamming", ["11000000", b"\xc0", [True] * 2 + [False] * 6], [(0, 2), (1, 4)]),
        ("bits", "jaccard", ["11100000"], [(1, 0.5), (0, 1)]),
        ("half", "l1", [np.zeros(2), "[0,0]"], [(1, 3), (0, 4)]),
    ]:
        for query in queries:
            found = search(Code, field, query, metric=metric)
            assert list(found.values_list("id", "distance")) == expected
            found = Code.objects.annotate(d=Distance(field, query, metric=metric)).order_by("d")[:2]
            assert list(found.values_list("id", "d")) == expected
    with pytest.raises(ValueError, match="zeros and ones"):
        Distance("bits", [192], metric="hamming")
