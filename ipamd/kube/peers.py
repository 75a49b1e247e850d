"""Watches what policies refer to: pods, namespaces, Services, Nodes and the Service ranges."""

from collections.abc import Callable
from typing import TypeVar

from ipamd.kube import shapes
from ipamd.kube.client import Client, Json, Resource
from ipamd.kube.pods import ANNOTATION
from ipamd.kube.watch import Key, Watch
from ipamd.model import Address
from ipamd.policy import reading
from ipamd.policy.api import LAST_PORT, AddressOwner, Labels, Network, Term, Workload
from ipamd.policy.needs import Scope

T = TypeVar("T")

_UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"

_PORT = range(1, LAST_PORT + 1)
_CONTAINER = {
    "restartPolicy": str,
    "ports": [{"name": str, "protocol": str, "containerPort": _PORT}],
}
_POD = {
    "spec": {
        "hostNetwork": bool,
        "nodeName": str,
        "containers": [_CONTAINER],
        "initContainers": [_CONTAINER],
    },
    "status": {"phase": str, "podIP": str, "podIPs": [{"ip": str}]},
}
_SERVICE = {
    "spec": {
        "clusterIP": str,
        "clusterIPs": [str],
        "selector": shapes.STRINGS,
        "ports": [{"protocol": str, "port": _PORT, "targetPort": (int, str)}],
    }
}
_NODE = {"status": {"addresses": [{"address": str}]}}


def watch_local_pods(client: Client, node: str) -> Watch[Workload]:
    return Watch(
        client,
        Resource("pods"),
        lambda pod: workload(pod, node, annotated=False),
        substitute=_without_labels,
        namespaced=True,
        fields=f"spec.nodeName={node},{_UNFINISHED}",
    )


def watch_scope(
    client: Client, scope: Scope, reduce: Callable[[Json], T | None], admit: Callable[[int], None]
) -> Watch[T]:
    """An unreadable object is left out, and so is nobody's peer."""
    fields = ""
    if scope.kind == "pods":
        # A pod that stops matching a selector looks deleted. With a label selector, finished pods
        # are not filtered out too, so that the two cases can be told apart.
        fields = "spec.nodeName!=" if scope.labels else f"spec.nodeName!=,{_UNFINISHED}"
    return Watch(
        client,
        Resource(scope.kind, namespace=scope.namespace),
        reduce,
        namespaced=scope.kind != "nodes",
        fields=fields,
        labels=",".join(map(_requirement, scope.labels)),
        paged=True,
        admit=admit,
    )


def watch_namespaces(client: Client) -> Watch[tuple[str, Labels]]:
    """An unreadable namespace is left out. Its labels are then unknown, and match no selector."""

    def reduce(namespace: Json) -> tuple[str, Labels]:
        return namespace["metadata"]["name"], reading.labels(namespace)

    return Watch(client, Resource("namespaces"), reduce, paged=True)


def watch_service_ranges(client: Client) -> Watch[tuple[Network, ...]]:
    """Kubernetes has ServiceCIDR objects from 1.33."""

    def reduce(item: Json) -> tuple[Network, ...]:
        shapes.check(item, {"spec": {"cidrs": [str]}})
        return tuple(map(reading.network, item["spec"]["cidrs"]))

    resource = Resource("servicecidrs", "/apis/networking.k8s.io/v1")
    return Watch(client, resource, reduce, optional=True)


async def pod_at(client: Client, address: Address) -> Workload | None:
    """Finds a pod only by the first address in its status. Raises ApiError.

    The API server answers from its cache, but it has no index of addresses, and reads every pod.
    """
    pods = Resource("pods")
    query = {"fieldSelector": f"status.podIP={address},{_UNFINISHED}", "resourceVersion": "0"}
    answer = await client.call("list", pods, query=query)
    with client.parsing(pods):
        for item in answer["items"]:
            shapes.check(item["metadata"], shapes.METADATA)
        found = filter(None, (workload(item, "", annotated=False) for item in answer["items"]))
        return max(found, key=lambda pod: (not pod.terminating, pod.created), default=None)


async def count_nodes(client: Client) -> int:
    """Reads only one of them. Raises ApiError."""
    nodes = Resource("nodes")
    answer = await client.call("list", nodes, query={"limit": 1})
    with client.parsing(nodes):
        return len(answer["items"]) + int(answer["metadata"].get("remainingItemCount", 0))


def workload(pod: Json, node: str, annotated: bool) -> Workload | None:
    shapes.check(pod, _POD)
    return reading.workload(pod, node, ANNOTATION if annotated else "")


def service(item: Json) -> AddressOwner | None:
    shapes.check(item, _SERVICE)
    return reading.service(item)


def node(item: Json) -> AddressOwner:
    shapes.check(item, _NODE)
    return reading.node(item)


def _requirement(term: Term) -> str:
    if term.values is None:
        return term.key if term.wanted else f"!{term.key}"
    return f"{term.key} {'in' if term.wanted else 'notin'} ({','.join(term.values)})"


def _without_labels(_: Key, __: Json, known: Workload | None) -> Workload | None:
    """A pod whose labels are unknown is isolated by any policy that might select it."""
    return known._replace(labels=None, ports=()) if known else None
