"""Connects a pod with a veth pair. Also disconnects, renames, checks and repairs the pair."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

from ipamd.datapath import sysctl
from ipamd.datapath.family import Ip, only
from ipamd.datapath.namespace import PodNamespace, scratch
from ipamd.datapath.netlink import kernel, queries, requests
from ipamd.datapath.netlink.kernel import Link, Route, Rule, Snapshot
from ipamd.datapath.netlink.sockets import Netlink
from ipamd.datapath.pods import naming, veth_declared
from ipamd.datapath.routing import declared, drift, items
from ipamd.datapath.routing.declared import WiredPod
from ipamd.errors import BadNamespace, KernelError
from ipamd.model import Allocation

# The kernel takes tens of ms to delete a link. So `cut` only sets the veth down and puts it in this
# link group ("dead" in ASCII). Later, one request deletes the whole group.
PENDING_DELETION = 0x64656164

GONE = (errno.ENODEV, errno.ENOENT, errno.ESRCH)
_MIN_IPV6_MTU = 1280


class Ends(NamedTuple):
    host_ifindex: int
    host_mac: str
    pod_mac: str


class Interface(NamedTuple):
    """One link of a sandbox, as it is reported to the container runtime."""

    name: str
    mac: str
    in_pod: bool
    addresses: tuple[Ip, ...] = ()


def wire(host: Netlink, namespace: PodNamespace, pod: WiredPod, keep_ipv6: bool) -> Ends:
    """After a failure, only a link that is down remains. `delete_pending` deletes it."""
    with joined(host, namespace, pod, keep_ipv6) as pair:
        return pair


def try_out() -> None:
    """Does in a temporary namespace what `wire` needs rights and a kernel module for."""
    with scratch() as namespace:
        macs = {"mac": _random_mac(), "peer_mac": _random_mac()}
        pair = requests.add_veth(
            name="a", peer_name="b", peer_netns=namespace.file, mtu=1500, **macs
        )
        namespace.netlink.change("create a veth", [pair])
        with namespace.entered():
            sysctl.write(*items.forwards("a"))


def interfaces(pod: WiredPod, pair: Ends) -> list[Interface]:
    allocation = pod.allocation
    return [
        Interface(allocation.veth, pair.host_mac, in_pod=False),
        Interface(allocation.sandbox.ifname, pair.pod_mac, True, allocation.vpc_addresses),
    ]


@contextmanager
def joined(
    host: Netlink, namespace: PodNamespace, pod: WiredPod, keep_ipv6: bool
) -> Iterator[Ends]:
    """Sets the veth's alias after the `with` block, so an alias means that wiring is complete."""
    allocation = pod.allocation
    ipv6 = next((address for address in allocation.addresses if address.version == 6), None)
    if ipv6 and allocation.mtu < _MIN_IPV6_MTU:
        raise KernelError(
            f"an MTU of {allocation.mtu} is too small for IPv6",
            f"set the network configuration's mtu to {_MIN_IPV6_MTU} or more",
        )
    host_mac, pod_mac = _random_mac(), _random_mac()
    _create(host, namespace, allocation, host_mac, pod_mac)
    pod = pod._replace(ifindex=host.ifindex(allocation.veth))
    try:
        outside = [requests.set_link(True, index=pod.ifindex)]
        if ipv6:
            _turn_ipv6_on(namespace, allocation)
            outside.append(declared.gateway_address(pod).add())
        else:
            _turn_ipv6_off(namespace, allocation, keep_ipv6)
        ifindex = namespace.netlink.ifindex(naming.pod_end(allocation))
        inside = [requests.set_link(True, index=ifindex)]
        for item in veth_declared.items(allocation, ifindex, host_mac.hex(":")):
            # The routes are appended, so that they do not replace another plugin's routes.
            inside.append(item.append() if isinstance(item, Route) else item.add())
        host.change(f"set {allocation.veth} up", outside)
        namespace.netlink.change("configure the pod's interface", inside)
        routing = [route.add() for route in declared.pod_routes(pod)]
        routing += [rule.add() for rule in declared.pod_rules(pod)]
        host.change(f"route to {allocation.address}", routing, tolerate=[errno.EEXIST])
        yield Ends(pod.ifindex, host_mac.hex(":"), pod_mac.hex(":"))
        label(host, pod)
    except BaseException:
        cut(host, pod)
        raise


