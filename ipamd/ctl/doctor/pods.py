"""Checks inside each pod, and of pods that the store has and the kernel lacks."""

import contextlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from cni import spool
from ipamd.ctl.doctor.finding import FIX, START, Finding, Seen
from ipamd.ctl.facts import Facts, Unknown
from ipamd.datapath.namespace import PodNamespace
from ipamd.datapath.netlink import kernel
from ipamd.datapath.pods import veth
from ipamd.datapath.pods.interface import wirer
from ipamd.datapath.routing import declared, drift
from ipamd.datapath.routing.declared import WiredPod
from ipamd.errors import BadNamespace
from ipamd.model import Allocation

_NAMESPACES = Path("/var/run/netns")


def check(facts: Facts) -> Seen:
    unseen = 0
    for pod in _pods(facts):
        faults = faults_inside(facts, pod)
        unseen += faults is None
        mend = partial(_mend, facts, pod)
        for fault in faults or ():
            yield Finding(str(pod.allocation), fault, f"{FIX}, or recreate the pod", mend)
    for allocation in facts.stored.allocations:
        sandbox = allocation.sandbox
        if allocation.address in facts.users or spool.holds(sandbox.container_id, sandbox.ifname):
            continue
        again = "restart ipamd" if facts.report else START
        if _is_alive(allocation):
            cause = f"its veth {allocation.veth} is gone, or was never finished"
            # A daemon keeps its own note of each veth, so only it may make one.
            fix = None if facts.report else partial(_rewire, facts, allocation)
            yield Finding(str(allocation), cause, f"{FIX}, or {again}" if fix else again, fix)
        else:
            cause = f"its sandbox is gone, and still holds {allocation.address}"
            yield Finding(str(allocation), cause, f"{again}, which frees the address")
    yield f"looked inside {len(facts.sandboxes) - unseen} of {len(facts.sandboxes)}"
    if unseen:
        yield f"the others' namespaces are not in {_NAMESPACES}"


def _pods(facts: Facts) -> Sequence[WiredPod]:
    """With their ENIs if an ipvlan link needs them, and they can be found out."""
    if any(pod.allocation.datapath == "ipvlan" for pod in facts.sandboxes):
        with contextlib.suppress(Unknown):
            return facts.node.pods
    return facts.sandboxes


def faults_inside(facts: Facts, pod: WiredPod) -> list[str] | None:
    """None if the pod's namespace cannot be found."""
    namespace = namespace_of(facts, pod)
    if namespace is None:
        return None
    with namespace:
        faults = list(wirer(pod).faults(facts.kernel, namespace, pod))
        link = kernel.snapshot(namespace.netlink).links.get(facts.kernel.links[pod.ifindex].peer)
    # The host's end is the routing check's.
    outside = (drift.missing(item, "", facts.kernel) for item in declared.for_pod(pod))
    known = {difference.cause for difference in outside if difference}
    if link and link.mtu != pod.allocation.mtu:
        faults.append(f"in the pod, {link.name} has MTU {link.mtu}, not {pod.allocation.mtu}")
    return [fault for fault in faults if fault not in known]


def namespace_of(facts: Facts, pod: WiredPod) -> PodNamespace | None:
    """A pod that was adopted, or whose record is lost, is found by the other end of its veth."""
    known = pod.allocation.netns
    for path in [known] if known else map(str, _NAMESPACES.glob("*")):
        with contextlib.suppress(BadNamespace):
            namespace = PodNamespace(path)
            if veth.ends(facts.kernel, kernel.snapshot(namespace.netlink), pod):
                return namespace
            namespace.close()
    return None


def _is_alive(allocation: Allocation) -> bool:
    with contextlib.suppress(BadNamespace), PodNamespace(allocation.netns) as namespace:
        return 0 != namespace.cookie == allocation.netns_cookie
    return False


def _mend(facts: Facts, pod: WiredPod) -> None:
    if namespace := namespace_of(facts, pod):
        with namespace:
            wirer(pod).mend(facts.netlink, facts.kernel, namespace, pod)


def _rewire(facts: Facts, allocation: Allocation) -> None:
    pod = facts.placed(allocation, 0, facts.attached)
    links = facts.kernel.links.values()
    unfinished = [link.ifindex for link in links if link.name == allocation.veth and not link.alias]
    wirer(pod).cut(facts.netlink, pod._replace(ifindex=min(unfinished, default=0)))
    with PodNamespace(allocation.netns) as namespace:
        wirer(pod).wire(facts.netlink, namespace, pod, not facts.settings.disable_pod_v6)
