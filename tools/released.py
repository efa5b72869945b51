"""The releases that this tree must stay compatible with, built from frozen copies of their source.

The copies in test/released/ make that possible without git's history.  To add a release, name it
in RELEASES and run `python3 -m tools.released VERSION`.
"""

import hashlib
import lzma
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from tools.cache import SOURCE, cache_dir, locked
from tools.provision import output
from tools.server import Server

# What a build needs, and the Python package.
FROZEN_PATHS = ("Makefile", "*.control", "src", "tools/include", "python/src")


@dataclass(frozen=True)
class Release:
    version: str
    commit: str

    @property
    def archive(self) -> Path:
        return SOURCE / "test" / "released" / f"batchivf-{self.version}.tar.xz"

    def tar_from_git(self) -> bytes:
        """Return what the archive should hold, uncompressed.  This needs the history."""
        git = ["git", "-C", str(SOURCE), "-c", "tar.umask=022"]
        return subprocess.check_output([*git, "archive", self.commit, *FROZEN_PATHS])

    def source(self) -> Path:
        """Return the folder in the cache that holds the unpacked archive."""
        digest = hashlib.sha256(self.archive.read_bytes()).hexdigest()[:8]
        folder = cache_dir("sources") / f"release-{self.version}-{digest}"
        with locked(folder.name):
            if not folder.exists():
                partial = cache_dir("sources", f"{folder.name}.partial")
                output("tar", "--extract", "--file", self.archive, "--directory", partial)
                partial.rename(folder)
        return folder

    def install(self, server: Server) -> Server:
        """Return another copy of the same PostgreSQL, with this release installed in it.

        Checkouts share that copy, so it is not installed again while others may be running it.
        """
        released = replace(server, flavor="plain", source=self.source())
        stamp = released.home / "root" / "installed"
        with locked(f"{released.home.name}-install"):
            released.copy_installation()
            if not stamp.exists():
                released.install()
                stamp.touch()
        return released


RELEASES = {
    release.version: release
    for release in [Release("0.1.0", "995ae7275228b1fd695e4966c90c57e7f80cd0dc")]
}


def released_server(server: Server, version: str = "0.1.0") -> Server:
    """Return a Server like the given one, with a release in place of this checkout."""
    return RELEASES[version].install(server)


if __name__ == "__main__":
    frozen = RELEASES[sys.argv[1]]
    frozen.archive.write_bytes(lzma.compress(frozen.tar_from_git()))
