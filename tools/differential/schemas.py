"""Random schemas, each a script that needs no data from outside.

`items` is searched, `queries` has the same columns, and `users` and `docs` are side tables.  In all
four, `live` is `id % 5 < 3`.  Only where it holds can `txt` be cast to a vector and `code` to int.
"""

from dataclasses import dataclass, field
from random import Random

OPERATORS = {"l2": "<->", "cosine": "<=>", "ip": "<#>", "maxsim": "<@#>"}
# pgvector's functions that are behind its operators.
FUNCTIONS = {"l2": "l2_distance", "cosine": "cosine_distance", "l1": "l1_distance"}
DIRECT_OPERATORS = {"l1": "<+>", "hamming": "<~>", "jaccard": "<%>"}
QUANTIZERS = ["auto", "flat", "sq8", "pq4", "pq8", "rabitq"]
STATISTICS = ["fresh", "stale", "absent"]
QUERIES, USERS, TENANTS = 40, 200, 6
COLUMNS = "id, tenant, doc, price, live, code, txt"

PARTIAL = ["live", "price < 700", "v IS NOT NULL"]
BTREES = ["id", "id", "tenant", "price", "doc", "tenant, price"]
KEYS = ["tenant", "tenant", "tenant", "tenant, live", "doc", "code", "(id % 2), tenant"]
INCLUDED = ["price", "price, live", "id, doc, price, live, code", "tenant, code, txt"]
POLICIES = [
    "tenant < 4",
    "live OR id % 2 = 0",
    "id < 50",
    "tenant = current_setting('trial.tenant')::int",
    "tenant <> (SELECT tenant FROM users WHERE users.id = 7)",
    "tenant IN (SELECT tenant FROM users WHERE users.id < 3)",
    "EXISTS (SELECT FROM docs WHERE docs.id = items.doc AND docs.owner < 60)",
    "doc IN (SELECT id FROM docs WHERE owner < 5)",
]


@dataclass
class Schema:
    """A script, and what statements need to know about the tables that it makes."""

    rows: int
    metric: str
    dimensions: int
    column_type: str
    statistics: str
    # What is indexed, as a format of the column, and that expression's type.
    expression: str
    indexed_type: str
    predicate: str | None = None
    secured: bool = False
    script: list[str] = field(default_factory=list)
    # Read from the tables once they exist: query vectors as text, and distances that occur.
    points: list[str] = field(default_factory=list)
    radii: list[str] = field(default_factory=list)

    @property
    def operator(self) -> str:
        return (OPERATORS | DIRECT_OPERATORS)[self.metric]

    @property
    def function(self) -> str | None:
        return FUNCTIONS.get(self.metric) if "vec" in self.indexed_type else None

    def indexed(self, vector: str) -> str:
        return self.expression.format(vector)


def draw_schema(
    rng: Random, pgvector: bool, rows: int | None = None, statistics: str | None = None
) -> Schema:
    """Make a schema; by default with just enough rows for each table's index to be trained."""
    layout = rng.choices(["plain", "hash", "list", "range", "inherited"], [8, 1, 2, 1, 1])[0]
    parts = 1 if layout == "plain" else rng.choice([2, 2, 3])
    if layout == "list" and rng.random() < 0.3:
        parts = TENANTS
    metric = rng.choices(list(OPERATORS), [4, 4, 2, 1])[0]
    dimensions = rng.choice([2, 3, 8, 8, 17])
    column_type = indexed_type = "real[]"
    expression = "{}"
    if pgvector and metric != "maxsim" and rng.random() < 0.35:
        column_type = indexed_type = f"{rng.choice(['vector', 'vector', 'halfvec'])}({dimensions})"
    if metric != "maxsim" and rng.random() < 0.15:
        if column_type == "real[]":
            expression = "trim_array({}, 1)"
        else:
            other = "vector" if column_type.startswith("halfvec") else "halfvec"
            indexed_type = f"{other}({dimensions})"
            expression = f"({{}})::{indexed_type}"
    if column_type != "real[]" and rng.random() < 0.4:
        metric = rng.choice(list(DIRECT_OPERATORS))
        if metric != "l1":
            dimensions = rng.choice([9, 33, 64])
            column_type, indexed_type = f"vector({dimensions})", f"bit({dimensions})"
            expression = f"binary_quantize({{}})::{indexed_type}"
            if rng.random() < 0.7:
                column_type, expression = indexed_type, "{}"
    schema = Schema(
        rows or min(parts * rng.randrange(720, 900), 3600),
        metric,
        dimensions,
        column_type,
        statistics or rng.choices(STATISTICS, [3, 1, 1])[0],
        expression,
        indexed_type,
        predicate=rng.choice(PARTIAL) if rng.random() < 0.12 else None,
        secured=rng.random() < 0.25,
    )
    tables, leaves = make_tables(rng, schema, layout, parts)
    schema.script = [
        *make_functions(rng, schema),
        *tables,
        *make_side_tables(rng, schema),
        *make_history(rng, schema, layout, leaves),
        *make_access(rng, schema),
    ]
    return schema


