"""Watches the cluster's namespaces, and caches one annotation of each."""

from ipamd.kube.client import Client, Json, Resource
from ipamd.kube.watch import Watch


def watch(client: Client, annotation: str) -> Watch[str]:
    """The value is empty for a namespace that lacks the annotation."""

    def reduce(namespace: Json) -> str:
        return str(namespace["metadata"].get("annotations", {}).get(annotation, "")).strip()

    return Watch(client, Resource("namespaces"), reduce)
