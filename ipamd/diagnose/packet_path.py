"""Works out the path of a connection's first packet from a pod, and of the reply. Sends nothing."""

from dataclasses import dataclass, replace
from ipaddress import ip_address

from ipamd.datapath.nat import declared as nat
from ipamd.datapath.nat import evaluation
from ipamd.datapath.nat.evaluation import Packet, Verdict
from ipamd.datapath.nat.rules import Chain
from ipamd.datapath.netlink import kernel, lookup
from ipamd.datapath.netlink.kernel import Link
from ipamd.datapath.netlink.lookup import Routed, Unroutable
from ipamd.datapath.pods import ipvlan
from ipamd.datapath.routing.declared import WiredPod
from ipamd.diagnose.node_snapshot import NodeSnapshot, Unknown
from ipamd.errors import printable
from ipamd.model import Address, Eni

_BEFORE_ROUTING = (Chain("raw", "PREROUTING"), nat.MANGLE_PREROUTING, nat.PREROUTING)
_AFTER_ROUTING = (nat.FORWARD, nat.MANGLE_POSTROUTING, nat.POSTROUTING)
_INPUT = Chain("filter", "INPUT")


@dataclass(frozen=True)
class Leg:
    """One packet's pass through the node, in one direction."""

    arrives_on: Link | None  # None for a packet of the host's own
    mark: int = 0
    way: Routed | None = None
    leaves_by: Link | None = None  # None for a packet to the host itself
    dropped: str | None = None
    verdict: Verdict | None = None  # of the rule that drops or translates it
    undecided: tuple[str, ...] = ()  # rules that cannot be evaluated, such as those on a port
    connmark: int = 0  # after the pass


@dataclass(frozen=True)
class PacketPath:
    out: Leg
    eni: Eni | None = None
    source: Address | None = None  # as the destination sees it
    back: Leg | None = None
    dropped: str | None = None
    by_ipvlan: bool = False  # the pod's routes send the packet out, not the host's


def follow(node: NodeSnapshot, pod: WiredPod, address: Address, destination: Address) -> PacketPath:
    """`address` is the pod's address in the destination's family."""
    if path := _by_ipvlan(node, pod, address, destination):
        return path
    veth = node.kernel.links[pod.ifindex]
    out = _route(node, address, destination, veth, "NEW")
    if out.dropped or not out.way:  # no route: DNAT has changed the destination
        return PacketPath(out, dropped=out.dropped)
    link = out.leaves_by
    eni = next((eni for eni in node.attached_enis if link and eni.mac == link.mac), None)
    source = _source(node, out, address.version) or address
    if eni and (dropped := _dropped_by_vpc(node, eni, source, destination)):
        return PacketPath(out, eni, source, dropped=dropped)
    later = _route(node, address, destination, veth, "ESTABLISHED", out.connmark)
    if eni and source != address and later.leaves_by and later.leaves_by != link:
        dropped = f"the VPC drops the packets after the first: they leave by {later.leaves_by.name}"
        return PacketPath(out, eni, source, dropped=dropped)
    # conntrack has undone SNAT by the time that the reply is routed.
    by_ipvlan = eni and pod.uplink_of(source)  # ipvlan takes the reply before the host sees it
    back = _route(node, destination, address, veth if by_ipvlan else link, "ESTABLISHED")
    dropped = back.dropped
    if not dropped and back.leaves_by != veth:
        receiver = back.leaves_by.name if back.leaves_by else "the host itself"
        dropped = f"{_deciding_rule(back)} sends it to {receiver}, not to the pod's {veth.name}"
    return PacketPath(out, eni, source, back, dropped and f"the reply is lost: {dropped}")


def _by_ipvlan(
    node: NodeSnapshot, pod: WiredPod, address: Address, destination: Address
) -> PacketPath | None:
    """None if the pod's routes send the packet to the host."""
    if not (uplink := pod.uplink_of(address)):
        return None
    eni, parent = uplink.eni, uplink.parent
    namespace = node.namespace_of(pod)
    if namespace is None:
        cause = "its namespace, whose routes choose between ipvlan and the host, cannot be found"
        raise Unknown(
            f"{printable(pod.allocation)}: {cause}", "run this where /var/run/netns has it"
        )
    with namespace:
        inside = kernel.snapshot(namespace.netlink)
        link = ipvlan.links_of(inside.links.values(), pod.allocation).get(uplink.addresses[0])
        way = lookup.route_get(namespace.netlink, inside, address, destination)
        if isinstance(way, Unroutable):
            return PacketPath(Leg(link), dropped=f"the pod drops it: {way.reason}", by_ipvlan=True)
        if link is None or way.ifindex != link.ifindex:
            return None
        way_back = lookup.route_get(namespace.netlink, inside, destination, address, link.ifindex)
    path = PacketPath(Leg(link, way=way, leaves_by=parent), eni, address, by_ipvlan=True)
    if not parent.up:
        return replace(path, dropped=f"link {parent.name} is down")
    # A packet to another pod of this node comes back from the VPC, or ipvlan delivers it directly.
    on_this_node = {*node.pod_addresses, *(e.address for e in node.attached_enis)}
    if destination not in on_this_node:
        path = replace(path, dropped=_dropped_by_vpc(node, eni, address, destination))
    elif (owner := node.eni_of(destination)) and not _uses_ipvlan(node, destination):
        entrance = node.kernel.link_with_mac(owner.mac)
        path = replace(path, dropped=_route(node, address, destination, entrance, "NEW").dropped)
        if not path.dropped:
            target = (
                p.ifindex for p in node.declared.pods if destination in p.allocation.addresses
            )
            sender = node.kernel.links.get(next(target, 0))
            back = _route(node, destination, address, sender, "ESTABLISHED")
            lost = back.dropped and f"the reply is lost: {back.dropped}"
            return replace(path, back=back, dropped=lost)
    if path.dropped:
        return path
    if isinstance(way_back, Unroutable):
        return replace(path, dropped=f"the reply is lost: the pod drops it: {way_back.reason}")
    return replace(path, back=Leg(parent, way=way_back, leaves_by=link))