def label(host: Netlink, pod: WiredPod) -> None:
    request = requests.set_link(None, index=pod.ifindex, alias=naming.alias(pod.allocation))
    host.change(f"set the alias of {pod.allocation.veth}", [request])


def cut(host: Netlink, pod: WiredPod) -> None:
    """Stops the pod's traffic now. The kernel deletes its routes when the link goes down."""
    rules = declared.pod_rules(pod)
    for address in pod.allocation.vpc_addresses:
        if pod.eni_of(address) is None and not pod.allocation.branch:
            # The address may still have a rule for its former ENI. Table 0 matches any table.
            rules.append(Rule.coming_from(only(address), declared.FROM_POD, 0))
    changes = [rule.delete() for rule in rules]
    if pod.ifindex:
        changes.insert(0, requests.set_link(False, index=pod.ifindex, group=PENDING_DELETION))
    host.change(f"disconnect {pod.allocation.veth}", changes, tolerate=GONE)
    if not veth_declared.is_first(pod.allocation):
        _remove_source_rules(pod.allocation)


def _remove_source_rules(allocation: Allocation) -> None:
    """The pod may keep running without this interface. Table 0 matches any table."""
    position = allocation.sandbox.position
    deletions = [veth_declared.source_rule(a, 0, position).delete() for a in allocation.addresses]
    with suppress(BadNamespace), PodNamespace.of(allocation) as namespace:
        namespace.netlink.change("delete the pod's rules", deletions, tolerate=GONE)


def delete_pending(host: Netlink) -> None:
    deletion = requests.delete_links(group=PENDING_DELETION)
    host.change("delete unused veths", [deletion], tolerate=GONE)


def rename(host: Netlink, pod: WiredPod, name: str) -> None:
    """Before Linux 6.2 a link must be down to be renamed, and so loses its routes."""
    renamed = pod._replace(allocation=replace(pod.allocation, veth=name))
    # A rule that names the link must be there for the new name before the link gets that name.
    old, new = set(declared.pod_rules(pod)), set(declared.pod_rules(renamed))
    if old != new:
        host.change(f"route from {name}", [rule.add() for rule in new - old], [errno.EEXIST])
    renaming = requests.set_link(None, index=pod.ifindex, name=name)
    if any(refusal.errno not in GONE for refusal in host.attempt([renaming])):
        down, up = (requests.set_link(state, index=pod.ifindex) for state in (False, True))
        changes = [down, renaming, up, *(route.add() for route in declared.pod_routes(pod))]
        if 6 in pod.families:
            changes.append(declared.gateway_address(pod).add())
        host.change(f"rename {pod.allocation.veth}", changes, tolerate=GONE)
    if old != new:
        host.change("delete unused rules", [rule.delete() for rule in old - new], tolerate=GONE)


def ends(found: Snapshot, inside: Snapshot, pod: WiredPod) -> Ends | None:
    """The pod's veth pair, if one end is on the host and the other in that namespace."""
    host_end = found.links.get(pod.ifindex)
    pod_end = inside.links.get(host_end.peer) if host_end else None
    if host_end is None or pod_end is None or pod_end.peer != host_end.ifindex:
        return None
    return Ends(host_end.ifindex, host_end.mac, pod_end.mac)


def faults(found: Snapshot, namespace: PodNamespace, pod: WiredPod) -> Iterator[str]:
    """Describes each fault of one pod, on the host and inside it."""
    inside = queries.snapshot(namespace.netlink, pod.families)
    pair = ends(found, inside, pod)
    if pair is None:
        yield f"no veth joins {pod.allocation.veth} to the pod's namespace"
        return
    for item in declared.for_pod(pod):
        if difference := drift.missing(item, "", found):
            yield difference.cause
    link, name = inside.links[found.links[pod.ifindex].peer], naming.pod_end(pod.allocation)
    if not link.up or link.name != name:
        yield f"in the pod, {name} is down or renamed"
    neighbours = queries.neighbours(namespace.netlink, pod.families)
    # A chained plugin may have moved the main table's routes to another table or metric.
    moved = {_in_main(route) for route in inside.routes}
    present = {*inside.addresses, *inside.routes, *inside.rules, *neighbours}
    for expected in veth_declared.items(pod.allocation, link.ifindex, pair.host_mac):
        if isinstance(expected, Route) and expected.table == kernel.MAIN_TABLE:
            if _in_main(expected) not in moved:
                yield f"in the pod, {expected} is missing"
        elif expected not in present:
            yield f"in the pod, {expected} is missing"


