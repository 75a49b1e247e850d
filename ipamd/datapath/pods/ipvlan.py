"""Connects a pod with an ipvlan link on its ENI for VPC traffic, and a veth pair for the rest.

The pair is wired as in `veth`, and has the pod's addresses too. So a pod that loses its ipvlan
link, or a route on that link, keeps all its traffic.
"""

import contextlib
import errno
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace

from ipamd.datapath import sysctl
from ipamd.datapath.family import Ip
from ipamd.datapath.namespace import PodNamespace, scratch
from ipamd.datapath.netlink import nsids, queries, requests
from ipamd.datapath.netlink.kernel import MAIN_TABLE, Link, Snapshot
from ipamd.datapath.netlink.sockets import Netlink
from ipamd.datapath.pods import ipvlan_declared, ipvlan_marks, naming, veth, veth_declared
from ipamd.datapath.pods.ipvlan_declared import MARK_PRIORITY, PodLinks
from ipamd.datapath.pods.veth import PENDING_DELETION, Ends, Interface
from ipamd.datapath.routing import declared
from ipamd.datapath.routing.declared import Uplink, WiredPod
from ipamd.datapath.routing.items import Sysctl
from ipamd.errors import AddressClaimed, BadNamespace, KernelError
from ipamd.model import V4_EGRESS, V6_EGRESS, Allocation, Sandbox

_GONE = (errno.ENODEV, errno.ENOENT, errno.ESRCH, errno.EADDRNOTAVAIL)
_NAMESPACE_GONE = (*_GONE, errno.EINVAL)


def lacking(families: tuple[int, ...]) -> str | None:
    """Tests ipvlan in a temporary namespace. Returns what the kernel lacks, or None."""
    with scratch() as namespace:
        netlink = namespace.netlink
        macs = {"mac": bytes([2] * 6), "peer_mac": bytes([6] * 6)}
        pair = requests.add_veth(
            name="a", peer_name="b", peer_netns=namespace.file, mtu=1500, **macs
        )
        netlink.change("create a veth", [pair])
        parent = netlink.ifindex("a")
        link = requests.add_ipvlan(name="c", parent=parent, netns=namespace.file, mtu=1500)
        if refusals := netlink.attempt([link]):
            return f"ipvlan ({refusals[0].text})"
        links = PodLinks(parent, netlink.ifindex("c"))
        try:
            for family in families:
                address = (V4_EGRESS if family == 4 else V6_EGRESS)[1]
                ipvlan_marks.install(namespace, "c", address, links)
        except KernelError as error:
            return f"nftables with ct, fib and dup ({error.cause})"
    return None


def wire(host: Netlink, namespace: PodNamespace, pod: WiredPod, keep_ipv6: bool) -> Ends:
    """Like `veth.wire`. If the ENI has no link yet, `follow` adds the ipvlan link later."""
    try:
        with veth.joined(host, namespace, pod, keep_ipv6) as pair:
            for item in declared.for_handing_over(pod._replace(ifindex=pair.host_ifindex)):
                if isinstance(item, Sysctl):
                    sysctl.write(*item)
                else:
                    host.change(f"give {pod.allocation.veth} an address", [item.add()])
            for uplink in pod.uplinks:
                _attach(host, namespace, pod.allocation, uplink)
    except BaseException:
        _disconnect(namespace, pod.allocation)
        raise
    return pair


def interfaces(pod: WiredPod, pair: Ends) -> list[Interface]:
    """The ipvlan link has the name that the runtime asked for, and its ENI's MAC."""
    host_end, main = veth.interfaces(pod, pair)
    pod_end = Interface(naming.pod_end(pod.allocation), pair.pod_mac, in_pod=True)
    return [host_end, main._replace(mac=pod.uplinks[0].eni.mac if pod.uplinks else ""), pod_end]


def cut(host: Netlink, pod: WiredPod) -> None:
    """Stops the pod's traffic now, and frees its addresses on the ENI."""
    detach(host, pod.allocation)
    veth.cut(host, pod)


def detach(host: Netlink, allocation: Allocation) -> None:
    """Disconnects the pod from its ENIs, even if the path of its namespace is no longer valid."""
    unusable = contextlib.suppress(BadNamespace, queries.TooLarge)
    with unusable, PodNamespace.of(allocation) as namespace:
        if _disconnect(namespace, allocation):
            return
    # From outside its namespace, a link can only be deleted, which is much slower.
    for nsid in nsids.listed(host):
        if links := links_of(nsids.ipvlans_in(host, nsid), allocation).values():
            deletions = [requests.delete_link(index=link.ifindex, nsid=nsid) for link in links]
            host.change(f"take {allocation} off its ENI", deletions, tolerate=_NAMESPACE_GONE)
            return


