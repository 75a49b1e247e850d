"""The long-running programs of one host, with their files and logs, as systemd would keep them."""

import subprocess
from collections.abc import Sequence
from pathlib import Path

from ipamd.errors import Problem
from ipamd.lab import environment
from ipamd.lab.host import Host
from ipamd.lab.kubernetes import programs

FILES = Path("/run/kubernetes")
# The administrator's tools would otherwise write in the user's home folder.
ADMINISTRATOR = {
    "KUBECONFIG": f"{FILES}/admin.conf",
    "KUBECACHEDIR": f"{FILES}/cache",
    **{f"HELM_{kind}_HOME": f"{FILES}/helm" for kind in ("CACHE", "CONFIG", "DATA")},
}


def administrator() -> dict[str, str]:
    """The variables of the administrator's machine, with kubectl and Helm on its PATH."""
    return ADMINISTRATOR | environment.AWS_ADMINISTRATOR | {"PATH": str(programs.folder())}


class Services:
    def __init__(self, host: Host) -> None:
        self.host = host
        self._running: dict[str, subprocess.Popen[bytes]] = {}
        host.path(FILES).mkdir(0o700)

    def write(self, name: str, text: str) -> Path:
        """Returns the file's path as the host's programs see it."""
        self.host.path(FILES / name).write_text(text)
        return FILES / name

    def start(self, name: str, command: Sequence[str | Path], fds: Sequence[int] = ()) -> None:
        # containerd hands its whole environment to the plugins.
        env = environment.clean() | {"HOME": str(FILES), "TMPDIR": str(FILES)}
        self._running[name] = self.host.spawn(command, _log(name), env=env, pass_fds=fds)

    def run(self, name: str, command: Sequence[str | Path]) -> None:
        self.start(name, command)
        self._running.pop(name).wait()

    def stop(self, name: str) -> None:
        if process := self._running.pop(name, None):
            process.kill()
            process.wait()

    def check(self) -> None:
        for name, process in list(self._running.items()):
            if process.returncode is not None:
                raise Problem(
                    f"{name} on {self.host.name} exited with status {process.returncode}",
                    f"it said:\n{self.host.log_tail(_log(name))}",
                )


def _log(name: str) -> Path:
    return Path(f"/var/log/{name}.log")
