"""The lab's Python interface, which the command line, the demo, tests and benchmarks all use.

Most methods of `Lab` are in `handle.py`. A `Lab` keeps no state except the path of its folder, so
any thread or process may use it.
"""

from __future__ import annotations

import secrets
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Self

from ipamd.lab import control, launcher
from ipamd.lab.folder import default_folder
from ipamd.lab.handle import Env, LabHandle
from ipamd.lab.mounts import DAEMON_LOG
from ipamd.lab.spec import (
    INTERNET_ADDRESS,
    INTERNET_ADDRESS6,
    PEER_ADDRESS,
    PEER_ADDRESS6,
    Address,
    LabSpec,
    Node,
    PodResult,
)

if TYPE_CHECKING:
    from ipamd.lab.kubernetes.cluster import Cluster

__all__ = [
    "INTERNET_ADDRESS",
    "INTERNET_ADDRESS6",
    "PEER_ADDRESS",
    "PEER_ADDRESS6",
    "Address",
    "Env",
    "Lab",
    "LabSpec",
    "Node",
    "PodResult",
]


class Lab(LabHandle):
    @classmethod
    def up(cls, spec: LabSpec, folder: Path | None = None, detach: bool = False) -> Self:
        """Start a lab, and clean up if that fails. Unless detached, it ends with this process."""
        temporary = Path(tempfile.gettempdir(), f"routed-eni-lab-{secrets.token_hex(8)}")
        lab = cls(folder or (default_folder() if detach else temporary))
        if spec.kubernetes:
            from ipamd.lab.kubernetes.cluster import fetch

            downloads = fetch()
        launcher.start(lab._state, spec.kubernetes)
        try:
            fields = vars(spec) | {"env": dict(spec.env)}
            lab._request("build", spec=fields, keep=launcher.visible_folders())
            if spec.kubernetes:
                lab.cluster.start(spec, downloads)
            starting = list(lab.nodes) if spec.start_daemons and not spec.kubernetes else []
            for node in starting:
                lab.daemon_start(node, wait=False)
            for node in starting:
                lab._request("daemon_wait", node=node)
            if detach:
                lab._request("detach")
        except BaseException:
            lab.down()
            raise
        return lab

    @classmethod
    def open(cls, folder: Path | None = None) -> Self:
        """The lab that runs in this folder, or in the one that the command line uses."""
        lab = cls(folder or default_folder())
        control.supervisor_pid(lab._state)
        return lab

    def down(self) -> None:
        launcher.end(self._state)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.down()

    @property
    def cluster(self) -> Cluster[Self]:
        # Imported late, so that a lab without Kubernetes does not load pydantic.
        from ipamd.lab.kubernetes.cluster import Cluster

        return Cluster(self)

    def daemon_log(self, node: str) -> str:
        """All that the node's daemon has printed, over all its starts."""
        if self.has_kubernetes:
            return self.cluster.daemon_log(node)
        log = self.path(node, DAEMON_LOG)
        return log.read_text(errors="replace") if log.exists() else ""
