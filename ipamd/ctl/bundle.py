"""`ipamctl bundle`: one archive for a bug report.

It takes only what is listed here, never the environment or another program's configuration, and
all of it passes the redactor.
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
from ipamd.ctl import daemon
from ipamd.ctl.doctor import examination, plugin, summary
from ipamd.ctl.facts import Damaged, Facts
from ipamd.ctl.output import plain
from ipamd.ctl.redaction import Redactor
from ipamd.datapath import sysctl
from ipamd.datapath.family import BOTH, FORWARDING
from ipamd.errors import Problem

_LOG_BYTES = 4 << 20
_LOGS = ("ipamd*.log", "aws-routed-eni/*.log", "pods/kube-system_aws-node-*/aws-node/*.log")


def write(facts: Facts, path: Path | None) -> dict[str, Any]:
    if not config.STATE_FOLDER.is_dir() and isinstance(facts.identity, Problem):
        raise facts.identity
    name = time.strftime("routed-eni-%Y%m%dT%H%M%SZ", time.gmtime())
    if path is None or path.is_dir():
        path = (path or Path()) / f"{name}.tar.gz"
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except OSError as error:
        raise _unwritable(path, error) from None
    try:
        with open(descriptor, "wb") as file, tarfile.open(fileobj=file, mode="w:gz") as archive:
            contents, missing = _collect(facts)
            for member, text in contents.items():
                data = text.encode(errors="backslashreplace")
                entry = tarfile.TarInfo(f"{name}/{member}")
                entry.size, entry.mode, entry.mtime = len(data), 0o600, int(time.time())
                archive.addfile(entry, io.BytesIO(data))
    except BaseException as error:
        path.unlink()
        if isinstance(error, OSError):
            raise _unwritable(path, error) from None
        raise
    return {"path": str(path.absolute()), "files": list(contents), "missing": missing}


def _unwritable(path: Path, error: OSError) -> Problem:
    return Problem(f"cannot write {plain(path)} ({error.strerror})", "give another path")


def _collect(facts: Facts) -> tuple[dict[str, str], dict[str, str]]:
    """Each file's text; and why some are missing, since a broken node is the usual one here."""
    redactor = Redactor(os.environ)
    contents, missing = {}, {}
    for name, read in _sources(facts):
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


def _sources(facts: Facts) -> Iterator[tuple[str, Callable[[], object]]]:
    folder = Path(facts.settings.conf_folder)
    yield "doctor.json", lambda: summary.document(examination.examine(facts))
    yield "status.json", lambda: facts.answer
    yield "settings.json", lambda: config.given(daemon.environment())
    yield "database.json", lambda: facts.database
    yield "checkpoint.json", lambda: facts.checkpoint
    yield "ec2.json", lambda: facts.cloud.described
    yield "metadata.json", lambda: facts.cloud.listed
    yield "kernel.txt", lambda: "\n".join(_kernel(facts)) + "\n"
    yield "iptables.txt", partial(_iptables, facts)
    yield install.CONFLIST, partial(_tail, folder / install.CONFLIST)
    yield (
        "networks.json",
        lambda: [[path.name, plugin.plugin_types(path)] for path in plugin.configurations(folder)],
    )
    if facts.report and not facts.settings.no_metrics:
        yield "metrics.txt", _metrics
    logs = [path for pattern in _LOGS for path in sorted(Path("/var/log").glob(pattern))]
    if (own := facts.settings.log_file).startswith("/"):
        seen = Path(own) if Path(own).exists() else install.on_host(Path(own))
        logs += [seen, Path(f"{seen}.1")]
    for path in dict.fromkeys(logs):
        if path.is_file():
            yield f"logs{os.path.normpath(path)}".replace(".json", ".log"), partial(_tail, path)


def _iptables(facts: Facts) -> str:
    return "".join(f"# {r.mode}\n{r.text}" for family in BOTH for r in facts.rulesets(family))


def _kernel(facts: Facts) -> Iterator[str]:
    found = facts.kernel
    for name in (*FORWARDING.values(), "net/ipv4/conf/all/rp_filter"):
        yield f"{name.replace('/', '.')} {sysctl.read(name)}"
    yield from map(str, found.rules_in_order())
    for link in sorted(found.links.values()):
        state = "up" if link.up else "down"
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
            file.readline()  # half a secret has no shape
        return file.read(_LOG_BYTES).decode(errors="replace")
