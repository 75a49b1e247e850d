"""Reads and writes sysctls in the calling thread's network namespace, by path under /proc/sys."""

import os

from ipamd.errors import KernelError

# /proc/sys is read-only in an unprivileged container, so the DaemonSet mounts the host's. With
# either mount, a file refers to the network namespace of the thread that opens it.
_ROOT = "/host/proc/sys/" if os.path.isdir("/host/proc/sys/net") else "/proc/sys/"


def read(name: str) -> str | None:
    try:
        with open(_ROOT + name) as file:
            return file.read().strip()
    except FileNotFoundError:
        return None


def write(name: str, value: str) -> None:
    """Ignores a missing sysctl: its link was deleted, or the kernel has no IPv6."""
    try:
        file = os.open(_ROOT + name, os.O_WRONLY)
        try:
            os.write(file, value.encode())
        finally:
            os.close(file)
    except FileNotFoundError:
        return
    except OSError as error:
        raise KernelError(
            f"cannot set {name.replace('/', '.')} to {value} ({error.strerror})",
            "run ipamd as root with /proc/sys writable, or the host's /proc/sys/net below /host",
            error.errno or 0,
        ) from None
