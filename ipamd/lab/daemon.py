"""Starts, watches and stops one node's ipamd, as the kubelet would."""

import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from cni.grpc import is_serving
from ipamd.errors import Problem
from ipamd.lab import environment
from ipamd.lab.host import Host
from ipamd.lab.mounts import DAEMON_LOG, DAEMON_SOCKET

_START_SECONDS = 60 * environment.TIMEOUT_FACTOR
_GRACE_SECONDS = 30 * environment.TIMEOUT_FACTOR


class Daemon:
    def __init__(self, host: Host, env: Mapping[str, str]) -> None:
        self._host = host
        self._env = env
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._log_start = 0

    def start(self, env: Mapping[str, str]) -> None:
        with self._lock:
            if self._process is not None and self._process.poll() is None:
                name = self._host.name
                raise Problem(
                    f"the daemon of {name} is already running",
                    f"stop it first with `ipamctl lab daemon stop {name}`",
                )
            log = self._host.path(DAEMON_LOG)
            self._log_start = log.stat().st_size if log.exists() else 0
            argv, env = [sys.executable, "-m", "ipamd"], {**environment.clean(), **self._env, **env}
            self._process = self._host.spawn(argv, DAEMON_LOG, env=env, start_new_session=True)

    def wait_until_serving(self) -> None:
        name = self._host.name
        socket = self._host.path(DAEMON_SOCKET)
        deadline = time.monotonic() + _START_SECONDS
        process = self._process
        assert process is not None
        while process.poll() is None:
            if is_serving(str(socket)):
                return
            if time.monotonic() > deadline:
                raise Problem(
                    f"the daemon of {name} is not serving after {_START_SECONDS} s",
                    f"it last said:\n{self._host.log_tail(DAEMON_LOG, self._log_start)}",
                )
            time.sleep(0.02 * environment.TIMEOUT_FACTOR)
        raise Problem(
            f"the daemon of {name} exited with status {process.returncode}",
            f"it said:\n{self._host.log_tail(DAEMON_LOG, self._log_start)}",
        )

    def stop(self, first_signal: int = signal.SIGTERM) -> int:
        """End the daemon if it runs. Returns its status, negative if a signal ended it."""
        process = self._process
        if process is None:
            return 0
        process.send_signal(first_signal)
        try:
            return process.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            return process.wait()

    def pid(self) -> int | None:
        """The daemon's process ID as the node's programs see it, if it is running."""
        process = self._process
        if process is None or process.poll() is not None:
            return None
        try:
            status = Path(f"/proc/{process.pid}/status").read_text()
        except (FileNotFoundError, ProcessLookupError):
            process.wait()  # it has just been reaped; make sure that poll() in `start` sees that
            return None
        return int(status.partition("NSpid:")[2].splitlines()[0].split()[-1])
