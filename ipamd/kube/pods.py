"""Watches the pods on this node, and writes the annotation with a pod's address."""

from collections.abc import Mapping
from dataclasses import dataclass

from ipamd.kube import shapes
from ipamd.kube.client import Client, Json, Resource
from ipamd.kube.watch import Watch
from ipamd.model import NIC_CONFIG, POD_ENI, Pod

ANNOTATION = "vpc.amazonaws.com/pod-ips"
_SHAPE = {
    "spec": {"hostNetwork": bool, "containers": [{"resources": {"limits": {}}}]},
    "status": {"podIP": str, "phase": str},
}


@dataclass(frozen=True, slots=True)
class PodState:
    pod: Pod
    uid: str
    address: str  # as the kubelet reports it, some time after the ADD
    annotation: str
    ending: bool
    requests: Mapping[str, str]  # the annotations under routed-eni/, and NIC_CONFIG
    static_uid: str  # for a mirror pod, the UID that the kubelet gives its static pod
    asks_for_branch: bool = False
    branch: str | None = None  # the annotation POD_ENI

    @property
    def needs_address(self) -> bool:
        return not (self.address or self.ending)

    def matches_uid(self, uid: str) -> bool:
        """Whether an ADD with `uid`, which may be empty, is for this instance of the pod."""
        return uid in (self.uid, self.static_uid) if uid else not self.ending


def watch(client: Client, node: str) -> Watch[PodState]:
    return Watch(client, Resource("pods"), _reduce, namespaced=True, fields=f"spec.nodeName={node}")


async def annotate(client: Client, state: PodState, address: str) -> None:
    """An empty address removes the annotation. The UID protects a newer pod of the same name."""
    patch = {"metadata": {"uid": state.uid, "annotations": {ANNOTATION: address or None}}}
    pod = Resource("pods", namespace=state.pod.namespace, name=state.pod.name)
    await client.call("patch", pod, patch)


def _reduce(pod: Json) -> PodState | None:
    shapes.check(pod, _SHAPE)
    metadata, status = pod["metadata"], pod.get("status", {})
    if pod["spec"].get("hostNetwork"):
        return None
    annotations = metadata.get("annotations", {})
    containers = pod["spec"].get("containers", ())
    limits = (name for each in containers for name in each.get("resources", {}).get("limits", ()))
    return PodState(
        Pod(metadata["namespace"], metadata["name"]),
        metadata["uid"],
        status.get("podIP", ""),
        annotations.get(ANNOTATION, ""),
        "deletionTimestamp" in metadata or status.get("phase") in ("Succeeded", "Failed"),
        {
            key: text
            for key, text in annotations.items()
            if key.startswith(("routed-eni/", NIC_CONFIG))
        },
        annotations.get("kubernetes.io/config.mirror", ""),
        any(name.startswith(POD_ENI) for name in limits),
        annotations.get(POD_ENI),
    )
