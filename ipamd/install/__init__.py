"""Installs the plugin and its network configuration on the host.

Each file is written under a temporary name and then renamed, so the container runtime never runs or
reads a partly written file.
"""

import contextlib
import json
import logging
import re
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path

from cni.spec import POD_ANNOTATIONS
from ipamd.config import Settings
from ipamd.errors import Problem
from ipamd.install import runtime
from ipamd.install.layout import COMPANIONS, FOLDER, LOADER, PROGRAMS
from ipamd.install.layout import PLUGIN as PLUGIN
from ipamd.model import NETWORK_NAME
from ipamd.store import files

log = logging.getLogger(__name__)

CONFLIST = "10-aws.conflist"
# With 1.1.0, containerd 1.6 cannot start any pod. portmap 1.1 does not support 1.1.0 either.
_CNI_VERSION = "1.0.0"
_OUR_LOADER = re.compile(rf"/{re.escape(FOLDER)}/[0-9a-f]+/{re.escape(LOADER)}\0".encode())


def plugins(settings: Settings) -> list[str]:
    """Installs our plugin and any missing companions. Returns the names of those on the host."""
    folder = Path(settings.bin_folder)
    with _as_problem("HOST_CNI_BIN_PATH", folder):
        folder.mkdir(parents=True, exist_ok=True)
        current = runtime.install(folder, on_host(folder), Path(settings.bundled_plugins))
        names = [name for name in COMPANIONS if name != "bandwidth" or settings.bandwidth]
        _write_if_changed(folder / PLUGIN, (current / PROGRAMS / PLUGIN).read_bytes(), 0o755)
        for name in names:
            companion = current / PROGRAMS / name
            if companion.is_file() and _should_replace(folder / name):
                _write_if_changed(folder / name, companion.read_bytes(), 0o755)
        runtime.remove_old(current)
    return [name for name in (PLUGIN, *COMPANIONS) if (folder / name).is_file()]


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
        # Pods that got a bandwidth limit under earlier settings have "bwp" links, which only the
        # bandwidth plugin's DEL removes. Without the capability, it does not limit new pods.
        chain.append({"type": "bandwidth"})
    if "portmap" in installed:
        chain.append({"type": "portmap", "capabilities": {"portMappings": True}, "snat": True})
    else:
        log.warning("hostPort will not work: put the portmap plugin in %s", settings.bin_folder)
    document = {"cniVersion": _CNI_VERSION, "name": NETWORK_NAME, "plugins": chain}
    folder = Path(settings.conf_folder)
    with _as_problem("HOST_CNI_CONFDIR_PATH", folder):
        folder.mkdir(parents=True, exist_ok=True)
        _write_if_changed(folder / CONFLIST, json.dumps(document, indent=2).encode() + b"\n", 0o644)


def on_host(folder: Path) -> Path:
    """Converts a path in the container to the host's path, by removing a leading /host."""
    return Path("/", *folder.parts[2:]) if folder.parts[:2] == ("/", "host") else folder


def is_ours(path: Path) -> bool:
    """Whether the file is a companion that we installed: a program that uses our loader."""
    content = path.read_bytes()
    return content.startswith(b"\x7fELF") and bool(_OUR_LOADER.search(content))


def _should_replace(path: Path) -> bool:
    """Keeps a plugin that the host already has, unless it does not support our CNI version."""
    if not path.is_file() or is_ours(path):
        return True
    try:
        asked = subprocess.run(
            [path], input=b"{}", env={"CNI_COMMAND": "VERSION"}, capture_output=True, timeout=10
        )
        return _CNI_VERSION not in json.loads(asked.stdout)["supportedVersions"]
    except (OSError, subprocess.TimeoutExpired, ValueError, LookupError, TypeError):
        return False  # it may need host libraries that the container does not have


def _write_if_changed(path: Path, content: bytes, mode: int) -> None:
    if not (
        path.is_file() and path.read_bytes() == content and path.stat().st_mode & 0o777 == mode
    ):
        files.replace(path, content, mode)


@contextlib.contextmanager
def _as_problem(setting: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = f"{error.strerror}: {error.filename}" if error.filename else error.strerror
        raise Problem(
            f"cannot install in {folder} ({reason})",
            f"{setting} must be a writable folder that has room",
        ) from None