def make_functions(rng: Random, schema: Schema) -> list[str]:
    """`point(i)` is row i's vector: clustered, perhaps with ties, copies, zeros and NULLs."""
    clusters, spread = rng.choice([1, 7, 30]), rng.choice([0.1, 0.4])
    source = rng.choice(["i", "i", "i", "i / 3", "CASE WHEN i % 11 = 0 THEN 0 ELSE i END"])
    element = f"noise(({source}) % {clusters}, j) + {spread} * noise(({source}) + 100, j)"
    if rng.random() < 0.15:
        element = f"round(8 * ({element}))"
    if rng.random() < 0.4:
        element = f"CASE WHEN i % 89 = 13 THEN 0 ELSE {element} END"
    series = "ARRAY(SELECT {} FROM generate_series({}, {}) j)"
    vector = series.format(element, 1, schema.dimensions)
    if schema.metric == "maxsim":
        vector = f"ARRAY[{vector}, {series.format(element, 21, 20 + schema.dimensions)}]"
    if schema.column_type.startswith("bit"):
        vector = f"binary_quantize({vector}::vector)::{schema.column_type}"
    else:
        vector += f"::real[]::{schema.column_type}"
    if rng.random() < 0.5:
        vector = f"CASE WHEN i % {rng.choice([19, 97])} <> 9 THEN {vector} END"
    tenant = rng.choice([f"i % {TENANTS}", "i % 2", f"least(i % 17, {TENANTS - 1})"])
    return [
        "CREATE FUNCTION noise(i int, j int) RETURNS float8 IMMUTABLE PARALLEL SAFE\n"
        f"  RETURN hashint4(i * 64 + j + {rng.randrange(10**6)}) / 2147483648::float8",
        f"CREATE FUNCTION point(i int) RETURNS {schema.column_type} IMMUTABLE PARALLEL SAFE\n"
        f"  RETURN {vector}",
        "CREATE FUNCTION made(low int, high int) RETURNS TABLE\n"
        "  (id int, tenant int, doc int, price int, live bool, code text, txt text, "
        f"v {schema.column_type})\n"
        f"  LANGUAGE sql AS $$ SELECT i, {tenant}, i / 10, abs(hashint4(i) % 1000), i % 5 < 3,\n"
        "  CASE WHEN i % 5 < 3 THEN (i % 7)::text ELSE 'none' END,\n"
        f"  CASE WHEN i % 5 >= 3 THEN 'pending' WHEN i < {USERS} THEN point(i)::text END,\n"
        "  point(i) FROM generate_series(low, high - 1) i $$",
        "CREATE FUNCTION opaque(i int) RETURNS int STABLE LANGUAGE plpgsql\n"
        "  AS 'BEGIN RETURN i; END'",
        "CREATE TYPE hit AS (id int, d float8)",
    ]


