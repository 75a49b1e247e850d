"""Watches the daemon's own Node, and sets its condition and taint."""

from collections.abc import Mapping
from dataclasses import dataclass

from ipamd.kube import shapes
from ipamd.kube.client import Client, Json, Resource
from ipamd.kube.events import timestamp
from ipamd.kube.watch import Watch
from ipamd.model import POD_ENI

CONDITION = "PodAddressUnavailable"
TAINT = "routed-eni/no-address"
_SHAPE = {
    "metadata": shapes.METADATA,
    "spec": {"unschedulable": bool, "taints": [{"key": str}]},
    "status": {
        "conditions": [{"type": str, "status": str, "message": str}],
        "capacity": {POD_ENI: str},
    },
}


@dataclass(frozen=True)
class OwnNode:
    cordoned: bool
    tainted: bool
    trouble: str  # the condition's message, while the condition is true
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    most_branches: int | None = None  # EKS's controller sets it once the node has a trunk


def watch(client: Client, name: str) -> Watch[OwnNode]:
    """While the Node is unreadable, the cache keeps what it last was."""
    return Watch(
        client,
        Resource("nodes"),
        _reduce,
        substitute=lambda _, __, known: known,
        fields=f"metadata.name={name}",
    )


async def read(client: Client, name: str) -> OwnNode | None:
    """It lists, because the daemon may not always get a Node."""
    nodes = Resource("nodes")
    found = await client.call("list", nodes, query={"fieldSelector": f"metadata.name={name}"})
    with client.parsing(nodes):
        return next(map(_reduce, found["items"]), None)


async def remove_condition(client: Client, name: str) -> None:
    patch = {"status": {"conditions": [{"type": CONDITION, "$patch": "delete"}]}}
    await client.call("patch", Resource("nodes", name=name, part="status"), patch)


async def set_condition(client: Client, name: str, before: OwnNode, trouble: str) -> OwnNode:
    condition = {
        "type": CONDITION,
        "status": str(bool(trouble)),
        "reason": "NoAddress" if trouble else "AddressAvailable",
        "message": trouble or "a pod can get an address",
        "lastHeartbeatTime": timestamp(),
    }
    if bool(trouble) != bool(before.trouble):
        condition["lastTransitionTime"] = timestamp()
    status = Resource("nodes", name=name, part="status")
    return await _patch(client, status, {"status": {"conditions": [condition]}})


async def set_taint(client: Client, name: str, tainted: bool) -> OwnNode:
    """A patch replaces all taints, so the resourceVersion guards against concurrent changes."""
    resource = Resource("nodes", name=name)
    node = await client.call("get", resource)
    with client.parsing(resource):
        shapes.check(node, _SHAPE)
        taints = [each for each in node.get("spec", {}).get("taints", ()) if each["key"] != TAINT]
        unchanged = {"resourceVersion": node["metadata"]["resourceVersion"]}
    if tainted:
        taints.append({"key": TAINT, "effect": "NoSchedule"})
    return await _patch(client, resource, {"metadata": unchanged, "spec": {"taints": taints}})


async def _patch(client: Client, resource: Resource, patch: Json) -> OwnNode:
    node = await client.call("patch", resource, patch)
    with client.parsing(resource):
        return _reduce(node)


def _reduce(node: Json) -> OwnNode:
    shapes.check(node, _SHAPE)
    metadata, spec = node["metadata"], node.get("spec", {})
    troubles = (
        condition.get("message") or CONDITION
        for condition in node.get("status", {}).get("conditions", ())
        if condition["type"] == CONDITION and condition["status"] == "True"
    )
    tainted = any(taint["key"] == TAINT for taint in spec.get("taints", ()))
    branches = node.get("status", {}).get("capacity", {}).get(POD_ENI, "")
    return OwnNode(
        spec.get("unschedulable", False),
        tainted,
        next(troubles, ""),
        metadata.get("labels", {}),
        metadata.get("annotations", {}),
        int(branches) if branches.isdecimal() else None,
    )
