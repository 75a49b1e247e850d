"""The lab's main process, which is init of the lab's pid namespace.

When it ends, for any reason, the kernel ends every other process and frees every link and mount.
"""

import json
import os
import resource
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from ipamd.lab import control, mounts
from ipamd.lab.assembly import RunningLab
from ipamd.lab.folder import StateFolder
from ipamd.lab.spec import LabSpec


class Supervisor:
    def __init__(self, folder: StateFolder) -> None:
        self._folder = folder
        self._detached = threading.Event()
        self._operations: dict[str, Callable[..., object]] = {
            "build": self._build,
            "detach": self._detached.set,
        }

    def end(self) -> NoReturn:
        try:
            self._folder.clear()
        finally:
            os._exit(0)

    def watch(self, parent: int, lock: int) -> None:
        """End when the process of the pidfd `parent` ends, unless the lab has been detached."""
        poll = select.poll()
        poll.register(parent, select.POLLIN)
        while os.fstat(lock).st_nlink:
            if poll.poll(1000):
                if not self._detached.is_set():
                    self.end()
                poll.unregister(parent)
        # The state folder has been deleted, so nobody could reach this lab to end it.
        os._exit(0)

    def serve(self) -> NoReturn:
        listener = socket.socket(socket.AF_UNIX)
        with self._folder.socket_address() as address:
            listener.bind(address)
            os.chmod(address, 0o600)
        listener.listen(1024)
        while True:
            connection, _ = listener.accept()
            threading.Thread(target=control.answer, args=(connection, self._operations)).start()

    def _build(self, spec: Mapping[str, Any], keep: list[str]) -> None:
        self._operations.update(RunningLab(LabSpec(**spec), list(map(Path, keep))).operations())


def main() -> None:
    folder, parent, lock = json.loads(sys.argv[1])
    if os.getpid() != 1:
        sys.exit("the supervisor needs namespaces of its own; start it with `ipamctl lab up`")
    supervisor = Supervisor(StateFolder(Path(folder)))
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: supervisor.end())
    threading.Thread(target=supervisor.watch, args=(parent, lock), daemon=True).start()
    os.umask(0o022)
    # A burst of pods holds several pipes for each, which outgrows the usual soft limit.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 16384)), hard))
    mounts.make_mount_points()
    supervisor.serve()


if __name__ == "__main__":
    main()