def repair(host: Netlink, found: Snapshot, namespace: PodNamespace, pod: WiredPod) -> None:
    """Repairs the inside of the pod without replacing its link, so its connections stay open."""
    allocation, host_end = pod.allocation, found.links[pod.ifindex]
    ifindex, name = host_end.peer, naming.pod_end(allocation)
    inside = queries.snapshot(namespace.netlink)
    restore_name(namespace, inside.links[ifindex], name)
    wanted = list(veth_declared.items(allocation, ifindex, host_end.mac))
    changes = [requests.set_link(True, index=ifindex, mtu=allocation.mtu)]
    changes += [item.add() for item in wanted]
    if not veth_declared.is_first(allocation):  # its default route must not compete with eth0's
        defaults = (r for r in inside.routes if r.is_default and r.table == kernel.MAIN_TABLE)
        changes += [r.delete() for r in defaults if r.ifindex == ifindex and r not in wanted]
    namespace.netlink.change(f"configure {name} in the pod", changes, [errno.EEXIST, *GONE])


def restore_name(namespace: PodNamespace, link: Link, name: str) -> None:
    if link.name != name:
        down = requests.set_link(False, index=link.ifindex)
        renaming = requests.set_link(None, index=link.ifindex, name=name)
        namespace.netlink.change(f"rename {link.name} in the pod", [down, renaming])


def name_taken(ifname: str) -> KernelError:
    return KernelError(
        f"the pod already has an interface named {ifname}",
        "DEL the sandbox that made it, or set CNI_IFNAME to another name",
    )


def _in_main(route: Route) -> Route:
    return route._replace(table=kernel.MAIN_TABLE, metric=0)


def _turn_ipv6_on(namespace: PodNamespace, allocation: Allocation) -> None:
    # The host's end gets fe80::1 from us, so the kernel need not make a link-local address.
    sysctl.write(f"net/ipv6/conf/{allocation.veth}/addr_gen_mode", "1")
    for setting in items.ipv6_on(allocation.veth):
        sysctl.write(*setting)
    with namespace.entered():  # some runtimes make a namespace with IPv6 off
        sysctl.write(f"net/ipv6/conf/{naming.pod_end(allocation)}/disable_ipv6", "0")


def _turn_ipv6_off(namespace: PodNamespace, allocation: Allocation, keep_inside: bool) -> None:
    # Otherwise the pod could send the host router advertisements.
    sysctl.write(f"net/ipv6/conf/{allocation.veth}/disable_ipv6", "1")
    if not keep_inside:
        with namespace.entered():
            sysctl.write("net/ipv6/conf/all/disable_ipv6", "1")


def _create(
    host: Netlink, namespace: PodNamespace, allocation: Allocation, mac: bytes, pod_mac: bytes
) -> None:
    ifname = naming.pod_end(allocation)
    request = requests.add_veth(
        name=allocation.veth,
        mac=mac,
        peer_name=ifname,
        peer_mac=pod_mac,
        peer_netns=namespace.file,
        mtu=allocation.mtu,
    )
    if not host.attempt([request]):
        return
    # A link that is pending deletion may still hold one of the names.
    delete_pending(host)
    delete_pending(namespace.netlink)
    try:
        host.change(f"create {allocation.veth}", [request])
    except KernelError as error:
        if error.errno != errno.EEXIST:
            raise
        if namespace.netlink.ifindex(ifname):
            raise name_taken(allocation.sandbox.ifname) from None
        raise KernelError(
            f"the host already has a link named {allocation.veth}, which is no sandbox's",
            f"if nothing uses it, run `ip link delete {allocation.veth}`",
        ) from None


def _random_mac() -> bytes:
    mac = os.urandom(6)
    return bytes([mac[0] & 0xFC | 0x02]) + mac[1:]  # unicast, locally administered
