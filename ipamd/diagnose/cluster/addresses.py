"""Asks Kubernetes which node a pod is on, and who has an address."""

import re
from functools import cache, cached_property
from ipaddress import ip_address
from typing import NamedTuple

from ipamd.diagnose.cluster.nodes import Node
from ipamd.diagnose.cluster.remote import Cluster
from ipamd.errors import Problem, printable, some
from ipamd.kube.admin import Json
from ipamd.model import Address

_PODS = "/api/v1/pods"
# A pod that has ended keeps its address in its status, and another pod may have it now.
_NOT_ENDED = "status.phase!=Succeeded,status.phase!=Failed"
_NAME = re.compile(r"(?:pods?/)??(?:([a-z0-9-]{1,63})/)?([a-z0-9.-]{1,253})")


class FoundPod(NamedTuple):
    name: str  # with its namespace
    node: str
    addresses: tuple[Address, ...]


class Addresses:
    """Its methods raise ApiError."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._admin = cluster, cluster.admin
        self.node_with = cache(self._node_with)

    def pod(self, text: str) -> FoundPod | None:
        """`text` is NAMESPACE/NAME, or a name that only one namespace or `default` has."""
        if not (match := _NAME.fullmatch(text.strip().lower().removeprefix("pod/"))):
            return None
        path = f"/api/v1/namespaces/{match[1]}/pods" if match[1] else _PODS
        found = list(map(_pod, self._admin.items(path, fieldSelector=f"metadata.name={match[2]}")))
        found = [each for each in found if each.name.startswith("default/")] or found
        if found[1:]:
            names = some([each.name for each in found])
            raise Problem(f"{text!r} names {len(found)} pods", f"give one of {printable(names)}")
        if found and not found[0].addresses:
            raise Problem(f"{found[0].name} has no address yet", "see `kubectl describe pod`")
        return found[0] if found else None

    def service_with(self, address: Address) -> str | None:
        for service in self._admin.items("/api/v1/services"):
            if str(address) in service["spec"].get("clusterIPs", ()):
                return "{namespace}/{name}".format(**service["metadata"])
        return None

    def node(self, name: str) -> Node | None:
        return next((node for node in self._nodes if node.name == name), None)

    def _node_with(self, address: Address) -> Node | None:
        """The node that has the address, itself or in a pod."""
        if own := next((node for node in self._nodes if str(address) in node.addresses), None):
            return own
        pods = self._admin.items(_PODS, fieldSelector=f"status.podIP={address},{_NOT_ENDED}")
        if pod := next(pods, None):
            return self.node(_pod(pod).node)
        return self.node(self._second_addresses.get(address, "")) if address.version == 6 else None

    @cached_property
    def _nodes(self) -> list[Node]:
        return self._cluster.nodes()

    @cached_property
    def _second_addresses(self) -> dict[Address, str]:
        """No field selector finds the second address of a dual-stack pod."""
        pods = map(_pod, self._admin.items(_PODS, fieldSelector=_NOT_ENDED))
        return {address: pod.node for pod in pods for address in pod.addresses[1:]}


def _pod(pod: Json) -> FoundPod:
    addresses = tuple(ip_address(each["ip"]) for each in pod["status"].get("podIPs", ()))
    name = "{namespace}/{name}".format(**pod["metadata"])
    return FoundPod(name, pod["spec"].get("nodeName", ""), addresses)
