"""Installs what the developer's goals need: Debian packages, Python packages and servers.

It runs before any of them exist, so it uses the standard library alone.
"""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from tools.cache import CACHE, SOURCE, cache_dir, locked

VERSIONS = ("15", "16", "17", "18")
BUILD_PACKAGES = ("gcc", "libc6-dev", "make", "libopenblas0")
DEBIAN_SERVERS = Path("/usr/lib/postgresql")
DEBIAN_HEADERS = Path("/usr/include/postgresql")
APT_LISTS = Path("/var/lib/apt/lists")

# A profile is a file in tools/requirements and the Debian packages beyond BUILD_PACKAGES.
PROFILES: dict[str, tuple[str, tuple[str, ...]]] = {
    "test": ("dev", ("git",)),
    "clients": (
        "clients",
        ("default-jdk-headless", "git", "iproute2", "libpostgresql-jdbc-java", "pgbouncer"),
    ),
    "lint": ("dev", ("git", "clang-tidy")),
    "arm": ("dev", ("gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross", "qemu-user")),
    "fuzz": ("dev", ("clang", "libclang-rt-dev")),
    "deb": ("dev", ("git", "dpkg-dev")),
    "demo": ("demo", ("dataset-fashion-mnist",)),
    "bench": (
        "bench",
        (
            "dataset-fashion-mnist",
            "lomiri-wallpapers-16.04",
            "mate-backgrounds",
            "plasma-workspace-wallpapers",
            "wordnet-base",
        ),
    ),
}


def output(*command: str | Path) -> str:
    """Return what a command prints."""
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def apt_get(*arguments: str) -> bool:
    """Run apt-get as root, and say whether it succeeded."""
    sudo = [] if os.geteuid() == 0 else ["sudo"]
    command = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", *arguments]
    return bool(shutil.which(command[0])) and subprocess.call(command) == 0


def is_installed(package: str) -> bool:
    command = ["dpkg-query", "--show", "--showformat=${db:Status-Status}\n", package]
    status = subprocess.run(command, capture_output=True, text=True, check=False)
    return "installed" in status.stdout.split()


def install_packages(packages: Sequence[str]) -> None:
    """Install those Debian packages that are missing, and say so."""
    if not shutil.which("apt-get"):
        print(f"no apt-get here; assuming the equivalents of: {' '.join(packages)}")
        return
    if missing := [package for package in packages if not is_installed(package)]:
        with locked("apt"):
            print(f"installing with apt-get: {' '.join(missing)}", flush=True)
            apt_get("update")  # One broken source fails this, but need not fail the install.
            if not apt_get("install", "--no-install-recommends", *missing):
                sys.exit(f"could not install {' '.join(missing)}: install them as root")


def virtualenv(name: str) -> Path:
    """Return the Python of an environment that holds tools/requirements/NAME.txt."""
    requirements = SOURCE / "tools" / "requirements" / f"{name}.txt"
    home = CACHE / f"{name}-venv"
    python = home / "bin" / "python"
    stamp = home / f"installed-{hashlib.sha256(requirements.read_bytes()).hexdigest()[:12]}"
    with locked(home.name):
        if not stamp.exists():
            if not importlib.util.find_spec("ensurepip"):
                install_packages(["python3-venv"])
            print(f"installing with pip into {home}:", *requirements.read_text().split())
            if not (home / "bin" / "pip").exists():
                subprocess.run([sys.executable, "-m", "venv", home], check=True)
            subprocess.run([python, "-m", "pip", "install", "-qr", requirements], check=True)
            stamp.touch()
    return python


def has_debian_server(version: str) -> bool:
    return (DEBIAN_SERVERS / version / "bin" / "initdb").exists()


def has_debian_headers(version: str) -> bool:
    return (DEBIAN_HEADERS / version / "server" / "postgres.h").exists()


def debian_pg_config(version: str) -> Path:
    """Return the pg_config of Debian's server, installing it or its headers if need be."""
    if not (has_debian_server(version) and has_debian_headers(version)):
        install_packages([f"postgresql-{version}", f"postgresql-server-dev-{version}"])
    return DEBIAN_SERVERS / version / "bin" / "pg_config"


def offered_version() -> str | None:
    """Return the major version that the distribution's "postgresql" package brings."""
    if not shutil.which("apt-get"):
        return None
    if not any(APT_LISTS.glob("*_Packages*")):
        apt_get("update")
    command = ["apt-cache", "depends", "postgresql"]
    depends = subprocess.run(command, capture_output=True, text=True, check=False)
    offered = re.search(r"postgresql-(\d+)", depends.stdout)
    return offered[1] if offered else None


def default_pg_config() -> Path:
    """Take the system's newest server, else the distribution's, else conda-forge's newest."""
    if installed := [version for version in VERSIONS if has_debian_server(version)]:
        return debian_pg_config(([*filter(has_debian_headers, installed)] or installed)[-1])
    if (offered := offered_version()) and offered in VERSIONS:
        return debian_pg_config(offered)
    return conda_pg_config(VERSIONS[-1])


def conda_pg_config(version: str) -> Path:
    """Return the pg_config of conda-forge's server with pgvector, installing it if need be."""
    home = CACHE / f"pg{version}"
    with locked(home.name):
        if not (home / "share" / "extension" / "vector.control").exists():
            conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
            if not conda:
                sys.exit(
                    f"This system has no PostgreSQL {version}.  Install postgresql-{version} from "
                    "apt.postgresql.org, or micromamba to fetch it from conda-forge, "
                    "or name a server of your own with PG=/path/to/pg_config."
                )
            packages = [f"postgresql={version}", "pgvector"]
            print(f"installing from conda-forge into {home}:", *packages, flush=True)
            shutil.rmtree(home, ignore_errors=True)
            channel = ["--override-channels", "-c", "conda-forge"]
            subprocess.run([conda, "create", "-qy", "-p", home, *channel, *packages], check=True)
    return home / "bin" / "pg_config"


def find_pg_config(choice: str | None) -> Path:
    """Resolve a major version, a pg_config program, or None for the system's server."""
    if not choice:
        return default_pg_config()
    if choice in VERSIONS:
        return debian_pg_config(choice) if has_debian_server(choice) else conda_pg_config(choice)
    if program := shutil.which(choice):
        return Path(program).absolute()
    sys.exit(f'"{choice}" is neither a pg_config program nor one of {", ".join(VERSIONS)}')


def main() -> None:
    profile, *command = sys.argv[1:]
    requirements, packages = PROFILES[profile]

    # Servers may run as another user, who has to read the cache.
    os.umask(0o022)
    if cache_dir().stat().st_uid != os.geteuid():
        sys.exit(f"{CACHE} belongs to another user: set BATCHIVF_CACHE to a folder of your own")
    install_packages(BUILD_PACKAGES + packages)
    python = virtualenv(requirements)
    sys.stdout.flush()
    os.execv(python, [str(python), "-m", *command])


if __name__ == "__main__":
    main()
