"""Gives each host the real paths of a node without creating any of them on the machine."""

import os
from collections.abc import Iterable
from pathlib import Path

from ipamd.lab.kernel import MS_BIND, MS_MOVE, MS_REC, MS_SHARED, mount

CNI_BIN = Path("/opt/cni/bin")
CNI_CONF = Path("/etc/cni/net.d")
SANDBOXES = Path("/run/netns")
DAEMON_LOG = Path("/var/log/ipamd.log")
DAEMON_SOCKET = Path("/run/aws-node/ipamd.sock")

_PRIVATE = (
    *map(Path, ("/run", "/var/log", "/opt/cni", "/etc/cni")),
    *(Path("/var/lib", name) for name in ("cni", "containerd", "kubelet")),
)
_ORIGINAL = ".machine"


def make_mount_points() -> None:
    """In the lab's own mount namespace, add the folders that hosts mount over."""
    for path in _PRIVATE:
        _make_mount_point(path)


def make_private(keep: Iterable[Path]) -> None:
    """In a new host's namespaces, mount its own folders. Those in `keep` stay the machine's."""
    covered = {
        path: os.open(path, os.O_PATH)
        for path in sorted(keep)
        if path.is_dir() and any(private in path.parents for private in _PRIVATE)
    }
    mount("sysfs", "/sys", "sysfs")
    for path in _PRIVATE:
        _mount_empty(path)
    if not Path("/var/run").is_symlink():
        mount("/run", "/var/run", flags=MS_BIND)
    for path in (CNI_BIN, CNI_CONF, SANDBOXES, Path("/run/lock")):
        path.mkdir()
    # If it is not a shared mount, `ip netns add` mounts over it and hides our sandboxes.
    _mount_empty(SANDBOXES)
    mount("", SANDBOXES, flags=MS_SHARED)
    for path, descriptor in covered.items():
        path.mkdir(parents=True, exist_ok=True)
        mount(f"/proc/self/fd/{descriptor}", path, flags=MS_BIND | MS_REC)
        os.close(descriptor)


def _mount_empty(path: Path) -> None:
    mount("tmpfs", path, "tmpfs", options="mode=755")


def _make_mount_point(path: Path) -> None:
    if path.is_dir():
        return
    if not path.parent.is_dir():
        _make_mount_point(path.parent)
    elif not (path.parent / _ORIGINAL).exists():
        _shadow(path.parent)
    path.mkdir()


def _shadow(folder: Path) -> None:
    """Cover a folder with a tmpfs that shows the same entries, and can take new ones.

    An overlay would hide the mounts below the folder, and swallow writes to a checkout in it.
    """
    # Build the copy elsewhere and then move it. /sys always exists, and is not needed meanwhile.
    staging = Path("/sys")
    _mount_empty(staging)
    (staging / _ORIGINAL).mkdir()
    mount(folder, staging / _ORIGINAL, flags=MS_BIND | MS_REC)
    for entry in folder.iterdir():
        copy = staging / entry.name
        if entry.is_symlink():
            copy.symlink_to(entry.readlink())
        elif entry.is_dir():
            copy.mkdir()
            mount(entry, copy, flags=MS_BIND | MS_REC)
        else:
            # A bind mount would go stale when the machine replaces the file by rename.
            copy.symlink_to(Path(_ORIGINAL, entry.name))
    mount(staging, folder, flags=MS_MOVE)
