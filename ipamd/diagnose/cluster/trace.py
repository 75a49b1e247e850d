"""`ipamctl trace` for a cluster: finds the first node, and follows the packet to the next ones."""

from ipaddress import ip_address

from ipamd.diagnose.arguments import read_address, read_port
from ipamd.diagnose.cluster.addresses import Addresses, FoundPod
from ipamd.diagnose.cluster.nodes import Node
from ipamd.diagnose.cluster.remote import Cluster, Pace, Question
from ipamd.diagnose.trace import verdicts
from ipamd.diagnose.trace.verdicts import DROPPED, FAR_END, GROUPS, Json, Obstacle, drop, unknown
from ipamd.errors import Problem
from ipamd.kube.errors import ApiError
from ipamd.model import Address

_MOST_ENDPOINTS = 16  # on other nodes
_MOST_NODES_IN_A_ROW = 3  # the client's, one with a node port, and the server's
_PACE = Pace(parallel=4, seconds=60)


def across(
    cluster: Cluster, start: Node | None, sender: str, to: str, port: str | None, live: bool
) -> Json:
    if port is not None:
        read_port(port)
    addresses = Addresses(cluster)
    if start is None:
        start, sender, to = _first_node(addresses, sender, to)
    elif (
        not read_address(to)
        and (peer := _pod_if_allowed(addresses, to))
        and peer.node != start.name
    ):
        to = str(_in_family_of(read_address(sender), peer))
    words = "trace", *["--live"] * live, "--", sender, to, *filter(None, [port])
    found = dict(cluster.ask(start, *words))
    if "paths" not in found:
        cause = f"{start.name}: its routed-eni is too old to trace across nodes"
        raise Problem(cause, "finish the upgrade, or run ipamctl in its aws-node pod")
    return _continued(cluster, addresses, found | {"node": start.name}, _MOST_NODES_IN_A_ROW - 1)


def _first_node(addresses: Addresses, sender: str, to: str) -> tuple[Node, str, str]:
    """Also returns both ends in a form that this node understands."""
    source, destination = read_address(sender), read_address(to)
    pod = None if source else addresses.pod(sender)
    if not (source or pod or sender.strip().lower() == "outside"):
        raise _no_pod(sender)
    if destination is None:
        if (peer := addresses.pod(to)) is None:
            raise _no_pod(to)
        destination = _in_family_of(source or (pod.addresses[0] if pod else None), peer)
    node = addresses.node(pod.node) if pod else addresses.node_with(source) if source else None
    if (node := node or addresses.node_with(destination)) is None:
        raise Problem(
            f"neither {sender!r} nor {to!r} is a pod or a node of this cluster",
            "from outside, trace to a pod, or to a node's address and a node port or host port",
        )
    # By its address, the node also finds a pod that is on the host's network.
    return node, str(_in_family_of(destination, pod)) if pod else sender, str(destination)


def _pod_if_allowed(addresses: Addresses, text: str) -> FoundPod | None:
    try:
        return addresses.pod(text)
    except ApiError as error:
        if error.status != 403:
            raise
        return None


def _in_family_of(other: Address | None, pod: FoundPod) -> Address:
    return min(pod.addresses, key=lambda own: other is not None and own.version != other.version)


def _no_pod(text: str) -> Problem:
    return Problem(
        f"{text!r} is not an address or a pod of this cluster",
        "write a pod as NAMESPACE/NAME; `kubectl get pods -A` lists them",
    )


def _continued(cluster: Cluster, addresses: Addresses, trace: Json, hops: int) -> Json:
    onward: dict[Question, list[Json]] = {}
    for path in trace["paths"]:
        if FAR_END not in path["not_examined"] or path["verdict"] == DROPPED:
            continue
        try:
            question = _next_question(addresses, trace, path)
        except ApiError as error:
            verdicts.add(path, [unknown(f"the destination cannot be looked up: {error.cause}")])
            continue
        if question and hops and (question in onward or len(onward) < _MOST_ENDPOINTS):
            onward.setdefault(question, []).append(path)
        elif question:
            endpoints = f"{_MOST_ENDPOINTS} endpoints on other nodes"
            limit = endpoints if hops else f"{_MOST_NODES_IN_A_ROW} nodes in a row"
            verdicts.add(path, [unknown(f"only {limit} are traced")])
    answers = cluster.ask_all(list(onward), _PACE) if onward else []
    _examine_groups(trace)
    for (question, paths), answer in zip(onward.items(), answers, strict=True):
        name = question.node.name
        if isinstance(answer, Problem):
            for path in paths:
                verdicts.add(path, [unknown(f"{name} was not examined: {answer.cause}")])
            continue
        far = _continued(cluster, addresses, answer | {"node": name}, hops - 1)
        for path in paths:
            path["next"] = far
            own = (what for what in path["not_examined"] if what != FAR_END)
            path["not_examined"] = list(dict.fromkeys([*own, *far["not_examined"]]))
            verdicts.add(path, [Obstacle(far["verdict"], f"on {name}, {far['reason']}")])
    return verdicts.conclude(trace)


def _next_question(addresses: Addresses, trace: Json, path: Json) -> Question | None:
    """None if the destination is not in the cluster."""
    destination = ip_address(path["destination"])
    if path["destination_is"] != "outside the VPC" and (node := addresses.node_with(destination)):
        port = [f"{path['port']}/{path['protocol']}"] if path["port"] else []
        return Question(node, ("trace", path["source"], path["destination"], *port))
    untranslated = path["destination"] == trace["destination"] and not destination.is_global
    # Without a port, kube-proxy lacks the Service only if no path at all is translated.
    has_none = trace["port"] or all(
        p["destination"] == trace["destination"] for p in trace["paths"]
    )
    if untranslated and has_none and (service := addresses.service_with(destination)):
        what = "this port of the Service" if trace["port"] else "the Service"
        why = f"{trace['node']} has no rule of kube-proxy for {what} {service}"
        verdicts.add(path, [drop(why)])
    return None


def _examine_groups(trace: Json) -> None:
    """With the user's own credentials, if the node's may not read security groups."""
    if not any(GROUPS in path["not_examined"] for path in trace["paths"]):
        return
    from ipamd.aws.account import Account  # boto3 takes long to load
    from ipamd.diagnose.trace import groups

    try:
        groups.examine(trace, Account(trace["region"], instance_role=False))
    except Problem as problem:
        trace["groups_error"] = problem.cause
