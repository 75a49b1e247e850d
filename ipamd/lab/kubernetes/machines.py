"""The supervisor's side of Kubernetes: the programs on every host."""

import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ipamd.lab.controller import Controller
from ipamd.lab.host import Host
from ipamd.lab.instance import Instance
from ipamd.lab.kubernetes.authority import Authority
from ipamd.lab.kubernetes.controlplane import ControlPlane
from ipamd.lab.kubernetes.resource_controller import ResourceController
from ipamd.lab.kubernetes.worker import Worker
from ipamd.lab.spec import API_SERVER, API_SERVER6


class Machines:
    def __init__(self, host: Host, instances: Sequence[Instance], controller: Controller) -> None:
        self._controller = controller
        self._host = host
        self._instances = instances
        self._workers: list[Worker] = []

    def operations(self) -> Mapping[str, Callable[..., object]]:
        return {
            "kubernetes_start": self._start,
            "kubernetes_check": self._check,
            "resource_controller_start": self._start_resource_controller,
            "kube_proxy": self._set_proxy,
        }

    def _start(
        self, programs: str, archives: list[str], groups: dict[str, str], max_pods: int
    ) -> None:
        ipv6_only = self._instances[0].node.address.version == 6
        authority = Authority(API_SERVER6 if ipv6_only else API_SERVER)
        self._plane = ControlPlane(self._host, Path(programs), authority, ipv6_only)
        for instance in self._instances:
            self._workers.append(worker := Worker(instance, Path(programs), authority))
            worker.start({name: Path(path) for name, path in groups.items()}, archives, max_pods)
        self._plane.finish_starting()

    def _start_resource_controller(self) -> None:
        instances = {each.node.name: each.node.instance_id for each in self._instances}
        controller = ResourceController(self._plane.call, self._controller, instances)
        threading.Thread(target=controller.run, name="resource-controller", daemon=True).start()

    def _check(self) -> None:
        self._plane.services.check()
        for worker in self._workers:
            worker.services.check()

    def _set_proxy(self, mode: str | None, on_all_addresses: bool) -> None:
        for worker in self._workers:
            worker.set_proxy(mode, on_all_addresses)