def make_tables(
    rng: Random, schema: Schema, layout: str, parts: int
) -> tuple[list[str], list[str]]:
    """Return the commands that make `items`, and the tables that hold its rows."""
    columns = ["id int", "tenant int", "doc int", "price int", "live bool", "code text"]
    columns += ["txt text", f"v {schema.column_type}", "hits hit[]"]
    create = f"CREATE TABLE items ({', '.join(columns)})"
    if layout == "plain":
        return [f"{create} WITH (fillfactor = {rng.choice([70, 100])})"], ["items"]

    keys = {"hash": rng.choice(["id", "tenant"]), "list": "tenant", "range": "price"}
    script = [f"{create} PARTITION BY {layout} ({keys[layout]})" if layout in keys else create]
    leaves = [] if layout in keys else ["items"]
    for n in range(len(leaves), parts):
        leaves.append(leaf := f"items_{n}")
        order = rng.sample(columns, len(columns)) if rng.random() < 0.5 else columns
        script.append(f"CREATE TABLE {leaf} ({', '.join(order)})")
        bounds = {
            "hash": f"WITH (MODULUS {parts}, REMAINDER {n})",
            "list": f"IN ({', '.join(map(str, range(n, TENANTS, parts)))})",
            "range": f"FROM ({1000 * n // parts}) TO ({1000 * (n + 1) // parts})",
        }
        if layout in keys:
            script.append(f"ALTER TABLE items ATTACH PARTITION {leaf} FOR VALUES {bounds[layout]}")
        else:
            script.append(f"ALTER TABLE {leaf} INHERIT items")
    return script, leaves


def make_side_tables(rng: Random, schema: Schema) -> list[str]:
    """Some queries equal a row of `items`, and the rest are new."""
    script = [
        "CREATE TABLE queries (LIKE items)",
        f"INSERT INTO queries SELECT * FROM made(0, {QUERIES})",
        "UPDATE queries SET v = point(id + 1000000) WHERE id % 3 > 0",
        "CREATE TABLE users AS SELECT id, id % 2 + id / 2 % 3 / 2 * 2 AS tenant, id % 5 < 3 AS live"
        f" FROM generate_series(0, {USERS - 1}) id",
        "CREATE TABLE docs AS SELECT id, id * 7 % 100 AS owner, id % 5 < 3 AS live"
        f" FROM generate_series(0, {schema.rows // 10 - 3}) id",
        "CREATE TABLE found (query bigint, id int, d float8, x float8)",
        "ALTER TABLE users ADD PRIMARY KEY (id)",
        "ALTER TABLE docs ADD PRIMARY KEY (id)",
    ]
    if rng.random() < 0.5:
        script.append("ALTER TABLE queries ADD PRIMARY KEY (id)")
    if schema.statistics != "absent":
        script.append("ANALYZE queries, users, docs")
    return script


