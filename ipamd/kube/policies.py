"""The cluster-wide watches that NetworkPolicy needs: policies, pods and namespaces."""

from ipamd.kube.client import Client, Json, Resource
from ipamd.kube.pods import ANNOTATION
from ipamd.kube.watch import Watch
from ipamd.policy import reading
from ipamd.policy.api import Labels, Policy, Workload

_RUNNING = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"


def watch(client: Client) -> Watch[Policy]:
    resource = Resource("networkpolicies", "/apis/networking.k8s.io/v1")
    return Watch(client, resource, reading.policy, paged=True)


def watch_pods(client: Client, node: str, annotated: bool) -> Watch[Workload]:
    def reduce(pod: Json) -> Workload | None:
        return reading.workload(pod, node, ANNOTATION if annotated else "")

    return Watch(client, Resource("pods"), reduce, fields=_RUNNING, paged=True)


def watch_namespaces(client: Client) -> Watch[tuple[str, Labels]]:
    def reduce(namespace: Json) -> tuple[str, Labels]:
        return namespace["metadata"]["name"], reading.labels(namespace)

    return Watch(client, Resource("namespaces"), reduce, paged=True)
