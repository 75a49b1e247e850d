"""`ipamctl bundle --node`: has the node write its archive, and brings that here."""

from pathlib import Path, PurePosixPath
from typing import Any

from ipamd.diagnose import archive_file
from ipamd.diagnose.cluster.nodes import Node
from ipamd.diagnose.cluster.remote import Cluster


def fetch(cluster: Cluster, node: Node, path: Path | None) -> dict[str, Any]:
    written = dict(cluster.ask(node, "bundle", "/tmp"))
    there = written["path"]
    try:
        archive = cluster.run(node, ["cat", "--", there])
    finally:
        cluster.run(node, ["rm", "--", there])
    if path is None or path.is_dir():
        path = (path or Path()) / f"{node.name}-{PurePosixPath(there).name}"
    with archive_file.created(path) as file:
        file.write(archive)
    return written | {"path": str(path.absolute())}
