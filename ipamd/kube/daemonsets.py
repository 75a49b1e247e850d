"""Reads the aws-node DaemonSet, whichever plugin it runs, and keeps it off the canary's nodes."""

import copy
from collections.abc import Iterator

from ipamd.errors import Problem
from ipamd.kube import CANARY_LABEL
from ipamd.kube.admin import Admin, Json

CONTAINER = "aws-node"
CANARY = "routed-eni-canary"  # the canary's DaemonSet
PART_OF = "app.kubernetes.io/part-of"
# While a DaemonSet's update strategy is OnDelete for our sake, this holds the type that it had.
FORMER_STRATEGY = "routed-eni/update-strategy"

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_NOT_CANARY = {"key": CANARY_LABEL, "operator": "NotIn", "values": ["true"]}


def path(namespace: str, name: str = "") -> str:
    return f"/apis/apps/v1/namespaces/{namespace}/daemonsets/{name}".rstrip("/")


def find(admin: Admin, namespace: str) -> Json | None:
    """The DaemonSet named aws-node, or else the one that a chart's fullnameOverride renamed."""
    if found := admin.get(path(namespace, "aws-node")):
        return found
    renamed = admin.items(path(namespace), labelSelector="k8s-app=aws-node")
    return next(renamed, None)


def is_ours(template: Json) -> bool:
    """Whether a pod template, a pod or another object has the label of our chart."""
    return bool(template["metadata"].get("labels", {}).get(PART_OF) == "routed-eni")


def daemon(template: Json) -> Json:
    """The daemon's container."""
    for container in template["spec"]["containers"]:
        if container["name"] == CONTAINER:
            return dict(container)
    raise Problem(
        f"the DaemonSet has no container named {CONTAINER}, so it is not amazon-vpc-cni-k8s",
        "remove that network plugin by its own procedure, and install as on a new cluster",
    )


def owns(daemonset: Json, thing: Json) -> bool:
    owners = thing["metadata"].get("ownerReferences", ())
    return any(owner["uid"] == daemonset["metadata"]["uid"] for owner in owners)


def templates(admin: Admin, daemonset: Json) -> Iterator[Json]:
    """The present pod template, and then the earlier ones that Kubernetes kept, newest first."""
    yield daemonset["spec"]["template"]
    namespace = daemonset["metadata"]["namespace"]
    revisions = admin.items(f"/apis/apps/v1/namespaces/{namespace}/controllerrevisions")
    own = [each for each in revisions if owns(daemonset, each)]
    for revision in sorted(own, key=lambda each: -each["revision"]):
        yield {k: v for k, v in revision["data"]["spec"]["template"].items() if k != "$patch"}


def usual_strategy(daemonset: Json) -> Json:
    """The update strategy, as it was before `holding_updates`."""
    strategy = dict(daemonset["spec"]["updateStrategy"])
    if former := daemonset["metadata"].get("annotations", {}).get(FORMER_STRATEGY):
        strategy["type"] = former
    return strategy


def holding_updates(daemonset: Json, template: Json) -> Json:
    """A patch that changes the pod template, and restarts no pod."""
    return {
        "metadata": {"annotations": {FORMER_STRATEGY: usual_strategy(daemonset)["type"]}},
        "spec": {"updateStrategy": {"type": "OnDelete"}, "template": template},
    }


def making_room_for_canary(daemonset: Json) -> Json:
    """A patch after which the DaemonSet leaves the nodes that have the canary's label."""
    pod = without_canary(daemonset["spec"]["template"])["spec"]
    # A node needs to match only one term, so each term gets the condition.
    terms = node_terms(pod) or [{}]
    for term in terms:
        term.setdefault("matchExpressions", []).append(_NOT_CANARY)
    affinity = {"nodeAffinity": {_REQUIRED: {"nodeSelectorTerms": terms}}}
    return holding_updates(daemonset, {"spec": {"affinity": affinity}})


def without_canary(template: Json) -> Json:
    """A copy of the template as it was before `making_room_for_canary`."""
    template = copy.deepcopy(template)
    pod = template["spec"]
    terms = node_terms(pod)
    for term in terms:
        if _NOT_CANARY in (expressions := term.get("matchExpressions", [])):
            expressions.remove(_NOT_CANARY)
            if not expressions:
                del term["matchExpressions"]
    if terms and not any(terms):
        del pod["affinity"]["nodeAffinity"][_REQUIRED]
        if not pod["affinity"]["nodeAffinity"]:
            del pod["affinity"]["nodeAffinity"]
        if not pod["affinity"]:
            del pod["affinity"]
    return template


def node_terms(pod: Json) -> list[Json]:
    """The terms of a pod spec's required node affinity."""
    required = pod.get("affinity", {}).get("nodeAffinity", {}).get(_REQUIRED, {})
    return list(required.get("nodeSelectorTerms", ()))
