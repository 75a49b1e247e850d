"""Putting the plugin and its network configuration on the host.

Every file arrives by rename, so a runtime never executes or reads half of one.
"""

import contextlib
import json
import logging
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path

from cni.spec import POD_ANNOTATIONS
from ipamd.config import Settings
from ipamd.errors import Problem
from ipamd.model import NETWORK_NAME
from ipamd.server.install import elf, interpreter, zipapp
from ipamd.store import files

log = logging.getLogger(__name__)

PLUGIN = "aws-cni"
CONFLIST = "10-aws.conflist"
_RECEIPT = "receipt"
# containerd 1.6 fails every pod on 1.1.0, and portmap 1.1 does not speak it.
_CNI_VERSION = "1.0.0"
# The runtime calls the first by itself, and our configuration chains the others.
_COMPANIONS = ("loopback", "portmap", "bandwidth")


def plugins(settings: Settings) -> list[str]:
    """Installs ours, and those beside it that the host lacks. Returns all that are there."""
    folder = Path(settings.bin_folder)
    with _explained("HOST_CNI_BIN_PATH", folder):
        folder.mkdir(parents=True, exist_ok=True)
        private = interpreter.install(folder, on_host(folder))
        names = [name for name in _COMPANIONS if name != "bandwidth" or settings.bandwidth]
        bundled = [Path(settings.bundled_plugins, name) for name in names]
        involved = [*bundled, *(folder / name for name in (PLUGIN, *names))]
        # Comparing the programs themselves would hold up the first ADD after every restart.
        receipt = private.here / _RECEIPT
        if not receipt.is_file() or receipt.read_bytes() != _identities(involved):
            _put(folder / PLUGIN, zipapp.build(private.on_host / "python"), 0o755)
            for path in bundled:
                if path.is_file() and _should_replace(folder / path.name):
                    _put(folder / path.name, private.adopt(path), 0o755)
            with contextlib.suppress(OSError):
                receipt.write_bytes(_identities(involved))
        interpreter.remove_old(private)
    return [name for name in (PLUGIN, *_COMPANIONS) if (folder / name).is_file()]


def network_configuration(settings: Settings, installed: list[str]) -> None:
    chain: list[dict[str, object]] = [
        {
            "name": NETWORK_NAME,
            "type": PLUGIN,
            "vethPrefix": settings.veth_prefix,
            "mtu": str(settings.pod_mtu),
            "capabilities": {POD_ANNOTATIONS: True},
        }
    ]
    if settings.bandwidth:
        chain.append({"type": "bandwidth", "capabilities": {"bandwidth": True}})
    elif "bandwidth" in installed and any(n.startswith("bwp") for _, n in socket.if_nameindex()):
        # Pods that were limited under earlier settings have these links, which only its DEL
        # removes. Without the capability it limits no new pod.
        chain.append({"type": "bandwidth"})
    if "portmap" in installed:
        chain.append({"type": "portmap", "capabilities": {"portMappings": True}, "snat": True})
    else:
        log.warning("hostPort will not work: put the portmap plugin in %s", settings.bin_folder)
    document = {"cniVersion": _CNI_VERSION, "name": NETWORK_NAME, "plugins": chain}
    folder = Path(settings.conf_folder)
    with _explained("HOST_CNI_CONFDIR_PATH", folder):
        folder.mkdir(parents=True, exist_ok=True)
        _put(folder / CONFLIST, json.dumps(document, indent=2).encode() + b"\n", 0o644)


def on_host(folder: Path) -> Path:
    """A container has the host's folders below /host."""
    return Path("/", *folder.parts[2:]) if folder.parts[:2] == ("/", "host") else folder


def is_ours(path: Path) -> bool:
    """Whether it is a companion that runs on our private libraries."""
    return f"/{interpreter.FOLDER}/" in (elf.loader(path.read_bytes()) or "")


def _identities(paths: list[Path]) -> bytes:
    """Any change to one of the files changes this."""
    stats = [path.stat() if path.exists() else None for path in paths]
    return repr([stat and (stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats]).encode()


def _should_replace(path: Path) -> bool:
    """The host's own plugin stays, unless it is too old for our network configuration."""
    if not path.is_file() or is_ours(path):
        return True
    try:
        asked = subprocess.run(
            [path], input=b"{}", env={"CNI_COMMAND": "VERSION"}, capture_output=True, timeout=10
        )
        return _CNI_VERSION not in json.loads(asked.stdout)["supportedVersions"]
    except (OSError, subprocess.TimeoutExpired, ValueError, LookupError, TypeError):
        return False  # it may need the host's libraries, which we do not see


def _put(path: Path, content: bytes, mode: int) -> None:
    if not (
        path.is_file() and path.read_bytes() == content and path.stat().st_mode & 0o777 == mode
    ):
        files.replace(path, content, mode)


@contextlib.contextmanager
def _explained(setting: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = f"{error.strerror}: {error.filename}" if error.filename else error.strerror
        raise Problem(
            f"cannot install in {folder} ({reason})",
            f"{setting} must be a writable folder that has room",
        ) from None
