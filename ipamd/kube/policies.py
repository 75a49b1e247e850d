"""The cluster-wide watches that NetworkPolicy needs: policies, pods and namespaces.

An object that cannot be read never allows more than it would if it could be read.
"""

import contextlib

from ipamd.kube import shapes
from ipamd.kube.client import Client, Json, Resource
from ipamd.kube.pods import ANNOTATION
from ipamd.kube.watch import Key, Watch
from ipamd.policy import reading
from ipamd.policy.api import LAST_PORT, Labels, Policy, Workload

_RUNNING = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"

_PORT = range(1, LAST_PORT + 1)
_SELECTOR = {
    "matchLabels": shapes.STRINGS,
    "matchExpressions": [{"key": str, "operator": str, "values": [str]}],
}
_PEER = {
    "podSelector": _SELECTOR,
    "namespaceSelector": _SELECTOR,
    "ipBlock": {"cidr": str, "except": [str]},
}
_RULE = {
    "from": [_PEER],
    "to": [_PEER],
    "ports": [{"protocol": str, "port": (_PORT, str), "endPort": _PORT}],
}
_SCOPE = {"podSelector": _SELECTOR, "policyTypes": [str]}
_POLICY = {"spec": _SCOPE | {"ingress": [_RULE], "egress": [_RULE]}}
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


def watch(client: Client) -> Watch[Policy]:
    resource = Resource("networkpolicies", "/apis/networking.k8s.io/v1")
    return Watch(client, resource, _policy, substitute=_deny_all, namespaced=True, paged=True)


def watch_pods(client: Client, node: str, annotated: bool) -> Watch[Workload]:
    def reduce(pod: Json) -> Workload | None:
        shapes.check(pod, _POD)
        return reading.workload(pod, node, ANNOTATION if annotated else "")

    return Watch(
        client,
        Resource("pods"),
        reduce,
        substitute=_without_labels,
        namespaced=True,
        fields=_RUNNING,
        paged=True,
    )


def watch_namespaces(client: Client) -> Watch[tuple[str, Labels]]:
    """An unreadable namespace is left out. Its labels are then unknown, and match no selector."""

    def reduce(namespace: Json) -> tuple[str, Labels]:
        return namespace["metadata"]["name"], reading.labels(namespace)

    return Watch(client, Resource("namespaces"), reduce, paged=True)


def _policy(item: Json) -> Policy:
    shapes.check(item, _POLICY)
    if "spec" not in item:
        raise KeyError("spec")
    policy = reading.policy(item)
    rules = (*(policy.ingress or ()), *(policy.egress or ()))
    if any(port.last < port.first for rule in rules for port in rule.ports or ()):
        raise ValueError("an endPort is below its port")
    return policy


def _deny_all(key: Key, item: Json, _: Policy | None) -> Policy:
    """It allows nothing, and isolates every pod that the unreadable policy might select."""
    both = ["Ingress", "Egress"]
    metadata = {"namespace": key[0], "name": key[1]}
    with contextlib.suppress(*shapes.FAULTS):
        shapes.check(spec := item["spec"], _SCOPE)
        scope = {"podSelector": spec["podSelector"], "policyTypes": spec.get("policyTypes") or both}
        return reading.policy({"metadata": metadata, "spec": scope})
    return reading.policy({"metadata": metadata, "spec": {"policyTypes": both}})


def _without_labels(_: Key, __: Json, known: Workload | None) -> Workload | None:
    """A pod whose labels are unknown is isolated by any policy that might select it."""
    if known and known.local:
        return known._replace(labels=None, ports=())
    return None