def remove_strays(host: Netlink, known: Container[Sandbox]) -> list[Allocation]:
    """Deletes the links of unknown sandboxes, so that new pods can use their addresses."""
    strays = []
    for nsid in nsids.listed(host):
        for link in nsids.ipvlans_in(host, nsid):
            named, parent = naming.from_alias(link.alias, ""), queries.link_at(host, link.peer)
            if named and named.sandbox not in known and parent and parent.mac == link.mac:
                deletion = requests.delete_link(index=link.ifindex, nsid=nsid)
                host.change(f"take {named} off its ENI", [deletion], tolerate=_NAMESPACE_GONE)
                strays.append(named)
    return strays


def delete_pending(host: Netlink) -> None:
    deletions = [requests.delete_links(group=PENDING_DELETION, nsid=n) for n in nsids.listed(host)]
    host.change("delete unused ipvlan links", deletions, tolerate=_NAMESPACE_GONE)
    veth.delete_pending(host)


def faults(found: Snapshot, namespace: PodNamespace, pod: WiredPod) -> Iterator[str]:
    """Describes each fault of one pod, on the host and inside it."""
    yield from veth.faults(found, namespace, pod)
    inside = queries.snapshot(namespace.netlink, pod.families)
    if veth.ends(found, inside, pod):
        for uplink in pod.uplinks:
            for fault in _faults_of(uplink, namespace, inside, pod, found.links[pod.ifindex].peer):
                yield f"in the pod, {fault}"


def repair(host: Netlink, found: Snapshot, namespace: PodNamespace, pod: WiredPod) -> None:
    """Repairs the inside of the pod without replacing its links, so its connections stay open."""
    veth.repair(host, found, namespace, pod)
    follow(host, namespace, pod)
    links = links_of(queries.snapshot(namespace.netlink, ()).links.values(), pod.allocation)
    for uplink in pod.uplinks:
        if link := links.get(first := uplink.addresses[0]):
            veth.restore_name(namespace, link, naming.ipvlan_name(pod.allocation, first))
            _configure(namespace, pod.allocation, uplink, link.ifindex)


def follow(host: Netlink, namespace: PodNamespace, pod: WiredPod) -> str | None:
    """Updates the pod for its ENIs and the VPC's CIDRs. Returns what it repaired."""
    allocation, inside = pod.allocation, queries.snapshot(namespace.netlink, pod.families)
    pair = namespace.netlink.ifindex(naming.pod_end(allocation))
    if not (pod.uplinks and pair and inside.links[pair].up):
        return None
    links = links_of(inside.links.values(), allocation)
    parents = {uplink.addresses[0]: uplink.parent.ifindex for uplink in pod.uplinks}
    if parents != {address: link.peer for address, link in links.items()}:
        _disconnect(namespace, allocation)
        try:
            for uplink in pod.uplinks:
                _attach(host, namespace, allocation, uplink)
        except BaseException:
            _disconnect(namespace, allocation)  # or the next attempt would skip this pod
            raise
        return "an ipvlan link was missing, or on another ENI"
    changes, repaired = [], None
    for uplink in pod.uplinks:
        link = links[uplink.addresses[0]]
        if link.up:
            changes += _route_changes(inside, allocation, uplink, PodLinks(pair, link.ifindex))
        # Whenever an ENI's MTU is set, the kernel copies it to the ENI's ipvlan links.
        if allocation.mtu != link.mtu == uplink.parent.mtu:
            changes.append(requests.set_link(None, index=link.ifindex, mtu=allocation.mtu))
            repaired = f"its ipvlan link had MTU {link.mtu}, not {allocation.mtu}"
    namespace.netlink.change("update the pod's routes and MTU", changes)
    return repaired


def links_of(links: Iterable[Link], allocation: Allocation) -> dict[Ip, Link]:
    """Finds the sandbox's ipvlan links in `links`. The key is each link's first address."""
    return {
        named.address: link
        for link in links
        if link.group != PENDING_DELETION and (named := naming.from_alias(link.alias, ""))
        if named.sandbox == allocation.sandbox and named.address in allocation.addresses
    }


