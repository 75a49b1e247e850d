"""The node's CNINode, in which it asks EKS's VPC resource controller for features."""

from dataclasses import dataclass

from ipamd.kube import shapes
from ipamd.kube.client import Client, Json, Resource
from ipamd.kube.watch import Watch

TRUNK, CUSTOM_NETWORKING = "SecurityGroupsForPods", "CustomNetworking"
_ROOT = "/apis/vpcresources.k8s.aws/v1alpha1"
_SHAPE = {"spec": {"features": [{"name": str, "value": str}]}}


@dataclass(frozen=True)
class CniNode:
    version: str
    features: tuple[Json, ...]

    def has(self, name: str) -> bool:
        return any(feature.get("name") == name for feature in self.features)


def watch(client: Client, name: str) -> Watch[CniNode]:
    return Watch(client, Resource("cninodes", _ROOT), _reduce, fields=f"metadata.name={name}")


async def add_features(client: Client, name: str, before: CniNode, features: list[Json]) -> None:
    """A patch replaces the whole list, so the resourceVersion guards against other writers."""
    patch = {
        "metadata": {"resourceVersion": before.version},
        "spec": {"features": [*before.features, *features]},
    }
    await client.call("patch", Resource("cninodes", _ROOT, name=name), patch)


def _reduce(found: Json) -> CniNode:
    shapes.check(found, _SHAPE)
    features = found.get("spec", {}).get("features", ())
    return CniNode(found["metadata"]["resourceVersion"], tuple(features))
