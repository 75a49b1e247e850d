"""One host of the lab, such as a node or the internet: its namespaces, and running code in them."""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from ipamd.errors import Problem
from ipamd.lab import kernel, mounts

T = TypeVar("T")

NAMESPACES = ("net", "uts", "pid", "mnt")

# Only a member of a pid namespace can mount its /proc. Ignoring SIGCHLD reaps the orphans.
_INIT = """\
import ctypes, signal
if ctypes.CDLL(None).mount(b"proc", b"/proc", b"proc", 0, None) == 0:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    print("ready", flush=True)
    while True: signal.pause()
"""


class Host:
    """A set of namespaces. When their init process ends, all the host's processes end."""

    def __init__(self, name: str, keep: Iterable[Path]) -> None:
        self.name = name
        self._init = in_new_thread(lambda: _boot(name, keep))
        self.pid = self._init.pid

    def path(self, path: Path) -> Path:
        """One of this host's files, as the supervisor reaches it."""
        return Path(f"/proc/{self.pid}/root{path}")

    def call(self, work: Callable[[], T]) -> T:
        """Do the work in a thread inside this host. Programs that it starts belong to the host."""

        def inside() -> T:
            try:
                kernel.join(*(Path(f"/proc/{self.pid}/ns", kind) for kind in NAMESPACES))
            except FileNotFoundError:
                raise Problem(f"{self.name} has been removed", "use another node") from None
            return work()

        return in_new_thread(inside)

    def spawn(self, argv: Sequence[str | Path], log: Path, **more: Any) -> subprocess.Popen[bytes]:
        """Start a long-running program, and append its output to this host's file `log`."""

        def start() -> subprocess.Popen[bytes]:
            with log.open("ab") as out:
                return subprocess.Popen(argv, stdout=out, stderr=out, **more)

        process = self.call(start)
        # The host's pid namespace cannot end until this process is reaped by its parent, us.
        threading.Thread(target=process.wait, daemon=True).start()
        return process

    def log_tail(self, log: Path, start: int = 0) -> str:
        lines = self.path(log).read_bytes()[start:].decode(errors="replace").splitlines()
        return "\n".join(lines[-8:]) or "nothing"

    def configure(self, commands: Sequence[str]) -> None:
        self.call(lambda: run_ip(commands))

    def close(self) -> None:
        self._init.kill()
        self._init.wait()


def run_ip(commands: Sequence[str]) -> None:
    """Run `ip` commands in the calling thread's network namespace. One failure stops no other."""
    done = subprocess.run(
        ["ip", "-force", "-batch", "-"], input="\n".join(commands), capture_output=True, text=True
    )
    if done.returncode != 0:
        raise Problem(
            f"ip could not run {list(commands)}: {' '.join(done.stderr.split())}",
            "the lab needs a kernel with veth, IPv6 and policy routing",
        )


def in_new_thread(work: Callable[[], T]) -> T:
    # A thread stays in the namespaces that it joined, so each thread is used only once.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def _boot(name: str, keep: Iterable[Path]) -> subprocess.Popen[bytes]:
    kernel.unshare(
        kernel.CLONE_NEWNS | kernel.CLONE_NEWNET | kernel.CLONE_NEWUTS | kernel.CLONE_NEWPID
    )
    mounts.make_private(keep)
    socket.sethostname(name)
    kernel.set_loopback_up()
    # A new network namespace inherits these from the machine. Reset them, so all labs are alike.
    for sysctl in ("ip_forward", "conf/all/rp_filter", "conf/default/rp_filter"):
        kernel.set_sysctl(f"ipv4/{sysctl}", 0)
    kernel.set_sysctl("ipv6/conf/all/forwarding", 0)
    os.chdir("/")
    init = subprocess.Popen([sys.executable, "-ISc", _INIT], stdout=subprocess.PIPE)
    assert init.stdout is not None
    with init.stdout:
        if not init.stdout.readline():
            init.wait()
            raise Problem(f"{name} may not mount its own /proc", "run the lab with sudo")
    return init
