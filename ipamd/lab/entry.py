"""Runs a program inside the lab, as the caller's child, with its streams, terminal and limits."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ipamd.lab import environment, kernel

Argv = Sequence[str | os.PathLike[str]]

_NSENTER_OPTIONS = {"user": "user", "net": "net", "uts": "uts", "pid": "pid", "mnt": "mount"}
FORWARDED = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
}


@dataclass(frozen=True)
class Location:
    """Where a target is: the /proc folder of its host's init process, and perhaps a pod."""

    init: Path
    pod: str | None
    env: Mapping[str, str]

    def path(self, path: str | Path) -> Path:
        inner = Path("/", path)
        # The kernel would follow this absolute symlink from the caller's root, to the machine.
        if inner.is_relative_to("/var/run"):
            inner = "/run" / inner.relative_to("/var/run")
        return self.init / "root" / inner.relative_to("/")

    def namespaces(self) -> dict[str, Path]:
        paths = {kind: self.init / "ns" / kind for kind in _NSENTER_OPTIONS}
        if paths["user"].samefile("/proc/self/ns/user"):
            del paths["user"]
        return paths

    def current_folder(self) -> str:
        """The caller's current folder if the host has it too, or else the root."""
        with suppress(FileNotFoundError):
            if os.path.isdir(self.path(os.getcwd())):
                return os.getcwd()
        return "/"

    def command(self, argv: Argv) -> list[str]:
        """Wraps argv so that the program runs in the pod, if any, and ends with its parent."""
        pod = [environment.program("ip"), "netns", "exec", self.pod] if self.pod else []
        die_with_parent = [environment.program("setpriv"), "--pdeathsig", "KILL", "--"]
        return [*pod, *die_with_parent, *(os.fspath(word) for word in argv)]


class Program(subprocess.Popen[Any]):
    """A program run through nsenter. nsenter forwards no signals, so this class sends them."""

    def __init__(
        self, location: Location, argv: Argv, env: Mapping[str, str], **options: Any
    ) -> None:
        folder = os.path.join(location.current_folder(), options.pop("cwd", None) or "")
        nsenter = [
            environment.program("nsenter"),
            *(f"--{_NSENTER_OPTIONS[kind]}={path}" for kind, path in location.namespaces().items()),
            f"--wd={location.path(folder)}",
            "--preserve-credentials",
        ]
        variables = environment.inherited({**location.env, **env})
        super().__init__([*nsenter, *location.command(argv)], env=variables, **options)
        self.args = argv

    def send_signal(self, sig: int) -> None:
        if self.poll() is not None:
            return
        child = _child_of(self.pid)
        if child is not None:
            with suppress(ProcessLookupError):
                os.kill(child, sig)
        # nsenter stops when its child does.
        if child is None or sig == signal.SIGCONT:
            super().send_signal(sig)
        elif sig == signal.SIGKILL:
            super().send_signal(signal.SIGCONT)


def _child_of(parent: int) -> int | None:
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == parent:
                return int(stat.parent.name)
    return None


def enter_and_run(location: Location, argv: Sequence[str]) -> int:
    """Move this single-threaded process into the target, run the program, and return its status.

    Unlike nsenter, it passes signals on and survives a Ctrl-C that the program survives.
    """
    env = environment.inherited(location.env)
    command, folder = location.command(argv), location.current_folder()
    kernel.join(*location.namespaces().values())
    os.chdir(folder)
    if not os.path.exists(argv[0]) and shutil.which(argv[0], path=env["PATH"]) is None:
        print(f"{argv[0]}: command not found", file=sys.stderr)
        return 127
    awaited = {*FORWARDED, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    child = os.posix_spawn(
        command[0], command, env, setsigmask=mask, setsigdef=(signal.SIGPIPE, signal.SIGXFSZ)
    )
    while True:
        received = signal.sigwaitinfo(awaited)
        if received.si_signo == signal.SIGCHLD:
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                code = os.waitstatus_to_exitcode(status)
                return code if code >= 0 else 128 - code
        elif received.si_code <= 0:
            # A positive code means that the terminal sent the signal, to the program too.
            os.kill(child, received.si_signo)
