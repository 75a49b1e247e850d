"""The namespace and mount system calls, which Python 3.11 does not wrap."""

import ctypes
import fcntl
import os
import socket
import struct
from contextlib import ExitStack
from pathlib import Path

CLONE_FS = 0x200
CLONE_NEWNS = 0x20000
CLONE_NEWCGROUP = 0x2000000
CLONE_NEWUTS = 0x4000000
CLONE_NEWIPC = 0x8000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000

MS_BIND = 0x1000
MS_MOVE = 0x2000
MS_REC = 0x4000
MS_SHARED = 0x100000

_MNT_DETACH = 2
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1

_libc = ctypes.CDLL(None, use_errno=True)


def _check(status: int, what: str) -> None:
    if status != 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{what}: {os.strerror(code)}")


def unshare(flags: int) -> None:
    """Move the calling thread into new namespaces."""
    _check(_libc.unshare(flags), "unshare")


def join(*namespaces: Path) -> None:
    """Move the calling thread into these namespaces, in order."""
    with ExitStack() as stack:
        # All are opened first, since joining a mount namespace changes what the paths mean.
        files = [stack.enter_context(path.open("rb", buffering=0)) for path in namespaces]
        # A thread that shares its root and current folder may not change mount namespace.
        unshare(CLONE_FS)
        for file in files:
            _check(_libc.setns(file.fileno(), 0), "setns")


def mount(
    source: str | Path, target: str | Path, kind: str = "", flags: int = 0, options: str = ""
) -> None:
    status = _libc.mount(
        os.fsencode(source),
        os.fsencode(target),
        kind.encode(),
        ctypes.c_ulong(flags),
        options.encode(),
    )
    _check(status, f"mount on {target}")


def unmount(target: Path) -> None:
    _check(_libc.umount2(os.fsencode(target), _MNT_DETACH), f"unmount of {target}")


def set_sysctl(name: str, value: int) -> None:
    """Set a sysctl of the calling thread's network namespace."""
    Path("/proc/sys/net", name).write_text(str(value))


def set_loopback_up() -> None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
