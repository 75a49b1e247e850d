"""Assembles a running lab in the supervisor: the cloud, the router, nodes and external hosts."""

import itertools
import signal
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from ipaddress import IPv4Interface, IPv6Interface
from pathlib import Path
from typing import Any

from ipamd.errors import Problem
from ipamd.lab import environment, instance, kernel
from ipamd.lab.controller import Controller
from ipamd.lab.host import Host
from ipamd.lab.kubernetes.services import administrator
from ipamd.lab.mounts import SANDBOXES
from ipamd.lab.router import Router
from ipamd.lab.runtime import pod_config
from ipamd.lab.service_account import ServiceAccount
from ipamd.lab.spec import (
    CONTROL_PLANE,
    CONTROL_PLANE_ADDRESS,
    CONTROL_PLANE_ADDRESS6,
    INTERNET_ADDRESS,
    INTERNET_ADDRESS6,
    PEER_ADDRESS,
    PEER_ADDRESS6,
    SERVICES_ADDRESS,
    SERVICES_ADDRESS6,
    LabSpec,
    Node,
    NoKubernetes,
    PodResult,
    check_pod_name,
)
from ipamd.model import POD_ENI

_EXTERNAL = {
    "internet": (IPv4Interface((INTERNET_ADDRESS, 24)), IPv6Interface((INTERNET_ADDRESS6, 64))),
    "peer": (IPv4Interface((PEER_ADDRESS, 16)), IPv6Interface((PEER_ADDRESS6, 64))),
    CONTROL_PLANE: (
        IPv4Interface((CONTROL_PLANE_ADDRESS, 24)),
        IPv6Interface((CONTROL_PLANE_ADDRESS6, 64)),
    ),
}
_PODS_AT_ONCE = 256
_NOT_WITH_KUBERNETES = ("add_node", "remove_node", "daemon_start", "daemon_stop", "daemon_kill")


