"""Where the project keeps what it downloads, builds and computes outside git."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("BATCHIVF_CACHE") or "/var/tmp/batchivf-cache")


def cache_dir(*parts: str) -> Path:
    """Return a folder in the cache, made if need be."""
    path = CACHE.joinpath(*parts)
    path.mkdir(parents=True, exist_ok=True)
    return path


@contextmanager
def locked(name: str) -> Iterator[None]:
    """Keep other processes that use the same cache out of one named job."""
    with (cache_dir("locks") / name).open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