def make_history(rng: Random, schema: Schema, layout: str, leaves: list[str]) -> list[str]:
    """Load and index `items`, and leave rows dead, moved or not yet packed."""

    def load(low: int, high: int) -> list[str]:
        rows = f"({COLUMNS}, v) SELECT * FROM made({low}, {high})"
        if layout != "inherited":
            return [f"INSERT INTO items {rows}"]
        return [
            f"INSERT INTO {leaf} {rows} WHERE id % {len(leaves)} = {n}"
            for n, leaf in enumerate(leaves)
        ]

    def index(table: str) -> str:
        quantizers = QUANTIZERS[:2] if schema.metric in DIRECT_OPERATORS else QUANTIZERS
        options = [f"quantizer = {rng.choice(quantizers)}"]
        if rng.random() < 0.6:
            options.append(f"lists = {rng.choice([1, 4, 16, 40]) * (1 + schema.rows // 20000)}")
        if rng.random() < 0.2 and "flat" not in options[0]:
            options.append("store_vectors = off")
        if rng.random() < 0.3:
            options.append("graph = on")
        family = schema.indexed_type.partition("(")[0].replace("real[]", "array")
        column = "v" if schema.expression == "{}" else f"({schema.indexed('v')})"
        keys = f"{rng.choice(KEYS)}, " if rng.random() < 0.4 else ""
        included = f" INCLUDE ({rng.choice(INCLUDED)})" if rng.random() < 0.35 else ""
        return (
            f"CREATE INDEX ON {table} USING batchivf"
            f" ({keys}{column} {family}_{schema.metric}_ops){included}"
            f" WITH ({', '.join(options)})"
            + (f" WHERE {schema.predicate}" if schema.predicate else "")
        )

    # An index made on no rows stays untrained until a VACUUM.
    built = int(schema.rows * rng.choices([1, 0.8, 0], [5, 4, 1])[0])
    early = built // 10 if schema.statistics == "stale" else built
    whole = leaves if layout == "inherited" else ["items"]
    some = rng.sample(leaves, rng.randint(max(len(leaves) - 1, 1), len(leaves)))
    script = load(0, early)
    if schema.statistics == "stale":
        script += ["ANALYZE items", *load(early, built)]
    script += map(index, rng.choice([whole, some]))
    for columns in dict.fromkeys(rng.sample(BTREES, rng.randrange(4))):
        script += [f"CREATE INDEX ON {table} ({columns})" for table in whole]
    if built < schema.rows:
        script += load(built, schema.rows)
    changes = [
        f"DELETE FROM items WHERE id % {rng.choice([3, 7, 50])} = 2",
        "DELETE FROM items WHERE id % 7 = 1 AND id > 50",
        "UPDATE items SET price = (price + 500) % 1000 WHERE id % 9 = 0",
        "UPDATE items SET v = point(id + 500000) WHERE id % 13 = 1",
        "UPDATE items SET tenant = 3 WHERE id % 4 = 0 AND id > 50",
        "VACUUM items",
    ]
    script += rng.sample(changes, rng.randrange(4))
    if schema.statistics == "fresh":
        script.append(f"ANALYZE {', '.join(dict.fromkeys(['items', *leaves]))}")
    return script


def make_access(rng: Random, schema: Schema) -> list[str]:
    """Views of `items`, and the role `reader`, to whom row security may apply."""
    invoker = "security_invoker = on"
    script = [
        f"CREATE VIEW shown WITH ({invoker}) AS SELECT * FROM items WHERE price <> 500",
        f"CREATE VIEW guarded WITH ({invoker}, security_barrier) AS\n"
        "  SELECT * FROM items WHERE id % 10 <> 4",
        f"CREATE VIEW indexed WITH ({invoker}) AS\n"
        f"  SELECT {COLUMNS}, {schema.indexed('v')} AS v FROM items",
        "GRANT ALL ON SCHEMA trial TO reader",
        "GRANT ALL ON ALL TABLES IN SCHEMA trial TO reader",
    ]
    if schema.secured:
        script.append("ALTER TABLE items ENABLE ROW LEVEL SECURITY")
        for n, policy in enumerate(rng.sample(POLICIES, rng.choice([1, 1, 2]))):
            kind = rng.choice(["PERMISSIVE", "RESTRICTIVE"]) if n else "PERMISSIVE"
            script.append(
                f"CREATE POLICY p{n} ON items AS {kind} USING ({policy}) WITH CHECK (true)"
            )
    return script


def preamble(schema: Schema) -> list[str]:
    """What comes before a schema's script, in a database that may hold an earlier one."""
    extension = "batchivf" if schema.column_type == "real[]" else "batchivf_pgvector"
    return [
        "SET client_min_messages = warning",
        f"CREATE EXTENSION IF NOT EXISTS {extension} SCHEMA public CASCADE",
        "DROP SCHEMA IF EXISTS trial CASCADE",
        "DROP ROLE IF EXISTS reader",
        "CREATE ROLE reader",
        "CREATE SCHEMA trial",
        "SET search_path = trial, public",
        "SET trial.tenant = 1",
    ]
