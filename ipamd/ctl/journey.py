"""The way of a new connection's first packet from a pod, and of the reply, without sending one."""

from dataclasses import dataclass, replace
from ipaddress import ip_address

from ipamd.ctl.doctor.pods import namespace_of
from ipamd.ctl.facts import Facts, Unknown
from ipamd.ctl.output import plain
from ipamd.datapath.nat import declared as nat
from ipamd.datapath.nat import evaluation
from ipamd.datapath.nat.evaluation import Packet, Verdict
from ipamd.datapath.nat.rules import Chain
from ipamd.datapath.netlink import kernel, lookup
from ipamd.datapath.netlink.kernel import Link
from ipamd.datapath.netlink.lookup import NoWay, Way
from ipamd.datapath.pods import ipvlan
from ipamd.datapath.routing.declared import WiredPod
from ipamd.model import Address, Eni

_BEFORE_ROUTING = (Chain("raw", "PREROUTING"), nat.MANGLE_PREROUTING, nat.PREROUTING)
_AFTER_ROUTING = (nat.FORWARD, nat.MANGLE_POSTROUTING, nat.POSTROUTING)
_INPUT = Chain("filter", "INPUT")


@dataclass(frozen=True)
class Leg:
    """One crossing of the node."""

    arrives_on: Link | None  # None for a packet of the host's own
    mark: int = 0
    way: Way | None = None
    leaves_by: Link | None = None  # None for a packet to the host itself
    dropped: str | None = None
    verdict: Verdict | None = None  # of the rule that drops or translates it
    undecided: tuple[str, ...] = ()


@dataclass(frozen=True)
class Journey:
    out: Leg
    eni: Eni | None = None
    source: Address | None = None  # as the destination sees it
    back: Leg | None = None
    dropped: str | None = None
    by_ipvlan: bool = False  # if so, the way out is by the pod's own routes, not the host's


def follow(facts: Facts, pod: WiredPod, address: Address, destination: Address) -> Journey:
    """From one of the pod's addresses, which is of the destination's family."""
    if journey := _by_ipvlan(facts, pod, address, destination):
        return journey
    veth = facts.kernel.links[pod.ifindex]
    out = _cross(facts, address, destination, veth, "NEW")
    if out.dropped or not out.way:  # without a way, DNAT has chosen another destination
        return Journey(out, dropped=out.dropped)
    link = out.leaves_by
    eni = next((eni for eni in facts.attached if link and eni.mac == link.mac), None)
    source = _source(facts, out, address.version) or address
    if eni and (dropped := _dropped_by_vpc(facts, eni, source, destination)):
        return Journey(out, eni, source, dropped=dropped)
    # conntrack has undone SNAT by the time that the reply is routed.
    handed_over = eni and pod.uplink_of(source)  # ipvlan takes it from the ENI first
    back = _cross(facts, destination, address, veth if handed_over else link, "ESTABLISHED")
    dropped = back.dropped
    if not dropped and back.leaves_by != veth:
        taker = back.leaves_by.name if back.leaves_by else "the host itself"
        dropped = f"{_chooser(back)} sends it to {taker}, not to the pod's {veth.name}"
    return Journey(out, eni, source, back, dropped and f"the reply is lost: {dropped}")


def _by_ipvlan(
    facts: Facts, pod: WiredPod, address: Address, destination: Address
) -> Journey | None:
    """None if the pod's routes send the packet to the host."""
    if not (uplink := pod.uplink_of(address)):
        return None
    eni, wire = uplink.eni, uplink.parent
    namespace = namespace_of(facts, pod)
    if namespace is None:
        cause = "its namespace, whose routes choose between ipvlan and the host, cannot be found"
        raise Unknown(f"{plain(pod.allocation)}: {cause}", "run this where /var/run/netns has it")
    with namespace:
        inside = kernel.snapshot(namespace.netlink)
        link = ipvlan.links_of(inside.links.values(), pod.allocation).get(uplink.addresses[0])
        way = lookup.way(namespace.netlink, inside, address, destination)
        if isinstance(way, NoWay):
            return Journey(Leg(link), dropped=f"the pod drops it: {way.reason}", by_ipvlan=True)
        if link is None or way.ifindex != link.ifindex:
            return None
        way_back = lookup.way(namespace.netlink, inside, destination, address, link.ifindex)
    there = Journey(Leg(link, way=way, leaves_by=wire), eni, address, by_ipvlan=True)
    if not wire.up:
        return replace(there, dropped=f"link {wire.name} is down")
    # To another pod of the node it goes round by the VPC, or is switched on the ENI.
    if destination not in facts.users and not any(destination == e.address for e in facts.attached):
        there = replace(there, dropped=_dropped_by_vpc(facts, eni, address, destination))
    elif (owner := facts.owner(destination)) and not _is_direct(facts, destination):
        entrance = facts.kernel.link_with_mac(owner.mac)
        there = replace(there, dropped=_cross(facts, address, destination, entrance, "NEW").dropped)
        if not there.dropped:
            target = (p.ifindex for p in facts.node.pods if destination in p.allocation.addresses)
            sender = facts.kernel.links.get(next(target, 0))
            back = _cross(facts, destination, address, sender, "ESTABLISHED")
            lost = back.dropped and f"the reply is lost: {back.dropped}"
            return replace(there, back=back, dropped=lost)
    if there.dropped:
        return there
    if isinstance(way_back, NoWay):
        return replace(there, dropped=f"the reply is lost: the pod drops it: {way_back.reason}")
    return replace(there, back=Leg(wire, way=way_back, leaves_by=link))


