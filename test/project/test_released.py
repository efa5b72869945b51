"""What a release offered is still offered: its scripts, SQL objects, settings and Python names."""

import ast
import io
import json
import lzma
import re
import subprocess
import tarfile

import pytest
from support.plans import scans

from tools.cache import SOURCE
from tools.cluster import Cluster
from tools.released import RELEASES

MEMBERS = """(SELECT classid, objid FROM pg_depend JOIN pg_extension e ON e.oid = refobjid
              WHERE extname LIKE 'batchivf%' AND deptype = 'e')"""

OBJECTS = {
    "names": f"SELECT pg_describe_object(classid, objid, 0) FROM {MEMBERS} m",
    "functions": f"""
        SELECT proname, pg_get_function_arguments(oid), pg_get_function_result(oid), provolatile,
               proisstrict, proacl::text
        FROM pg_proc WHERE (tableoid, oid) IN {MEMBERS}""",
    "operators": f"""
        SELECT oid::regoperator::text, oprresult::regtype::text, oprcode::regprocedure::text,
               oprcom::regoperator::text
        FROM pg_operator WHERE (tableoid, oid) IN {MEMBERS}""",
    "operator classes": f"""
        SELECT opcname, opcintype::regtype::text, opcdefault, amopopr::regoperator::text,
               amoppurpose, amproc::regprocedure::text
        FROM pg_opclass c JOIN pg_amop ON amopfamily = opcfamily
             JOIN pg_amproc ON amprocfamily = opcfamily
        WHERE (c.tableoid, c.oid) IN {MEMBERS}""",
}

SETTINGS = """SELECT name, (vartype, unit, context, boot_val)::text, min_val::float8,
                     max_val::float8, enumvals
              FROM pg_settings WHERE name LIKE 'batchivf.%'"""

# The ends of each index option's range, or all of its values.
OPTIONS = {
    "lists": [1, 65536],
    "quantizer": ["auto", "flat", "sq8", "pq4", "pq8", "rabitq"],
    "subvectors": [1, 16000],
    "dimensions": [1, 16000],
    "store_vectors": ["on", "off"],
    "recall": [1e-9, 1],
}

ITEMS = """CREATE TABLE items AS SELECT id, ARRAY[id, id % 70]::real[] AS v
               FROM generate_series(1, 5000) id;
           CREATE INDEX items_idx ON items USING batchivf (v array_l2_ops);
           ANALYZE items"""
CALL = "SELECT distance FROM batchivf_search(NULL::items, 'v', '[[1,2],[3,4]]'"
EXPLAINED = [
    f"{CALL}, filter => 'id > 5', min_probes => 2, max_probes => 9)",
    f"{CALL}, probes => 2, refine => 3)",
    f"{CALL}, metric => 'ip')",
    "SELECT id FROM items WHERE id > 5 AND v <-> '{1,2}' < 99 ORDER BY v <-> '{1,2}' LIMIT 3",
    """SELECT n.id FROM items q,
       LATERAL (SELECT id FROM items WHERE id <> q.id ORDER BY v <-> q.v LIMIT 3) n
       WHERE q.id < 9""",
]


@pytest.fixture(scope="module", params=RELEASES)
def release(request):
    return RELEASES[request.param]


@pytest.fixture(scope="module")
def old(release, server):
    """A connection to a server that runs the release."""
    with Cluster(release.install(server)) as cluster, cluster.connect() as conn:
        create_extensions(server, conn)
        conn.execute(ITEMS)
        yield conn


@pytest.fixture
def new(server, conn):
    create_extensions(server, conn)
    conn.execute(ITEMS)
    return conn


def create_extensions(server, conn):
    conn.execute("CREATE EXTENSION IF NOT EXISTS batchivf")
    if server.has_extension("vector"):
        conn.execute("CREATE EXTENSION batchivf_pgvector CASCADE")


