"""What a pod's own namespace does to a connection: its links, its routes and its firewall."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

from pyroute2.netlink import NETLINK_NETFILTER

from ipamd.datapath.firewall import nft_listing
from ipamd.datapath.firewall.hooks import Firewall, Hook
from ipamd.datapath.firewall.host import Host
from ipamd.datapath.firewall.packet import Action, Flow, Packet, Result
from ipamd.datapath.nat import iptables, listing
from ipamd.datapath.netlink import kernel, lookup, queries
from ipamd.datapath.netlink.lookup import Unroutable
from ipamd.datapath.netlink.sockets import Netlink
from ipamd.datapath.routing.declared import WiredPod
from ipamd.diagnose.doctor import pods
from ipamd.diagnose.node_snapshot import NodeSnapshot
from ipamd.diagnose.trace.verdicts import Obstacle, drop, unknown

_OURS = "routed-eni"  # an ipvlan pod has tables of ours, which only choose between its links


def obstacles(
    node: NodeSnapshot, pod: WiredPod, protocol: int, flow: Flow, is_client: bool
) -> Iterator[Obstacle]:
    """`flow` is the connection as this pod sees it."""
    name, faults = pod.allocation, pods.faults_inside(node, pod)
    namespace = None if faults is None else node.namespace_of(pod)
    if namespace is None:
        yield unknown(f"the namespace of {name} cannot be found, so its inside was not examined")
        return
    for fault in faults or ():
        where = fault if is_client else f"{name}: {fault}"
        yield unknown(f"{where}, so large packets may be lost") if "MTU" in fault else drop(where)
    sent = flow if is_client else flow.reversed()
    with namespace, namespace.entered(), closing(Netlink(NETLINK_NETFILTER)) as netfilter:
        inside = queries.snapshot(namespace.netlink)
        way = lookup.route_get(namespace.netlink, inside, sent.source, sent.destination)
        if isinstance(way, Unroutable):
            yield drop(f"{name} cannot send to {sent.destination}: {way.reason}")
            return
        family, link = flow.source.version, inside.links.get(way.ifindex)
        if not (any(nft_listing.hooked_chains(netfilter)) or iptables.legacy_tables(family)):
            return
        host = Host(namespace.netlink, inside)
        firewall = Firewall(family, netfilter, host, listing.read(family), _is_ours)
        first = Packet.opening(protocol, flow, None if is_client else link)
        reply = first.following(link if is_client else None, is_reply=True)
        later = first.following(first.arrives_on, is_reply=False)
        for packet in (first, reply, later, first.later_reply(reply.arrives_on)):
            results = _follow(firewall, packet, link)
            odd = [
                r for r in results if r.action is not Action.ACCEPT or r.packet.translated != flow
            ]
            if not odd:
                continue
            rule = firewall.named(odd[0].rule) if odd[0].rule else "a rule"
            if all(each.action is Action.DROP for each in results):
                yield drop(f"inside {name}, {rule} drops it")
            else:
                yield unknown(f"the firewall inside {name} may drop or redirect it")


def _is_ours(table: str) -> bool:
    return table.startswith(_OURS)


def _follow(firewall: Firewall, packet: Packet, link: kernel.Link | None) -> list[Result]:
    if packet.arrives_on:
        return firewall.follow(packet, Hook.INGRESS, Hook.PREROUTING, Hook.INPUT)
    leaving = replace(packet, leaves_by=link)
    return firewall.follow(leaving, Hook.OUTPUT, Hook.POSTROUTING, Hook.EGRESS)
