"""Lists a cluster's nodes, each with its aws-node pod, or the reason why it cannot be asked."""

import difflib
from dataclasses import dataclass, replace

from ipamd.errors import Problem, printable
from ipamd.kube import daemonsets
from ipamd.kube.admin import Admin, Json
from ipamd.kube.errors import ApiError

_DAEMONS = f"k8s-app in (aws-node,{daemonsets.CANARY})"
# The DaemonSet does not run on these nodes, because they have a network of their own.
_OTHER_COMPUTE = ("fargate", "hybrid", "auto")


@dataclass(frozen=True)
class Node:
    name: str
    addresses: tuple[str, ...] = ()
    instance_id: str = ""
    pod: str = ""  # the path of its aws-node pod in the API
    is_outdated: bool = False  # a rollout has yet to replace the pod
    obstacle: Problem | None = None  # why no command can run in that pod


def list_nodes(admin: Admin, namespace: str, selector: str = "") -> list[Node]:
    """If the user may not list nodes, it returns only the nodes that have an aws-node pod."""
    pods = _daemon_pods(admin, namespace)
    if not pods:
        raise Problem(
            f"the namespace {namespace} has no aws-node pod",
            "install routed-eni, choose another cluster with --context, or pass the namespace of "
            "aws-node with --namespace",
        )
    try:
        listed = admin.items("/api/v1/nodes", labelSelector=selector)
        found = [
            _with_details(pods.get(name) or _without_pod(name), each)
            for each in listed
            if (name := each["metadata"]["name"]) in pods or _needs_plugin(each)
        ]
    except ApiError as error:
        if error.status == 400:
            raise Problem(error.cause, "write the selector as for `kubectl get -l`") from None
        if error.status != 403 or selector:
            raise
        found = list(pods.values())
    if not found:
        raise Problem(
            f"no node has the labels {selector!r}", "see `kubectl get nodes --show-labels`"
        )
    return sorted(found, key=lambda node: node.name)


def find_node(admin: Admin, namespace: str, text: str) -> Node:
    """`text` is the node's name, the part of it before a dot, its address or its instance's ID."""
    wanted = text.strip().lower().removeprefix("nodes/").removeprefix("node/")
    if wanted.replace("-", "").replace(".", "").isalnum() and (
        found := _daemon_pods(admin, namespace, fieldSelector=f"spec.nodeName={wanted}")
    ):
        return found[wanted]
    nodes = list_nodes(admin, namespace)
    matching = [
        node
        for node in nodes
        if wanted in (node.name, node.name.partition(".")[0], *node.addresses)
        or wanted == node.instance_id != ""
    ]
    if len(matching) == 1:
        return matching[0]
    nearest = difflib.get_close_matches(wanted, [node.name for node in nodes], n=1)
    raise Problem(
        f"the cluster has no node {text!r}",
        f"did you mean {printable(nearest[0])}?" if nearest else "`kubectl get nodes` lists them",
    )


def _daemon_pods(admin: Admin, namespace: str, **query: str) -> dict[str, Node]:
    """By the node's name. Of two pods on a node, one that runs is preferred."""
    found: dict[str, Node] = {}
    path, latest = f"/api/v1/namespaces/{namespace}/pods", _latest_templates(admin, namespace)
    for pod in admin.items(path, labelSelector=_DAEMONS, **query):
        metadata, name = pod["metadata"], _node_of(pod)
        if not name or all(c["name"] != daemonsets.CONTAINER for c in pod["spec"]["containers"]):
            continue
        owner = next((each["uid"] for each in metadata.get("ownerReferences", ())), None)
        template = metadata["labels"].get("pod-template-generation")
        is_outdated = latest.get(owner, template) != template
        node = Node(name, (), "", f"{path}/{metadata['name']}", is_outdated, _obstacle(pod))
        if name not in found or found[name].obstacle:
            found[name] = node
    return found


def _latest_templates(admin: Admin, namespace: str) -> dict[str | None, str]:
    """The generation of each DaemonSet's pod template, by its UID, if the user may see it."""
    key = "deprecated.daemonset.template.generation"
    try:
        listed = [d["metadata"] for d in admin.items(daemonsets.path(namespace))]
    except ApiError as error:
        if error.status != 403:
            raise
        return {}
    return {d["uid"]: d["annotations"][key] for d in listed if key in d.get("annotations", {})}


def _node_of(pod: Json) -> str:
    """Until a DaemonSet's pod is scheduled, only its affinity names its node."""
    if name := pod["spec"].get("nodeName"):
        return str(name)
    terms = daemonsets.node_terms(pod["spec"])
    fields = (field for term in terms for field in term.get("matchFields", ()))
    return next((str(field["values"][0]) for field in fields), "")


def _obstacle(pod: Json) -> Problem | None:
    metadata, status = pod["metadata"], pod["status"]
    if not daemonsets.is_ours(pod):
        return Problem(
            "its aws-node pod is not routed-eni's",
            "use that plugin's tools, or finish the migration",
        )
    statuses = status.get("containerStatuses", ())
    container: Json = next((c for c in statuses if c["name"] == daemonsets.CONTAINER), {})
    if "running" in (state := container.get("state", {})):
        return None
    waiting = state.get("waiting", {})
    ended = state.get("terminated") or container.get("lastState", {}).get("terminated") or {}
    failed = (c for c in status.get("conditions", ()) if c["status"] == "False")
    messages = (ended.get("message"), waiting.get("message"), *(c.get("message") for c in failed))
    # After a crash, the message is the end of the log. Its last line has the cause.
    detail = next(filter(None, messages), "").strip().rpartition("\n")[2][:300]
    reason = waiting.get("reason") or ended.get("reason") or status.get("phase", "Pending")
    return Problem(
        f"its aws-node pod does not run ({reason}{': ' * bool(detail)}{detail})",
        f"see `kubectl -n {metadata['namespace']} describe pod` and `logs --previous`",
    )


def _without_pod(name: str) -> Node:
    remedy = "compare the DaemonSet's tolerations and affinity with the node's taints and labels"
    return Node(name, obstacle=Problem("it has no aws-node pod", remedy))


def _needs_plugin(node: Json) -> bool:
    labels = node["metadata"].get("labels", {})
    is_linux = labels.get("kubernetes.io/os", "linux") == "linux"
    return is_linux and labels.get("eks.amazonaws.com/compute-type") not in _OTHER_COMPUTE


def _with_details(node: Node, found: Json) -> Node:
    status, obstacle = found.get("status", {}), node.obstacle
    # The pod's status is out of date too, and an exec request would only wait for its timeout.
    if any(c["type"] == "Ready" and c["status"] == "Unknown" for c in status.get("conditions", ())):
        obstacle = Problem("its kubelet has stopped reporting", "check the instance in EC2")
    return replace(
        node,
        addresses=tuple(each["address"] for each in status.get("addresses", ())),
        instance_id=found.get("spec", {}).get("providerID", "").rpartition("/")[2],
        obstacle=obstacle,
    )
