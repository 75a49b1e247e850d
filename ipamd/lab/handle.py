"""The operations on a running lab: nodes, programs, pods, daemons and EC2.

`client.Lab` adds starting, stopping and Kubernetes. A target is `NODE`, `NODE/POD`, `internet`,
`peer` or `control-plane`.
"""

import socket as sockets
import subprocess
from collections.abc import Iterable, Mapping
from ipaddress import IPv6Address, ip_address
from pathlib import Path
from typing import Any, cast

from cni.grpc import is_serving
from ipamd.lab import control, entry, environment, traffic
from ipamd.lab.folder import StateFolder
from ipamd.lab.mounts import DAEMON_SOCKET
from ipamd.lab.spec import Address, Node, PodResult, RoleSource

Env = Mapping[str, str]


class LabHandle:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self._state = StateFolder(self.folder)

    @property
    def pid(self) -> int:
        """The supervisor's process ID on the machine."""
        return control.supervisor_pid(self._state)

    @property
    def has_kubernetes(self) -> bool:
        return bool(self._request("has_kubernetes"))

    # Nodes

    @property
    def nodes(self) -> dict[str, Node]:
        return {fields["name"]: _node(fields) for fields in self._request("nodes")}

    def add_node(
        self,
        instance_type: str | None = None,
        env: Env | None = None,
        start_daemon: bool = True,
        *,
        role_from: RoleSource | None = None,
        token_seconds: float | None = None,
        ipv6_only: bool | None = None,
    ) -> Node:
        """What is not given is as in the lab's LabSpec."""
        fields = self._request(
            "add_node",
            env=dict(env or {}),
            instance_type=instance_type or None,
            role_from=role_from,
            token_seconds=token_seconds,
            ipv6_only=ipv6_only,
        )
        node = _node(fields)
        if start_daemon:
            try:
                self.daemon_start(node.name)
            except BaseException:
                self.remove_node(node.name)
                raise
        return node

    def remove_node(self, name: str) -> None:
        self._request("remove_node", node=name)

    # Programs, files and sockets inside

    def locate(self, target: str) -> entry.Location:
        found = self._request("locate", target=target)
        init = Path(f"/proc/{self.pid}/root/proc/{found['pid']}")
        return entry.Location(init, found["pod"], found["env"])

    def run(
        self,
        target: str,
        argv: entry.Argv,
        *,
        input: str | None = None,
        env: Env | None = None,
        timeout: float | None = 60 * environment.TIMEOUT_FACTOR,
    ) -> subprocess.CompletedProcess[str]:
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with self.popen(target, argv, env=env, text=True, errors="replace", **pipes) as program:
            try:
                stdout, stderr = program.communicate(input, timeout)
            except BaseException:
                program.kill()
                raise
        return subprocess.CompletedProcess(argv, program.returncode, stdout, stderr)

    def popen(
        self, target: str, argv: entry.Argv, *, env: Env | None = None, **options: Any
    ) -> subprocess.Popen[Any]:
        """Start a program. `env` adds to its variables. Signal it by method, not by `pid`."""
        return entry.Program(self.locate(target), argv, env or {}, **options)

    def path(self, node: str, path: str | Path) -> Path:
        """The path by which this process can reach a node's file."""
        return self.locate(node).path(path)

    def socket(
        self,
        target: str,
        family: int = sockets.AF_INET,
        type: int = sockets.SOCK_STREAM,
        proto: int = 0,
    ) -> sockets.socket:
        """A socket in the target's network namespace. The namespace lives until it is closed."""
        made = self._request("socket", target=target, family=family, kind=type, proto=proto)
        return cast(sockets.socket, made)

    def connect(
        self,
        source_target: str,
        dest_target: str,
        dest_address: Address | str,
        *,
        port: int = 0,
        via: tuple[Address | str, int] | None = None,
        timeout: float = 2 * environment.TIMEOUT_FACTOR,
    ) -> Address | None:
        """The source address that the destination sees on a TCP connection, or None if it fails.

        `via` is the address and port to connect to, if DNAT forwards them to the destination.
        """
        with (
            self.socket(dest_target, traffic.family_of(dest_address)) as listener,
            self.socket(
                source_target, traffic.family_of(via[0] if via else dest_address)
            ) as client,
        ):
            listener.setsockopt(sockets.SOL_SOCKET, sockets.SO_REUSEADDR, 1)
            listener.bind(("", port))
            listener.listen()
            address, port = via or (dest_address, listener.getsockname()[1])
            return traffic.source_seen(client, listener, (str(address), port), timeout)

    # Pods

    def pod_add(
        self,
        node: str,
        *names: str,
        host_ports: Iterable[tuple[int, int]] = (),
        namespace: str = "default",
        annotations: Mapping[str, str] | None = None,
        security_groups: Iterable[str] = (),
    ) -> list[PodResult]:
        """Start pods in parallel. `host_ports` holds (host, container) pairs of TCP ports.

        A pod's name must be unique on its node, across all namespaces. With `security_groups`,
        each pod gets a branch ENI that has them.
        """
        return self._pods(
            "pod_add",
            node=node,
            names=names,
            host_ports=list(host_ports),
            namespace=namespace,
            annotations=dict(annotations or {}),
            security_groups=list(security_groups),
        )

    def pod_del(self, node: str, *names: str) -> list[PodResult]:
        return self._pods("pod_del", node=node, names=names)

    def pods(self, node: str) -> list[PodResult]:
        return self._pods("pods", node=node)

    # Daemons

    def daemon_start(self, node: str, env: Env | None = None, wait: bool = True) -> None:
        self._request("daemon_start", node=node, env=dict(env or {}))
        if wait:
            self._request("daemon_wait", node=node)

    def daemon_stop(self, node: str) -> int:
        """Send SIGTERM, and return the exit status: negative if a signal ended the daemon."""
        return int(self._request("daemon_stop", node=node))

    def daemon_kill(self, node: str) -> None:
        self._request("daemon_kill", node=node)

    def daemon_running(self, node: str) -> bool:
        if self.has_kubernetes:
            return is_serving(str(self.path(node, DAEMON_SOCKET)))
        return self.daemon_pid(node) is not None

    def daemon_pid(self, node: str) -> int | None:
        """The daemon's process ID as the node's programs see it."""
        return cast(int | None, self._request("daemon_pid", node=node))

    # The cloud

    def ec2(self, action: str, /, **params: Any) -> dict[str, Any]:
        """Call EC2 as the account's administrator, without delays, faults or counting."""
        return dict(self._request("ec2", action=action, params=params))

    def calls(self) -> dict[str, int]:
        return dict(self._request("calls"))

    def call_log(self) -> list[dict[str, Any]]:
        return list(self._request("call_log"))

    def reset_calls(self) -> None:
        self._request("reset_calls")

    def fault(self, name: str, /, node: str | None = None, **args: Any) -> Any:
        return self._request("fault", name=name, node=node, args=args)

    def faults(self) -> list[dict[str, Any]]:
        return list(self._request("faults"))

    def clear_faults(self, name: str | None = None) -> None:
        self._request("clear_faults", name=name)

    def set_policy(self, document: Mapping[str, Any] | None) -> None:
        self._request("set_policy", document=document)

    def _request(self, operation: str, /, **arguments: Any) -> Any:
        return control.request(self._state, operation, **arguments)

    def _pods(self, operation: str, **arguments: Any) -> list[PodResult]:
        return [PodResult(**fields) for fields in self._request(operation, **arguments)]


def _node(fields: dict[str, Any]) -> Node:
    address, address6 = ip_address(fields.pop("address")), IPv6Address(fields.pop("address6"))
    return Node(address=address, address6=address6, **fields)