class RunningLab:
    def __init__(self, spec: LabSpec, keep: Sequence[Path]) -> None:
        self._spec = spec
        self._keep = keep
        self._router = Router()
        self._nodes_lock = threading.Lock()
        self._instances: dict[str, instance.Instance] = {}
        self._external: dict[str, Host] = {}
        self._accounts: dict[str, ServiceAccount] = {}  # by node
        with ThreadPoolExecutor(1) as background:
            # Loading moto takes seconds, so make the namespaces meanwhile.
            making = background.submit(self._make_hosts)
            from ipamd.lab.cloud import Cloud

            self._cloud = Cloud(
                spec.subnet_size,
                spec.ec2_latency,
                self._router.update,
                spec.seed,
                self._router.set_rules,
            )
        self._controller = Controller(self._cloud.admin)
        self._branches: dict[tuple[str, str], str] = {}  # each pod's annotation, by node and name
        self._aws = self._serve(str(SERVICES_ADDRESS))
        self._aws6 = self._serve(str(SERVICES_ADDRESS6))
        for host in making.result():
            self._launch(host, spec, {})

    def operations(self) -> Mapping[str, Callable[..., object]]:
        """What clients may ask for, by name."""
        cloud = self._cloud
        operations: dict[str, Callable[..., object]] = {
            "has_kubernetes": lambda: self._spec.kubernetes,
            "nodes": lambda: [each.node for each in list(self._instances.values())],
            "add_node": self._add_node,
            "remove_node": self._remove_node,
            "locate": self._locate,
            "socket": self._socket,
            "pods": lambda node: self._instance(node).runtime.pods(),
            "pod_add": self._pod_add,
            "pod_del": self._pod_del,
            "daemon_start": lambda node, env: self._instance(node).daemon.start(env),
            "daemon_wait": lambda node: self._instance(node).daemon.wait_until_serving(),
            "daemon_stop": lambda node: self._instance(node).daemon.stop(),
            "daemon_kill": lambda node: self._instance(node).daemon.stop(signal.SIGKILL),
            "daemon_pid": lambda node: self._instance(node).daemon.pid(),
            "ec2": cloud.admin,
            "calls": cloud.calls,
            "call_log": cloud.log,
            "reset_calls": cloud.reset_calls,
            "fault": self._fault,
            "faults": cloud.faults,
            "clear_faults": cloud.clear_faults,
            "set_policy": cloud.set_policy,
        }
        if self._spec.kubernetes:
            from ipamd.lab.kubernetes.machines import Machines

            instances = list(self._instances.values())
            machines = Machines(self._external[CONTROL_PLANE], instances, self._controller)
            operations |= machines.operations()
            operations |= dict.fromkeys(_NOT_WITH_KUBERNETES, _refuse)
        return operations

    def _serve(self, address: str) -> dict[str, str]:
        return environment.aws(*self._cloud.serve(address), self._cloud.serve_sts(address))

    def _make_hosts(self) -> list[Host]:
        for name, (address, address6) in _EXTERNAL.items():
            if name != CONTROL_PLANE or self._spec.kubernetes:
                self._external[name] = Host(name, self._keep)
                self._router.connect_external(self._external[name], address, address6)
        return [Host(f"node-{n + 1}", self._keep) for n in range(self._spec.nodes)]

    def _launch(self, host: Host, spec: LabSpec, env: Mapping[str, str]) -> Node:
        primary = self._cloud.launch(spec.instance_type, spec.ipv6_only)
        aws = self._aws6 if spec.ipv6_only else self._aws
        if spec.role_from:
            self._accounts[host.name] = account = ServiceAccount(
                self._cloud.identity, host, primary.instance_id, spec.role_from, spec.token_seconds
            )
            aws = aws | account.env
        booted = instance.boot(host, primary, self._router, {**aws, **spec.env, **env})
        self._instances[host.name] = booted
        return booted.node

    def _add_node(self, env: Mapping[str, str], **changes: Any) -> Node:
        """`changes` are fields of LabSpec. None keeps the lab's value."""
        given = {name: value for name, value in changes.items() if value is not None}
        spec = replace(self._spec, **given)
        with self._nodes_lock:
            names = (f"node-{n}" for n in itertools.count(1))
            host = Host(next(name for name in names if name not in self._instances), self._keep)
            try:
                return self._launch(host, spec, env)
            except BaseException:
                host.close()
                raise

    def _remove_node(self, node: str) -> None:
        with self._nodes_lock:
            leaving = self._instance(node)
            del self._instances[node]
            leaving.daemon.stop(signal.SIGKILL)
            for name in [name for own, name in self._branches if own == node]:
                self._delete_branch(node, name)
            self._router.disconnect_instance(leaving.node.instance_id)
            if account := self._accounts.pop(node, None):
                account.close()
            leaving.host.close()
            self._cloud.admin("TerminateInstances", {"InstanceIds": [leaving.node.instance_id]})

    def _instance(self, name: str) -> instance.Instance:
        try:
            return self._instances[name]
        except KeyError:
            known = ", ".join(list(self._instances)) or "none"
            raise Problem(f"the lab has no node {name!r}", f"its nodes are: {known}") from None

    def _resolve(self, target: str) -> tuple[Host, str | None, Mapping[str, str]]:
        if target == CONTROL_PLANE:
            if not self._spec.kubernetes:
                raise NoKubernetes
            return self._external[target], None, self._aws | administrator()
        if target in self._external:
            return self._external[target], None, self._aws6 if self._spec.ipv6_only else self._aws
        node, slash, pod = target.partition("/")
        found = self._instance(node)
        if not slash:
            return found.host, None, found.env
        check_pod_name(pod)
        if not found.host.path(SANDBOXES / pod).exists():
            raise Problem(
                f"{node} has no pod {pod}", f"add it with `ipamctl lab pod add {node} {pod}`"
            )
        return found.host, pod, self._aws if found.node.address.version == 4 else self._aws6

    def _locate(self, target: str) -> dict[str, Any]:
        host, pod, env = self._resolve(target)
        return {"pid": host.pid, "pod": pod, "env": env}

    def _socket(self, target: str, family: int, kind: int, proto: int) -> socket.socket:
        host, pod, _ = self._resolve(target)

        def make() -> socket.socket:
            if pod is not None:
                kernel.join(SANDBOXES / pod)
            return socket.socket(family, kind, proto)

        return host.call(make)

    def _pod_add(
        self,
        node: str,
        names: Sequence[str],
        host_ports: Sequence[tuple[int, int]],
        namespace: str,
        annotations: Mapping[str, str],
        security_groups: Sequence[str] = (),
    ) -> list[PodResult]:
        found = self._instance(node)
        pod = pod_config(namespace, annotations, host_ports)

        def add_on_branch(name: str) -> PodResult:
            if (node, name) in self._branches:
                return found.runtime.add(name, pod)  # which refuses it, as the pod exists
            text = self._controller.branch(found.node.instance_id, security_groups)
            self._branches[node, name] = text
            annotated = pod_config(namespace, {**annotations, POD_ENI: text}, host_ports)
            if (result := found.runtime.add(name, annotated)).error:
                self._delete_branch(node, name)
            return result

        if security_groups:
            return _in_parallel(add_on_branch, names)
        return _in_parallel(lambda name: found.runtime.add(name, pod), names)

    def _pod_del(self, node: str, names: Sequence[str]) -> list[PodResult]:
        results = _in_parallel(self._instance(node).runtime.delete, names)
        for deleted in (each for each in results if not each.error):
            self._delete_branch(node, deleted.name)
        return results

    def _delete_branch(self, node: str, name: str) -> None:
        if annotation := self._branches.pop((node, name), None):
            self._controller.delete_branch(annotation)

    def _fault(self, name: str, node: str | None, args: dict[str, Any]) -> object:
        if node is not None:
            args["instance"] = self._instance(node).node.instance_id
        return self._cloud.fault(name, **args)


def _refuse(**_: object) -> None:
    raise Problem(
        "in this lab the nodes are fixed, and Kubernetes runs their daemons",
        "use `ipamctl lab kubectl -- -n kube-system rollout restart daemonset/aws-node`",
    )


def _in_parallel(work: Callable[[str], PodResult], names: Sequence[str]) -> list[PodResult]:
    for name in names:
        check_pod_name(name)
    with ThreadPoolExecutor(_PODS_AT_ONCE) as threads:
        return list(threads.map(work, names))
