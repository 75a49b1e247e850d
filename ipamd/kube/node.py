"""Watches the daemon's own Node, and sets its condition and taint."""

from collections.abc import Mapping
from dataclasses import dataclass

from ipamd.kube.client import Client, Json, Resource
from ipamd.kube.events import timestamp
from ipamd.kube.watch import Watch

CONDITION = "PodAddressUnavailable"
TAINT = "routed-eni/no-address"


@dataclass(frozen=True)
class OwnNode:
    cordoned: bool
    tainted: bool
    trouble: str  # the condition's message, while the condition is true
    labels: Mapping[str, str]
    annotations: Mapping[str, str]


def watch(client: Client, name: str) -> Watch[OwnNode]:
    return Watch(client, Resource("nodes"), _reduce, fields=f"metadata.name={name}")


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
    return _reduce(await client.call("patch", status, {"status": {"conditions": [condition]}}))


async def set_taint(client: Client, name: str, tainted: bool) -> OwnNode:
    """A patch replaces all taints, so the resourceVersion guards against concurrent changes."""
    resource = Resource("nodes", name=name)
    node = await client.call("get", resource)
    taints = [taint for taint in node.get("spec", {}).get("taints", ()) if taint["key"] != TAINT]
    if tainted:
        taints.append({"key": TAINT, "effect": "NoSchedule"})
    unchanged = {"resourceVersion": node["metadata"]["resourceVersion"]}
    patch = {"metadata": unchanged, "spec": {"taints": taints}}
    return _reduce(await client.call("patch", resource, patch))


def _reduce(node: Json) -> OwnNode:
    metadata, spec = node["metadata"], node.get("spec", {})
    troubles = (
        condition.get("message") or CONDITION
        for condition in node.get("status", {}).get("conditions", ())
        if condition["type"] == CONDITION and condition["status"] == "True"
    )
    tainted = any(taint["key"] == TAINT for taint in spec.get("taints", ()))
    return OwnNode(
        spec.get("unschedulable", False),
        tainted,
        next(troubles, ""),
        metadata.get("labels", {}),
        metadata.get("annotations", {}),
    )
