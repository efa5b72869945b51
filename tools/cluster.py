"""A PostgreSQL cluster of our own, on a private socket, for the tests, demo and benchmark."""

import atexit
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import psycopg
from psycopg import sql
from psycopg.conninfo import make_conninfo

from tools.server import Server
from tools.vectors import Connection, register_numpy

Settings = Mapping[str, object]
T = TypeVar("T")

SUPERUSER = "postgres"
DEFAULT_SETTINGS: Settings = {
    # A worker's snapshot would now and then keep a VACUUM from removing the rows just deleted.
    "autovacuum": "off",
    "fsync": "off",
    "jit": "off",
    "listen_addresses": "",
    "max_wal_size": "4GB",
}
EAGER_AUTOVACUUM: Settings = {"autovacuum": "on", "autovacuum_naptime": "1s"}


def wait_until(condition: Callable[[], T], what: str, timeout: float = 120) -> T:
    """Poll until the condition gives a true value, and return that."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(0.02)
    return value


def free_port() -> int:
    """Return a loopback port that nothing listens on."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def unprivileged() -> dict[str, Any]:
    """Return subprocess's arguments for a program that refuses to run as root."""
    if os.geteuid() != 0:
        return {}
    user = pwd.getpwnam("nobody")
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}


def running_processes() -> dict[int, int]:
    """Map each process that has not exited to its parent."""
    parents = {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            state, parent = (path / "stat").read_text().rpartition(")")[2].split()[:2]
            if state != "Z":
                parents[int(path.name)] = int(parent)
    return parents


class Cluster:
    """One server process and its data; as a context manager, started and then closed.

    The data is thrown away at close(), unless it is in a `folder` of the caller's.  `host` is
    the socket's folder; set listen_addresses to 127.0.0.1 to reach `port` by TCP as well.
    """

    def __init__(
        self, server: Server, settings: Settings | None = None, folder: Path | None = None
    ) -> None:
        self.server = server
        self.settings = {**DEFAULT_SETTINGS, **(settings or {})}
        self.host = tempfile.mkdtemp(prefix="batchivf-", dir="/tmp")
        self.port = free_port()
        self.folder = folder or Path(self.host)
        self.data_dir = self.folder / "data"
        self.log_path = self.folder / "server.log"
        self.process: subprocess.Popen[bytes] | None = None
        if owner := unprivileged():
            for path in (self.host, self.folder):
                os.chown(path, owner["user"], owner["group"])
        self.log_path.write_text("")
        atexit.register(self.close)

    def __enter__(self) -> "Cluster":
        return self.start()

    def __exit__(self, *error: object) -> None:
        self.close()

    def run(self, program: str, *arguments: str | Path) -> str:
        """Run one of the server's programs as the data's owner, aimed at this cluster."""
        result = subprocess.run(
            [self.server.bindir / program, *arguments],
            cwd=self.folder,
            env=self.environment(),
            capture_output=True,
            text=True,
            check=False,
            **unprivileged(),
        )
        if result.returncode:
            raise RuntimeError(f"{program} failed:\n{result.stdout}{result.stderr}")
        return str(result.stdout)

    def environment(self) -> dict[str, str]:
        """Return an environment in which client programs reach this cluster and no other."""
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PG")}
        return inherited | {"PGHOST": self.host, "PGPORT": str(self.port), "PGUSER": SUPERUSER}

    def initialize(self) -> None:
        """Make the data directory."""
        options = ["--no-sync", "--no-locale", "--encoding=UTF8", "--auth=trust"]
        self.run("initdb", *options, f"--username={SUPERUSER}", self.data_dir)

    def start(self, settings: Settings | None = None, *, own_session: bool = False) -> "Cluster":
        """Start with these settings added, and wait for recovery to let connections in.

        A server in its own session does not hear the terminal's Ctrl-C.
        """
        if not self.data_dir.exists():
            self.initialize()
        self.settings.update(settings or {})
        self._write_settings()
        with self.log_path.open("a") as log:
            self.process = subprocess.Popen(
                [self.server.bindir / "postgres", "-D", self.data_dir],
                cwd=self.folder,
                env=self.environment() | self.server.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=own_session,
                **unprivileged(),
            )
        self.wait_until_ready()
        return self

    def wait_until_ready(self) -> None:
        """Wait until the server takes connections, as after a backend's crash."""

        def ready() -> bool:
            if self.process is None or self.process.poll() is not None:
                raise RuntimeError(f"the server is not running:\n{self.log()[-4000:]}")
            return psycopg.pq.PGconn.ping(self.dsn().encode()) == psycopg.pq.Ping.OK

        wait_until(ready, "the server to start", timeout=180)

    def stop(self, *, immediate: bool = False) -> None:
        """Shut down cleanly, or at once so that the next start recovers."""
        if self.process:
            self.process.send_signal(signal.SIGQUIT if immediate else signal.SIGINT)
            self.process.wait()
            self.process = None

    def restart(self, settings: Settings | None = None) -> None:
        self.stop()
        self.start(settings)

    def kill(self) -> None:
        """Crash: SIGKILL this server and all its children.  start() then recovers."""
        assert self.process, "the server is not running"
        postmaster = self.process.pid
        os.kill(postmaster, signal.SIGSTOP)
        os.waitpid(postmaster, os.WUNTRACED)
        children = {pid for pid, parent in running_processes().items() if parent == postmaster}
        for pid in (*children, postmaster):
            os.kill(pid, signal.SIGKILL)
        self.process.wait()
        self.process = None
        wait_until(lambda: children.isdisjoint(running_processes()), "the backends to die")

    def close(self) -> None:
        self.stop(immediate=self.folder == Path(self.host))
        shutil.rmtree(self.host, ignore_errors=True)
        atexit.unregister(self.close)

    def dsn(self, dbname: str = "postgres", user: str = SUPERUSER) -> str:
        return make_conninfo(host=self.host, port=self.port, dbname=dbname, user=user)

    def connect(self, dbname: str = "postgres", user: str = SUPERUSER) -> Connection:
        """Open an autocommit connection that takes NumPy arrays as parameters."""
        connection = psycopg.connect(self.dsn(dbname, user), autocommit=True)
        register_numpy(connection)
        return connection

    def execute(self, query: str | sql.Composed, dbname: str = "postgres") -> list[Any]:
        """Run SQL on a connection of its own, and return the rows if there are any."""
        with self.connect(dbname) as connection:
            cursor = connection.execute(query)
            return cursor.fetchall() if cursor.description else []

    def create_database(self, name: str, extension: bool = True) -> str:
        """Make a database, with batchivf unless told otherwise, and return its name."""
        self.execute(sql.SQL("CREATE DATABASE {}").format(sql.Identifier(name)))
        if extension:
            self.execute("CREATE EXTENSION batchivf", name)
        return name

    def standby(self, settings: Settings | None = None) -> "Cluster":
        """Start a streaming standby of this cluster; the caller closes it."""
        standby = Cluster(self.server, {**self.settings, **(settings or {})})
        options = ["--checkpoint=fast", "--no-sync", "--write-recovery-conf", "--create-slot"]
        self.run("pg_basebackup", *options, f"--slot=s{standby.port}", "-D", standby.data_dir)
        return standby.start()

    def wait_for_replay(self, primary: "Cluster") -> None:
        """Wait until this standby has replayed all that the primary has written so far."""
        # Committing a message flushes whatever came before it.
        [(position,)] = primary.execute("SELECT pg_logical_emit_message(true, 'flush', '')")
        query = sql.SQL("SELECT pg_last_wal_replay_lsn() >= {}").format(position)
        wait_until(lambda: self.execute(query)[0][0], "the standby to catch up")

    def log(self) -> str:
        """Return all that the server has logged."""
        return self.log_path.read_text(errors="replace")

    def _write_settings(self) -> None:
        settings = {**self.settings, "port": self.port, "unix_socket_directories": self.host}
        quoted = {name: str(value).replace("'", "''") for name, value in settings.items()}
        lines = [f"{name} = '{value}'\n" for name, value in quoted.items()]
        (self.data_dir / "batchivf.conf").write_text("".join(lines))
        main, include = self.data_dir / "postgresql.conf", "include 'batchivf.conf'\n"
        if include not in (text := main.read_text()):
            main.write_text(text + include)
