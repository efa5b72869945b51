"""A private copy of a PostgreSQL installation, with the extension built and installed in it.

Each checkout, server and flavor has its own folder in the cache, so nothing is written to the
checkout or to the system's PostgreSQL.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tools.cache import SOURCE, cache_dir, locked
from tools.provision import find_pg_config, output

FLAVORS = {
    "plain": "-g",
    "strict": "-Werror -DUSE_ASSERT_CHECKING",
    "sanitize": "-g -O1 -U_FORTIFY_SOURCE -fno-omit-frame-pointer -DUSE_ASSERT_CHECKING "
    "-fsanitize=address,undefined -fno-sanitize-recover=all",
}
BUILD_INPUTS = (
    "Makefile",
    "*.control",
    "src/**/*.[ch]",
    "src/**/*.sql",
    "test/*/*_test.c",
    "tools/include/*.h",
)


def link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


@dataclass(frozen=True)
class Server:
    """A PostgreSQL installation, and the source tree and compiler flags to build for it."""

    pg_config: Path
    flavor: str = "plain"
    source: Path = SOURCE

    @staticmethod
    def find(choice: str | None = None, flavor: str = "plain") -> "Server":
        """Take the given version or pg_config, else $PG, else the system's server."""
        return Server(find_pg_config(choice or os.environ.get("PG")), flavor)

    def config(self, name: str) -> str:
        return output(self.pg_config, f"--{name}")

    @cached_property
    def version(self) -> int:
        """The major version."""
        return int(self.config("version").split()[1].replace("beta", ".").split(".")[0])

    @cached_property
    def home(self) -> Path:
        digest = hashlib.sha256(f"{self.source} {self.pg_config}".encode()).hexdigest()[:8]
        return cache_dir("build", f"{self.source.name}-{self.version}-{self.flavor}-{digest}")

    @property
    def build_dir(self) -> Path:
        return self.home / "objects"

    def private(self, folder: str) -> Path:
        """Return where the copy keeps one of pg_config's folders, such as "sharedir"."""
        return self.home / "root" / self.config(folder).lstrip("/")

    @cached_property
    def bindir(self) -> Path:
        return self.private("bindir")

    def has_extension(self, name: str) -> bool:
        return (self.private("sharedir") / "extension" / f"{name}.control").exists()

    @cached_property
    def environment(self) -> dict[str, str]:
        """What the postgres process needs in its environment to load this flavor."""
        if self.flavor != "sanitize":
            return {}
        return {
            "LD_PRELOAD": output("cc", "-print-file-name=libasan.so"),
            "ASAN_OPTIONS": "detect_leaks=0:abort_on_error=1:detect_stack_use_after_return=0",
            "UBSAN_OPTIONS": "print_stacktrace=1:abort_on_error=1",
        }

    def make(self, *arguments: str) -> None:
        """Run the project's Makefile in the build folder, over links to the sources."""
        with locked(self.home.name):
            self._link_sources()
            command = ["make", "-sk", f"-j{os.cpu_count()}", f"PG_CONFIG={self.pg_config}"]
            command += [f"EXTRA_CFLAGS={FLAVORS[self.flavor]}", *arguments]
            environment = {k: v for k, v in os.environ.items() if not k.startswith("MAKE")}
            if subprocess.call(command, cwd=self.build_dir, env=environment):
                sys.exit(f"the build for PostgreSQL {self.version} failed")

    def install(self) -> "Server":
        """Build the extension and install it into the private copy."""
        self.copy_installation()
        self.make("install", f"DESTDIR={self.home / 'root'}")
        return self

    def copy_installation(self) -> None:
        """Copy the server's folders in their own layout, which is how it finds its files."""
        original = Path(self.config("bindir"), "postgres").stat()
        stamp = self.home / "root" / f"copy-of-{original.st_size}-{int(original.st_mtime)}"
        with locked(self.home.name):
            if stamp.exists():
                return
            shutil.rmtree(stamp.parent, ignore_errors=True)
            shutil.rmtree(self.build_dir, ignore_errors=True)
            for folder in ("bindir", "pkglibdir", "sharedir"):
                shutil.copytree(
                    self.config(folder),
                    self.private(folder),
                    symlinks=True,
                    ignore=shutil.ignore_patterns("batchivf*", "bitcode"),
                    copy_function=link_or_copy,
                )
            if output(self.bindir / "pg_config", "--sharedir") == self.config("sharedir"):
                self._rewrite_prefix()
            stamp.touch()

    def _rewrite_prefix(self) -> None:
        """Point a conda build at its copy, as conda does: in the padded paths in the program."""
        old, new = bytes(Path(self.config("bindir")).parent), bytes(self.bindir.parent)
        padded = re.escape(old) + rb"(/[^\0]*)\0{%d}(?=\0)" % (len(new) - len(old))
        program = self.bindir / "postgres"
        code = re.sub(padded, lambda path: new + path[1], program.read_bytes())
        program.unlink()  # It may be a hard link to the original.
        program.write_bytes(code)
        program.chmod(0o755)

    def _link_sources(self) -> None:
        for link in list(self.build_dir.rglob("*")):
            if link.is_symlink() and not link.exists():
                link.unlink()
                # What was made from a deleted file is out of date, though make cannot tell.
                for product in self.build_dir.glob("*.so"):
                    product.unlink()
        for pattern in BUILD_INPUTS:
            for path in self.source.glob(pattern):
                link = self.build_dir / path.relative_to(self.source)
                if not link.is_symlink():
                    link.parent.mkdir(parents=True, exist_ok=True)
                    link.symlink_to(path)
