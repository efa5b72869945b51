"""Opens psql, with this command's arguments, on a scratch cluster that has the extension."""

import os
import signal
import subprocess
import sys

from tools.cluster import Cluster
from tools.server import Server


def main() -> int:
    cluster = Cluster(Server.find(flavor=os.environ.get("FLAVOR", "plain")).install())
    cluster.start({"autovacuum": "on"}, own_session=True).execute("CREATE EXTENSION batchivf")
    signal.signal(signal.SIGINT, lambda *_: None)
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda *_: sys.exit(1))
    print(f"-- {cluster.dsn()}; the log is {cluster.log_path}", file=sys.stderr)
    command = [str(cluster.server.bindir / "psql"), "-X", *sys.argv[1:]]
    status = subprocess.call(command, env=cluster.environment())
    if "terminated by signal" in cluster.log():
        print(cluster.log()[-8000:], file=sys.stderr)
    return status


if __name__ == "__main__":
    sys.exit(main())