def _uses_ipvlan(node: NodeSnapshot, address: Address) -> bool:
    return any(pod.uplink_of(address) for pod in node.declared.pods)


def _route(
    node: NodeSnapshot,
    source: Address,
    destination: Address,
    link: Link | None,
    state: str,
    connmark: int = 0,
) -> Leg:
    if link and not link.up:
        return Leg(link, dropped=f"link {link.name} is down")
    to_host = destination.is_loopback or destination in (a.address for a in node.kernel.addresses)
    arrives_on = link.name if link else ""
    packet = Packet(source, destination, arrives_on, to_host, state, connmark=connmark)
    for chain in _BEFORE_ROUTING if link else ():
        if chain.table != "nat" or state == "NEW":
            packet, verdict = evaluation.follow(node.rulesets(source.version), chain, packet)
            if verdict:
                return _ended(Leg(link, packet.mark), packet, verdict)

    ifindex = link.ifindex if link else 0
    way = lookup.route_get(node.netlink, node.kernel, source, destination, ifindex, packet.mark)
    if isinstance(way, Unroutable):
        at = f" on {link.name}" if link else ""
        by = f" (see `ip rule` at priority {way.rule.priority})" if way.rule else ""
        return Leg(link, packet.mark, dropped=f"the kernel drops it{at}: {way.reason}{by}")
    onward = None if way.local else node.kernel.links.get(way.ifindex)
    leg = Leg(link, packet.mark, way, onward)
    if link is None:
        return leg

    packet = replace(packet, leaves_by=onward.name if onward else "")
    for chain in _AFTER_ROUTING if onward else [_INPUT]:
        if chain.table != "nat" or state == "NEW":
            packet, verdict = evaluation.follow(node.rulesets(source.version), chain, packet)
            if verdict:
                return _ended(leg, packet, verdict)
    return replace(leg, undecided=packet.undecided, connmark=packet.connmark)


def _ended(leg: Leg, packet: Packet, verdict: Verdict) -> Leg:
    dropped = f"{verdict} drops it" if verdict.target in ("DROP", "REJECT") else None
    return replace(
        leg, dropped=dropped, verdict=verdict, undecided=packet.undecided, connmark=packet.connmark
    )


def _source(node: NodeSnapshot, leg: Leg, family: int) -> Address | None:
    """The source address after SNAT or masquerading, or None if it is unchanged."""
    if leg.verdict is None or leg.leaves_by is None:
        return None
    if to := leg.verdict.to:
        # Ports follow an IPv4 address after a colon, and an IPv6 one after a bracket.
        first = to.lstrip("[").partition(":" if family == 4 else "]")[0].partition("-")[0]
        return ip_address(first) if first else None
    own = (
        address
        for ifindex, address, _ in node.kernel.addresses
        if ifindex == leg.leaves_by.ifindex and address.version == family
        if not address.is_link_local
    )
    instance = node.instance
    return min(own, key=int, default=instance.address if family == 4 else instance.address6)


def _dropped_by_vpc(
    node: NodeSnapshot, eni: Eni, source: Address, destination: Address
) -> str | None:
    owner = node.eni_of(source)
    if owner != eni:
        whose = f"{owner.id} holds" if owner else "no ENI of this node holds"
        return f"the VPC drops it: it leaves by {eni.id}, and {whose} its source {source}"
    target = node.eni_of(destination)
    if target in node.declared.enis:
        if pod := node.pod_addresses.get(destination):
            return f"it leaves by {eni.id}, although {pod} is on this node"
        return f"this node holds {destination}, and no pod has it"
    if not (
        node.settings.external_snat
        or source.version == 6
        or source == node.instance.address
        or any(destination in cidr for cidr in node.declared.excluded_from_snat)
    ):
        return (
            f"it leaves the VPC from {source}, without SNAT to the node's address, "
            "and an internet gateway drops it"
        )
    return None


def _deciding_rule(leg: Leg) -> str:
    return str(leg.way.rule) if leg.way and leg.way.rule else "the kernel"
