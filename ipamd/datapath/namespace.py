"""A pod's network namespace: checking that a path leads to one, and getting a socket inside it."""

import contextlib
import ctypes
import fcntl
import os
import socket
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from ipamd.datapath.netlink.sockets import Netlink
from ipamd.errors import BadNamespace, KernelError, is_host_shortage
from ipamd.model import Allocation

MOUNTED = Path("/var/run/netns")  # where container runtimes keep pods' namespaces

_CLONE_NEWNET = 0x40000000
_NS_GET_NSTYPE = 0xB703
_SO_NETNS_COOKIE = 71
_CURRENT = "/proc/thread-self/ns/net"
_libc = ctypes.CDLL(None, use_errno=True)


class PodNamespace:
    """Holding one keeps the namespace alive, so it is closed as soon as the work is done."""

    def __init__(self, path: str) -> None:
        self.path, self.file = path, _open(path)
        try:
            with self.entered():
                self.netlink = Netlink()
        except BaseException:
            os.close(self.file)
            raise

    @classmethod
    def of(cls, allocation: Allocation) -> Self:
        """Raises BadNamespace unless the path still leads to the sandbox's own namespace."""
        namespace = cls(allocation.netns)
        if namespace.cookie != allocation.netns_cookie:
            namespace.close()
            raise BadNamespace(
                f"CNI_NETNS {allocation.netns!r} is now another network namespace",
                "DEL the sandbox, and ADD it again",
            )
        return namespace

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def require_mounted(self) -> None:
        """Raises BadNamespace if the runtime has removed the namespace since it was opened."""
        with contextlib.suppress(OSError):
            if os.path.samestat(os.stat(self.path), os.fstat(self.file)):
                return
        raise BadNamespace(f"CNI_NETNS {self.path!r} has been removed", "ADD a new sandbox")

    def close(self) -> None:
        self.netlink.close()
        os.close(self.file)

    @property
    def cookie(self) -> int:
        """Unique until a reboot. Before Linux 5.14 it is the inode number, which may be reused."""
        try:
            cookie = self.netlink.socket.getsockopt(socket.SOL_SOCKET, _SO_NETNS_COOKIE, 8)
        except OSError:
            return os.fstat(self.file).st_ino
        return int.from_bytes(cookie, sys.byteorder)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Moves this thread alone. Nothing inside may await, or start a thread."""
        with _returning():
            if _libc.setns(self.file, _CLONE_NEWNET):
                raise _refused("enter the pod's namespace")
            yield


def scratch() -> PodNamespace:
    """A new namespace, which ends when it is closed."""
    with _returning():
        if _libc.unshare(_CLONE_NEWNET):
            raise _refused("make a network namespace")
        file = os.open(_CURRENT, os.O_RDONLY)
    try:
        return PodNamespace(f"/proc/self/fd/{file}")
    finally:
        os.close(file)


@contextlib.contextmanager
def _returning() -> Iterator[None]:
    """After the block, the thread is in the namespace that it was in before."""
    before = os.open(_CURRENT, os.O_RDONLY)
    try:
        yield
    finally:
        if _libc.setns(before, _CLONE_NEWNET) and not os.path.samefile(before, _CURRENT):
            os.abort()  # to go on would configure a pod's namespace as if it were the host's
        os.close(before)


def _refused(what: str) -> KernelError:
    number = ctypes.get_errno()
    cause = f"cannot {what} ({os.strerror(number)})"
    return KernelError(cause, "run ipamd as root, with CAP_SYS_ADMIN", number)


def _open(path: str) -> int:
    host = os.stat(_CURRENT)
    remedy = "the runtime must name the network namespace that it made for the pod"
    try:
        found = os.stat(path)
        # Opening a device or a FIFO could block, or have effects of its own.
        file = os.open(path, os.O_RDONLY | os.O_NONBLOCK) if stat.S_ISREG(found.st_mode) else None
    except OSError as error:
        if is_host_shortage(error):
            raise
        raise BadNamespace(
            f"CNI_NETNS {path!r} cannot be opened ({error.strerror})",
            remedy + ", at a path that ipamd sees too, such as one under /var/run/netns",
        ) from None
    if file is not None:
        opened = os.fstat(file)
        if opened.st_dev == host.st_dev and fcntl.ioctl(file, _NS_GET_NSTYPE) == _CLONE_NEWNET:
            if opened.st_ino != host.st_ino:
                return file
            os.close(file)
            raise BadNamespace(f"CNI_NETNS {path!r} is the host's own network namespace", remedy)
        os.close(file)
    raise BadNamespace(f"CNI_NETNS {path!r} is not a network namespace", remedy)