def _is_direct(facts: Facts, address: Address) -> bool:
    return any(pod.uplink_of(address) for pod in facts.node.pods)


def _cross(
    facts: Facts, source: Address, destination: Address, link: Link | None, state: str
) -> Leg:
    if link and not link.up:
        return Leg(link, dropped=f"link {link.name} is down")
    to_host = destination.is_loopback or any(
        own.address == destination for own in facts.kernel.addresses
    )
    packet = Packet(source, destination, link.name if link else "", to_host, state)
    for chain in _BEFORE_ROUTING if link else ():
        if chain.table != "nat" or state == "NEW":
            packet, verdict = evaluation.follow(facts.rulesets(source.version), chain, packet)
            if verdict:
                return _ended(Leg(link, packet.mark), packet, verdict)

    ifindex = link.ifindex if link else 0
    way = lookup.way(facts.netlink, facts.kernel, source, destination, ifindex, packet.mark)
    if isinstance(way, NoWay):
        at = f" on {link.name}" if link else ""
        by = f" (see `ip rule` at priority {way.rule.priority})" if way.rule else ""
        return Leg(link, packet.mark, dropped=f"the kernel drops it{at}: {way.reason}{by}")
    onward = None if way.local else facts.kernel.links.get(way.ifindex)
    leg = Leg(link, packet.mark, way, onward)
    if link is None:
        return leg

    packet = replace(packet, leaves_by=onward.name if onward else "")
    for chain in _AFTER_ROUTING if onward else [_INPUT]:
        if chain.table != "nat" or state == "NEW":
            packet, verdict = evaluation.follow(facts.rulesets(source.version), chain, packet)
            if verdict:
                return _ended(leg, packet, verdict)
    return replace(leg, undecided=packet.undecided)


def _ended(leg: Leg, packet: Packet, verdict: Verdict) -> Leg:
    dropped = f"{verdict} drops it" if verdict.target in ("DROP", "REJECT") else None
    return replace(leg, dropped=dropped, verdict=verdict, undecided=packet.undecided)


def _source(facts: Facts, leg: Leg, family: int) -> Address | None:
    """What SNAT or masquerading makes of it."""
    if leg.verdict is None or leg.leaves_by is None:
        return None
    if to := leg.verdict.to:
        # Ports follow an IPv4 address after a colon, and an IPv6 one after a bracket.
        first = to.lstrip("[").partition(":" if family == 4 else "]")[0].partition("-")[0]
        return ip_address(first) if first else None
    own = (
        address
        for ifindex, address, _ in facts.kernel.addresses
        if ifindex == leg.leaves_by.ifindex and address.version == family
        if not address.is_link_local
    )
    instance = facts.instance
    return min(own, key=int, default=instance.address if family == 4 else instance.address6)


def _dropped_by_vpc(facts: Facts, eni: Eni, source: Address, destination: Address) -> str | None:
    owner = facts.owner(source)
    if owner != eni:
        whose = f"{owner.id} holds" if owner else "no ENI of this node holds"
        return f"the VPC drops it: it leaves by {eni.id}, and {whose} its source {source}"
    target = facts.owner(destination)
    if target in facts.node.enis:
        if user := facts.users.get(destination):
            return f"it leaves by {eni.id}, although {user} is on this node"
        return f"this node holds {destination}, and no pod has it"
    settings = facts.settings
    unchanged = (
        *facts.instance.vpc_cidrs,
        *facts.instance.peered_cidrs,
        *settings.exclude_snat_cidrs,
    )
    if not (
        settings.external_snat
        or source.version == 6
        or source == facts.instance.address
        or any(destination in cidr for cidr in unchanged)
    ):
        return (
            f"it leaves the VPC from {source}, without SNAT to the node's address, "
            "and an internet gateway drops it"
        )
    return None


def _chooser(leg: Leg) -> str:
    return str(leg.way.rule) if leg.way and leg.way.rule else "the kernel"
