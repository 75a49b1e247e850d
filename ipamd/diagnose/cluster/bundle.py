"""`ipamctl bundle --node`: has the node write its archive, and brings that here."""

import os
from pathlib import Path, PurePosixPath
from typing import Any

from ipamd.diagnose.cluster.nodes import Node
from ipamd.diagnose.cluster.remote import Cluster
from ipamd.errors import Problem, printable


def fetch(cluster: Cluster, node: Node, path: Path | None) -> dict[str, Any]:
    written = dict(cluster.ask(node, "bundle", "/tmp"))
    there = written["path"]
    try:
        archive = cluster.run(node, ["cat", "--", there])
    finally:
        cluster.run(node, ["rm", "--", there])
    if path is None or path.is_dir():
        path = (path or Path()) / f"{node.name}-{PurePosixPath(there).name}"
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(archive)
    except OSError as error:
        cause = f"cannot write {printable(path)} ({error.strerror})"
        raise Problem(cause, "give another path") from None
    return written | {"path": str(path.absolute())}