def files_in(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        files = {entry.name: tar.extractfile(entry).read() for entry in tar if entry.isfile()}
        return tar.pax_headers["comment"], files


def test_the_frozen_source_is_the_released_commit(release):
    commit, files = files_in(lzma.decompress(release.archive.read_bytes()))
    assert commit == release.commit
    assert f"default_version = '{release.version}'" in files["batchivf.control"].decode()
    has_commit = ["git", "-C", SOURCE, "cat-file", "-e", commit]
    if (SOURCE / ".git").exists() and subprocess.call(has_commit) == 0:
        assert files == files_in(release.tar_from_git())[1]


def test_released_scripts_are_installed_unchanged(release, server):
    scripts = list(release.install(server).private("sharedir").glob("extension/batchivf*.sql"))
    assert len(scripts) >= 2
    for script in scripts:
        installed = server.private("sharedir") / "extension" / script.name
        assert installed.read_bytes() == script.read_bytes()


def test_every_release_updates_to_the_one_version_of_this_tree(release, conn):
    meta = json.loads((SOURCE / "META.json").read_text())
    for name, provided in meta["provides"].items():
        query = """SELECT default_version FROM pg_available_extensions,
                          pg_extension_update_paths(name)
                   WHERE name = %s AND source = %s AND target = default_version
                         AND path IS NOT NULL"""
        assert conn.execute(query, [name, release.version]).fetchall() == [(meta["version"],)]
        assert provided["version"] == meta["version"]


@pytest.mark.parametrize("kind", OBJECTS)
def test_sql_objects(old, new, kind):
    released = set(old.execute(OBJECTS[kind]))
    assert len(released) >= 4
    assert released - set(new.execute(OBJECTS[kind])) == set()


def test_settings(old, new):
    released = old.execute(SETTINGS).fetchall()
    current = {name: rest for name, *rest in new.execute(SETTINGS)}
    assert released
    for name, definition, least, most, values in released:
        new_definition, new_least, new_most, new_values = current[name]
        assert new_definition == definition
        assert least is None or new_least <= least <= most <= new_most
        assert set(values or ()) <= set(new_values or ())


def test_index_options(release, old, new):
    source = (release.source() / "src" / "index" / "options.c").read_text()
    assert set(re.findall(r'add_\w+_reloption\(\w+, "(\w+)"', source)) <= set(OPTIONS)
    for conn in (old, new):
        with conn.transaction(force_rollback=True):
            for name, values in OPTIONS.items():
                for value in values:
                    conn.execute(f"ALTER INDEX items_idx SET ({name} = {value})")


@pytest.mark.parametrize("statement", EXPLAINED, ids=range(len(EXPLAINED)))
def test_explain_fields(old, new, statement):
    [released], [current] = scans(old, statement), scans(new, statement)
    assert set(released) - set(current) == set()


class Package:
    """The public names of the Python package, read from its source: Ray may not be installed."""

    def __init__(self, root):
        folder = root / "python" / "src" / "batchivf"
        self.modules = {path.stem: ast.parse(path.read_text()).body for path in folder.glob("*.py")}

    def find(self, module, name):
        """The module that defines a name and its definition there, or None."""
        for node in self.modules[module]:
            if getattr(node, "name", None) == name:
                return module, node
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("batchivf."):
                for alias in node.names:
                    if (alias.asname or alias.name) == name:
                        return self.find(node.module.removeprefix("batchivf."), alias.name)
        return None

    def members(self, module, name):
        """Yield (module, name, node) for a class's public fields and methods, inherited too."""
        if found := self.find(module, name):
            module, definition = found
            for base in definition.bases:
                yield from self.members(module, ast.unparse(base))
            for node in definition.body:
                if isinstance(node, ast.AnnAssign | ast.FunctionDef):
                    member = node.name if isinstance(node, ast.FunctionDef) else node.target.id
                    if member.endswith("__") or not member.startswith("_"):
                        yield module, member, node

    def parameters(self, module, function):
        """Yield (name, position or None, whether it is required)."""
        given = function.args
        positional = [*given.posonlyargs, *given.args]
        for position, argument in enumerate(positional):
            yield argument.arg, position, position < len(positional) - len(given.defaults)
        for argument, default in zip(given.kwonlyargs, given.kw_defaults, strict=True):
            yield argument.arg, None, default is None
        if given.vararg:
            yield "*", None, False
        if given.kwarg:
            unpacked = re.search(r"Unpack\[(\w+)\]", ast.unparse(given.kwarg.annotation))
            names = [m[1] for m in self.members(module, unpacked[1])] if unpacked else ["**"]
            yield from ((name, None, False) for name in names)

    def public(self):
        """Map each public name to its parameters, which only functions have."""
        found = {}
        for module, body in self.modules.items():
            for node in body:
                if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
                    for name in ast.literal_eval(node.value):
                        home, definition = found[module, name] = self.find(module, name)
                        if isinstance(definition, ast.ClassDef):
                            for owner, member, part in self.members(home, definition.name):
                                found[module, name, member] = owner, part
        return {
            ".".join(path): {name: rest for name, *rest in self.parameters(module, node)}
            if isinstance(node, ast.FunctionDef)
            else {}
            for path, (module, node) in found.items()
        }


def test_python_names_and_parameters(release):
    released, current = Package(release.source()).public(), Package(SOURCE).public()
    assert {"ray.search", "django.VectorField", "__init__.Neighbors.to_arrow"} <= set(released)
    assert "max_distance" in released["__init__.search"]
    assert set(released) - set(current) == set()
    for name, parameters in released.items():
        assert set(parameters) - set(current[name]) == set(), name
        for parameter, (position, required) in current[name].items():
            old_position, was_required = parameters.get(parameter, (None, False))
            assert old_position in (None, position), f"{name} moved {parameter}"
            assert was_required or not required, f"{name} now requires {parameter}"