def _faults_of(
    uplink: Uplink, namespace: PodNamespace, inside: Snapshot, pod: WiredPod, pair: int
) -> Iterator[str]:
    allocation, first = pod.allocation, uplink.addresses[0]
    link = links_of(inside.links.values(), allocation).get(first)
    name, ifname = naming.ipvlan_name(allocation, first), allocation.sandbox.ifname
    if link is None or link.peer != uplink.parent.ifindex:
        yield f"no ipvlan link {name} is on {uplink.eni.id}"
        return
    if not link.up or link.name != name:
        yield f"{name} is down or renamed"
    if link.mtu != allocation.mtu:
        yield f"{name} has MTU {link.mtu}, not {allocation.mtu}"
    links = PodLinks(pair, link.ifindex)
    neighbours = queries.neighbours(namespace.netlink, pod.families)
    present = {*inside.addresses, *inside.routes, *inside.rules, *neighbours}
    for expected in ipvlan_declared.inside_pod(allocation, uplink, links):
        if expected not in present:
            yield f"{expected} is missing"
    with namespace.entered():
        settings = [(s, sysctl.read(s.name)) for s in ipvlan_declared.sysctls(allocation, uplink)]
    for (key, value), actual in settings:
        if actual not in (value, None):
            yield f"{key.replace('/', '.')} is {actual}, not {value}"
    for address in uplink.addresses:
        if not ipvlan_marks.is_installed(namespace, ifname, address, links):
            table = ipvlan_marks.table_name(ifname)
            yield f"the IPv{address.version} nftables table {table} is gone or changed"


def _route_changes(
    inside: Snapshot, allocation: Allocation, uplink: Uplink, links: PodLinks
) -> list[bytes]:
    wanted = list(ipvlan_declared.direct_routes(allocation, uplink, links))
    tables = (MAIN_TABLE, veth_declared.table_of(allocation, links.veth))
    ours = {
        route
        for route in inside.routes
        if route.table in tables and route.metric == links.metric and route.ifindex in links
        if any(route.family == address.version for address in uplink.addresses)
    }
    stale = [route.delete() for route in ours.difference(wanted)]
    return stale + [route.add() for route in wanted if route not in ours]


def _attach(host: Netlink, namespace: PodNamespace, allocation: Allocation, uplink: Uplink) -> None:
    inside, first = namespace.netlink, uplink.addresses[0]
    name = naming.ipvlan_name(allocation, first)
    if queries.link_named(inside, name):
        veth.delete_pending(inside)  # a link that is pending deletion may still hold the name
        if queries.link_named(inside, name):
            raise veth.name_taken(name)
    # The kernel refuses a name that exists on the host, although the link is created in the pod.
    made = naming.spare_name("new", allocation.sandbox) if queries.link_named(host, name) else name
    parent, mtu = uplink.parent.ifindex, allocation.mtu
    creation = requests.add_ipvlan(name=made, parent=parent, netns=namespace.file, mtu=mtu)
    host.change(f"create an ipvlan link on {uplink.eni.id}", [creation])
    ifindex = inside.ifindex(made)
    # Set the alias before any address, so that `detach` finds every link that has an address.
    alias = naming.alias(replace(allocation, address=first, second=None))
    renaming = [requests.set_link(None, index=ifindex, alias=alias)]
    renaming.append(requests.set_link(None, index=ifindex, name=name))
    inside.change(f"name {name}", renaming)
    _configure(namespace, allocation, uplink, ifindex)


def _configure(
    namespace: PodNamespace, allocation: Allocation, uplink: Uplink, ifindex: int
) -> None:
    inside = namespace.netlink
    links = PodLinks(inside.ifindex(naming.pod_end(allocation)), ifindex)
    with namespace.entered():
        for setting in ipvlan_declared.sysctls(allocation, uplink):
            sysctl.write(*setting)
    for address in uplink.addresses:
        ipvlan_marks.install(namespace, allocation.sandbox.ifname, address, links)
    changes = [requests.set_link(True, index=ifindex, mtu=allocation.mtu)]
    changes += [item.add() for item in ipvlan_declared.inside_pod(allocation, uplink, links)]
    try:
        inside.change(f"put {uplink.addresses[0]} on the ENI", changes, tolerate=[errno.EEXIST])
    except KernelError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        raise AddressClaimed(
            f"another ipvlan link on {uplink.eni.id} has {' or '.join(map(str, uplink.addresses))}",
            "find the pod with CAP_NET_ADMIN that took it, with `ip -all netns exec ip address`, "
            "and delete it; meanwhile a new ADD gets another address",
            error.errno,
        ) from None


def _disconnect(namespace: PodNamespace, allocation: Allocation) -> bool:
    """Undoes `_attach`, but does not delete the links yet. False if none is in this namespace."""
    inside = queries.snapshot(namespace.netlink)
    indexes = [link.ifindex for link in links_of(inside.links.values(), allocation).values()]
    # No other link on the ENI can use a link's addresses, even while that link is down.
    changes = [own.delete() for own in inside.addresses if own.ifindex in indexes]
    changes += [requests.set_link(False, index=index, group=PENDING_DELETION) for index in indexes]
    for rule in inside.rules:
        if rule.priority == MARK_PRIORITY and rule.source.network_address in allocation.addresses:
            changes.append(rule.delete())
    namespace.netlink.change(f"take {allocation} off its ENI", changes, tolerate=_GONE)
    for address in allocation.vpc_addresses if changes else ():
        ipvlan_marks.remove(namespace, allocation.sandbox.ifname, address.version)
    return bool(indexes)
