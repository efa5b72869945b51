"""Makes the source archive or the Debian package in dist/, then installs it and runs a search."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from tools.cache import SOURCE, cache_dir
from tools.cluster import Cluster
from tools.provision import DEBIAN_SERVERS, output
from tools.server import Server

META = json.loads((SOURCE / "META.json").read_text())
STEM = f"{META['name']}-{META['version']}"
DIST = SOURCE / "dist"

DEBIAN_CONTROL = """\
Package: {package}
Source: {name}
Version: {version}-1
Architecture: {architecture}
Maintainer: {maintainer}
Installed-Size: {kilobytes}
Depends: postgresql-{major}, libopenblas0, {libraries}
Suggests: postgresql-{major}-pgvector
Section: database
Priority: optional
Description: {abstract}
{paragraph}
"""
TRIAL = """
CREATE EXTENSION batchivf;
CREATE TABLE items AS SELECT id, ARRAY[id, id]::real[] AS embedding
    FROM generate_series(1, 5000) id;
CREATE INDEX ON items USING batchivf (embedding array_l2_ops);
"""


def write_archive(revision: str, path: Path) -> None:
    git = ["git", "-C", str(SOURCE), "-c", "tar.umask=022"]
    output(*git, "archive", f"--prefix={STEM}/", "--output", path, revision)


def write_archives(kind: str) -> list[Path]:
    """Archive HEAD.  An unpacked archive has no git, and its files are taken as they are."""
    tar, zip_file = DIST / f"{STEM}.tar.gz", DIST / f"{STEM}.zip"
    if (SOURCE / ".git").exists():
        if output("git", "-C", SOURCE, "status", "--porcelain", "--untracked-files=no"):
            print("Packaging HEAD, without the changes that are not committed.")
        write_archive("HEAD", tar)
        write_archive("HEAD", zip_file)
        return [tar, zip_file]
    if kind == "dist":
        sys.exit("make dist needs a git checkout")
    output("tar", "-czf", tar, "-C", SOURCE, "--exclude=./dist", f"--transform=s,^[.],{STEM},", ".")
    return [tar]


@contextmanager
def unpacked(server: Server, archive: Path) -> Iterator[Server]:
    """Yield the server with a source archive in place of the checkout, and clean up after it."""
    with tempfile.TemporaryDirectory(dir=cache_dir("sources")) as folder:
        output("tar", "--extract", "--touch", "--file", archive, "--directory", folder)
        other = replace(server, source=Path(folder, STEM))
        try:
            yield other
        finally:
            shutil.rmtree(other.home)


def try_search(server: Server) -> None:
    with Cluster(server) as cluster:
        cluster.execute(TRIAL)
        query = "SELECT (item).id FROM batchivf_search(NULL::items, 'embedding', '{7.2,7.2}', 3)"
        if (found := cluster.execute(query)) != [(7,), (8,), (6,)]:
            sys.exit(f"the installed extension found {found}, not rows 7, 8 and 6")


def make_deb(server: Server) -> Path:
    """Package what `make install` puts in place, for one of Debian's own servers."""
    if not Path(server.config("bindir")).is_relative_to(DEBIAN_SERVERS):
        sys.exit(f"{server.pg_config} is not from a Debian package")
    package = f"postgresql-{server.version}-{META['name']}"
    root = server.home / "debian" / package
    server.make("install", f"DESTDIR={root}")
    [library] = root.rglob("*.so")
    output("strip", "--strip-unneeded", library)
    library.chmod(0o644)
    docs = root / "usr" / "share" / "doc" / package
    shutil.copytree(server.source / "docs", docs / "docs")
    shutil.copy(server.source / "LICENSE", docs / "copyright")
    for readme in server.source.glob("README*"):
        shutil.copy(readme, docs)

    # dpkg-shlibdeps insists on these two, and reads nothing from them.
    (root.parent / "control").touch()
    (root / "DEBIAN").mkdir()
    shlibdeps = ["dpkg-shlibdeps", "--warnings=0", "-O", str(library)]
    libraries = subprocess.check_output(shlibdeps, cwd=server.home, text=True)
    architecture = output("dpkg", "--print-architecture")
    fields = META | {
        "package": package,
        "major": server.version,
        "architecture": architecture,
        "maintainer": os.environ.get("DEBEMAIL", META["maintainer"]),
        "kilobytes": output("du", "-sk", root).split()[0],
        "libraries": libraries.strip().partition("=")[2],
        "paragraph": textwrap.indent(textwrap.fill(META["description"], 78), " "),
    }
    (root / "DEBIAN" / "control").write_text(DEBIAN_CONTROL.format_map(fields))
    deb = DIST / f"{package}_{META['version']}-1_{architecture}.deb"
    output("dpkg-deb", "--root-owner-group", "--build", root, deb)
    return deb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("dist", "deb"))
    parser.add_argument("version", help="the extension's version, which META.json must match")
    options = parser.parse_args()
    if {META["version"], *(p["version"] for p in META["provides"].values())} != {options.version}:
        sys.exit(f"META.json does not give version {options.version} throughout")

    DIST.mkdir(exist_ok=True)
    products = write_archives(options.kind)
    with unpacked(Server.find(), products[0]) as server:
        if options.kind == "deb":
            server.copy_installation()
            products = [make_deb(server)]
            output("dpkg-deb", "--extract", products[0], server.home / "root")
        else:
            server.install()
        try_search(server)
    print("Made, installed outside the checkout, and searched with:", *products, sep="\n  ")


if __name__ == "__main__":
    main()
