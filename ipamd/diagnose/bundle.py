"""Writes the archive of `ipamctl bundle`, for a bug report.

It includes only what `_sources` lists, never the environment or another program's configuration.
Everything goes through the redactor.
"""

import contextlib
import http.client
import io
import json
import os
import platform
import tarfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from ipamd import __version__, config, install
from ipamd.datapath import sysctl
from ipamd.datapath.family import BOTH, FORWARDING
from ipamd.diagnose import archive_file, daemon
from ipamd.diagnose.doctor import checks
from ipamd.diagnose.node_snapshot import Damaged, NodeSnapshot
from ipamd.diagnose.redaction import Redactor
from ipamd.errors import Problem
from ipamd.install import conflist

_LOG_BYTES = 4 << 20
_LOGS = ("ipamd*.log", "aws-routed-eni/*.log", "pods/kube-system_aws-node-*/aws-node/*.log")


def write(node: NodeSnapshot, path: Path | None) -> dict[str, Any]:
    if not config.STATE_FOLDER.is_dir() and isinstance(node.instance_or_problem, Problem):
        raise node.instance_or_problem
    name = time.strftime("routed-eni-%Y%m%dT%H%M%SZ", time.gmtime())
    if path is None or path.is_dir():
        path = (path or Path()) / f"{name}.tar.gz"
    with archive_file.created(path) as file, tarfile.open(fileobj=file, mode="w:gz") as archive:
        contents, missing = _collect(node)
        for member, text in contents.items():
            data = text.encode(errors="backslashreplace")
            entry = tarfile.TarInfo(f"{name}/{member}")
            entry.size, entry.mode, entry.mtime = len(data), 0o600, int(time.time())
            archive.addfile(entry, io.BytesIO(data))
    return {"path": str(path.absolute()), "files": list(contents), "missing": missing}


def _collect(node: NodeSnapshot) -> tuple[dict[str, str], dict[str, str]]:
    """Returns each file's text, and the reason for each file that could not be read."""
    redactor = Redactor(os.environ)
    contents, missing = {}, {}
    for name, read in _sources(node):
        try:
            found = read()
        except (Problem, OSError, http.client.HTTPException) as error:
            found = Damaged(Path(name), str(error))
        if isinstance(found, Problem | Damaged):
            missing[name] = redactor.text(found.cause if isinstance(found, Problem) else found[1])
        elif name.endswith(".json"):
            plain_data = TypeAdapter(Any).dump_python(found, mode="json")
            contents[name] = json.dumps(redactor.document(plain_data), indent=2) + "\n"
        else:
            contents[name] = redactor.text(str(found))
    about = {"version": __version__, "kernel": platform.release(), "missing": missing}
    return contents | {"about.json": json.dumps(about, indent=2) + "\n"}, missing


def _sources(node: NodeSnapshot) -> Iterator[tuple[str, Callable[[], object]]]:
    folder = Path(node.settings.conf_folder)
    yield "doctor.json", lambda: checks.document(checks.run(node))
    yield "status.json", lambda: node.daemon_reply
    yield "settings.json", lambda: config.given(daemon.environment())
    yield "database.json", lambda: node.database
    yield "checkpoint.json", lambda: node.checkpoint
    yield "ec2.json", lambda: node.cloud.ec2_enis
    yield "metadata.json", lambda: node.cloud.metadata_enis
    yield "kernel.txt", lambda: "\n".join(_kernel(node)) + "\n"
    yield "iptables.txt", partial(_iptables, node)
    yield install.CONFLIST, partial(_tail, folder / install.CONFLIST)
    yield "networks.json", partial(_networks, folder)
    if node.report and not node.settings.no_metrics:
        yield "metrics.txt", _metrics
    logs = [path for pattern in _LOGS for path in sorted(Path("/var/log").glob(pattern))]
    if (own := node.settings.log_file).startswith("/"):
        seen = Path(own) if Path(own).exists() else install.on_host(Path(own))
        logs += [seen, Path(f"{seen}.1")]
    for path in dict.fromkeys(logs):
        if path.is_file():
            yield f"logs{os.path.normpath(path)}".replace(".json", ".log"), partial(_tail, path)


def _networks(folder: Path) -> list[list[object]]:
    return [[path.name, conflist.plugin_types(path)] for path in conflist.configurations(folder)]


def _iptables(node: NodeSnapshot) -> str:
    return "".join(f"# {r.mode}\n{r.text}" for family in BOTH for r in node.rulesets(family))


def _kernel(node: NodeSnapshot) -> Iterator[str]:
    found = node.kernel
    for name in (*FORWARDING.values(), "net/ipv4/conf/all/rp_filter"):
        yield f"{name.replace('/', '.')} {sysctl.read(name)}"
    yield from map(str, found.rules_in_order())
    for link in sorted(found.links.values()):
        state = "up" if link.carrier else "no-carrier" if link.up else "down"
        yield f"link {link.ifindex} {link.name} {link.mac} mtu {link.mtu} {state} {link.alias}"
        for name in ("forwarding", "rp_filter"):
            yield f"  {name} {sysctl.read(f'net/ipv4/conf/{link.name}/{name}')}"
        for name in ("disable_ipv6", "accept_ra"):
            yield f"  {name} {sysctl.read(f'net/ipv6/conf/{link.name}/{name}')}"
        yield from sorted(f"  {a}" for a in found.addresses if a.ifindex == link.ifindex)
        yield from sorted(f"  {r}" for r in found.routes if r.ifindex == link.ifindex)
    yield from sorted(f"{r}, on no link" for r in found.routes if not r.ifindex)


def _metrics() -> str:
    connection = http.client.HTTPConnection("127.0.0.1", config.METRICS_PORT, timeout=5)
    with contextlib.closing(connection):
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode(errors="replace")


def _tail(path: Path) -> str:
    with path.open("rb") as file:
        if path.stat().st_size > _LOG_BYTES:
            file.seek(-_LOG_BYTES, os.SEEK_END)
            file.readline()  # skip the partial line: the redactor may not recognise half a secret
        return file.read(_LOG_BYTES).decode(errors="replace")
