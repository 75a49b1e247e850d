"""Checks the network inside each pod, and finds pods that are in the database but have no veth."""

import contextlib
from collections.abc import Sequence
from functools import partial

from cni import spool
from ipamd.datapath.namespace import MOUNTED, PodNamespace
from ipamd.datapath.netlink import queries
from ipamd.datapath.pods.interface import wirer
from ipamd.datapath.routing import branches, declared, drift
from ipamd.datapath.routing.declared import WiredPod
from ipamd.diagnose.doctor.finding import FIX, START, Finding, Results
from ipamd.diagnose.node_snapshot import NodeSnapshot, Unknown
from ipamd.errors import BadNamespace
from ipamd.model import Allocation


def check(node: NodeSnapshot) -> Results:
    not_found = 0
    for pod in _pods(node):
        faults = faults_inside(node, pod)
        not_found += faults is None
        repair = partial(_repair, node, pod)
        for fault in faults or ():
            yield Finding(str(pod.allocation), fault, f"{FIX}, or recreate the pod", repair)
    yield from _unwired(node)
    yield f"looked inside {len(node.sandboxes) - not_found} of {len(node.sandboxes)}"
    if not_found:
        yield f"the others' namespaces are not in {MOUNTED}"


def _unwired(node: NodeSnapshot) -> Results:
    problems = {pod["address"]: pod.get("unwired") for pod in (node.report or {}).get("pods", ())}
    for allocation in node.stored.allocations:
        sandbox = allocation.sandbox
        if allocation.address in node.pod_addresses or spool.holds(
            sandbox.container_id, sandbox.ifname
        ):
            continue
        restart = "restart ipamd" if node.report else START
        if problem := problems.get(str(allocation.address)):
            yield Finding(str(allocation), problem["cause"], problem["remedy"])
        elif _namespace_exists(allocation):
            cause = f"its veth {allocation.veth} is gone, or was never finished"
            # A running daemon remembers each veth's index, so it must be the one to create it.
            fix = None if node.report else partial(_rewire, node, allocation)
            yield Finding(str(allocation), cause, f"{FIX}, or {restart}" if fix else restart, fix)
        else:
            cause = f"its sandbox is gone, and still holds {allocation.address}"
            yield Finding(str(allocation), cause, f"{restart}, which frees the address")


def _pods(node: NodeSnapshot) -> Sequence[WiredPod]:
    """Only ipvlan pods and branch pods need ENIs, and finding those may take a call to EC2."""
    if any(pod.allocation.datapath == "ipvlan" or pod.allocation.branch for pod in node.sandboxes):
        with contextlib.suppress(Unknown):
            return node.declared.pods
    return node.sandboxes


def faults_inside(node: NodeSnapshot, pod: WiredPod) -> list[str] | None:
    """What is wrong in the pod's namespace, or None if the namespace cannot be found."""
    namespace = node.namespace_of(pod)
    if namespace is None:
        return None
    with namespace:
        faults = list(wirer(pod).faults(node.kernel, namespace, pod))
        link = queries.snapshot(namespace.netlink).links.get(node.kernel.links[pod.ifindex].peer)
    # Leave out faults of the host's end of the veth: the routing check reports those.
    items = (*declared.for_pod(pod), *branches.for_branch(pod.allocation, pod.trunk, node.kernel))
    outside = (drift.missing(item, "", node.kernel) for item in items)
    known = {difference.cause for difference in outside if difference}
    if link and link.mtu != pod.allocation.mtu:
        faults.append(f"in the pod, {link.name} has MTU {link.mtu}, not {pod.allocation.mtu}")
    return [fault for fault in faults if fault not in known]


def _namespace_exists(allocation: Allocation) -> bool:
    with contextlib.suppress(BadNamespace), PodNamespace.of(allocation):
        return True
    return False


def _repair(node: NodeSnapshot, pod: WiredPod) -> None:
    if namespace := node.namespace_of(pod):
        with namespace:
            wirer(pod).repair(node.netlink, node.kernel, namespace, pod)


def _rewire(node: NodeSnapshot, allocation: Allocation) -> None:
    pod = node.wired_pod(allocation, 0, node.attached_enis)
    links = node.kernel.links.values()
    unfinished = [link.ifindex for link in links if link.name == allocation.veth and not link.alias]
    wirer(pod).cut(node.netlink, pod._replace(ifindex=min(unfinished, default=0)))
    with PodNamespace(allocation.netns) as namespace:
        wirer(pod).wire(node.netlink, namespace, pod, not node.settings.disable_pod_v6)
