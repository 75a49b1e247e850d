"""One packet's pass through the node: its firewalls, the kernel's routing, and IPVS."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

from pyroute2.netlink import NETLINK_NETFILTER

from ipamd.datapath.firewall import ipvs
from ipamd.datapath.firewall.hooks import Firewall, Hook
from ipamd.datapath.firewall.host import Host
from ipamd.datapath.firewall.packet import Action, Packet, RuleName
from ipamd.datapath.netlink import lookup
from ipamd.datapath.netlink.kernel import Link
from ipamd.datapath.netlink.lookup import Routed, Unroutable
from ipamd.datapath.netlink.sockets import Netlink
from ipamd.datapath.policy.presence import POLICY_TABLE
from ipamd.diagnose.node_snapshot import NodeSnapshot

_IPVS_PRIORITY = 98  # at the input hook


@dataclass(frozen=True)
class Leg:
    packet: Packet  # as it is at the end
    arrives_on: Link | None  # None for a packet of the host's own
    mark: int = 0  # when it was routed
    way: Routed | None = None
    leaves_by: Link | None = None  # None for a packet to the host itself
    dropped: str | None = None
    unknown: str | None = None  # why it cannot be followed further
    rule: RuleName | None = None  # the one that stopped it

    @property
    def is_stopped(self) -> bool:
        return bool(self.dropped or self.unknown)


_Stage = Callable[[Leg], Iterator[Leg]]


class Legs:
    def __init__(self, node: NodeSnapshot) -> None:
        self._node = node
        self._host = Host(node.netlink, node.kernel)
        self.firewall = cache(self._read_firewall)
        self._routes_by_port = cache(partial(lookup.any_rule_selects_by_port, node.netlink))
        self._route_get = cache(partial(lookup.route_get, node.netlink, node.kernel))

    def of(self, packet: Packet) -> list[Leg]:
        """Every way that the packet can take."""
        link = packet.arrives_on
        start = Leg(packet, link)
        if link is None:
            output = self._route, self._at(Hook.OUTPUT), self._route
            return self._through(start, *output, self._not_for_ipvs, self._leave)
        if link.why_no_traffic:
            return [replace(start, dropped=link.why_no_traffic)]
        arrival = self._at(Hook.INGRESS), self._at(Hook.PREROUTING)
        return self._through(start, *arrival, self._route, self._deliver_or_forward)

    @cached_property
    def _virtual_services(self) -> ipvs.Services:
        return ipvs.read()

    def _read_firewall(self, family: int) -> Firewall:
        node = self._node
        # Our table for NAT is also in `rulesets`. Like any other, it is read from the kernel.
        rulesets = [each for each in node.rulesets(family) if not each.mode.startswith("nftables")]
        # The daemon explains NetworkPolicy, since it can name the policies.
        ignored = (POLICY_TABLE,) if node.settings.network_policy else ()
        netfilter = Netlink(NETLINK_NETFILTER)
        return Firewall(family, netfilter, self._host, rulesets, ignored.__contains__)

    def _through(self, leg: Leg, *stages: _Stage) -> list[Leg]:
        legs = [leg]
        for stage in stages:
            legs = [
                after for each in legs for after in ([each] if each.is_stopped else stage(each))
            ]
        return legs

    def _at(self, hook: Hook, before: int = 1 << 32) -> _Stage:
        def stage(leg: Leg) -> Iterator[Leg]:
            firewall = self.firewall(leg.packet.header.source.version)
            for packet, action, rule in firewall.follow(leg.packet, hook, before=before):
                if packet is leg.packet and action is Action.ACCEPT:
                    yield leg
                    continue
                after = replace(leg, packet=packet, mark=leg.mark if leg.way else packet.mark)
                named = firewall.named(rule) if rule and action is not Action.ACCEPT else None
                if action is Action.DROP:
                    after = replace(after, dropped=f"{named} drops it", rule=named)
                elif action is Action.UNKNOWN:
                    why = f"trace cannot tell what {named or 'the firewall'} does to it"
                    after = replace(after, unknown=why, rule=named)
                yield after

        return stage

    def _route(self, leg: Leg) -> Iterator[Leg]:
        node, packet = self._node, leg.packet
        flow, link = packet.header, packet.arrives_on
        by_port = self._routes_by_port(flow.source.version)
        if by_port and packet.original.port is None:
            yield replace(leg, unknown="a rule in `ip rule` selects by port, so give a port")
            return
        # The reply of an IPVS service is routed again with the service's address, which is local.
        index = link.ifindex if link and not (leg.way and packet.is_reply) else 0
        ports = (packet.protocol, flow.source_port or 0, flow.port or 0) if by_port else None
        way = self._route_get(flow.source, flow.destination, index, packet.mark, ports)
        if isinstance(way, Unroutable):
            at = f" on {link.name}" if link else ""
            by = f" (see `ip rule` at priority {way.rule.priority})" if way.rule else ""
            dropped = f"the kernel drops it{at}: {way.reason}{by}"
            yield replace(leg, mark=packet.mark, way=None, leaves_by=None, dropped=dropped)
            return
        onward = None if way.local else node.kernel.links.get(way.ifindex)
        routed = replace(packet, leaves_by=onward)
        yield replace(leg, packet=routed, mark=packet.mark, way=way, leaves_by=onward)

    def _deliver_or_forward(self, leg: Leg) -> Iterator[Leg]:
        packet = leg.packet
        if leg.leaves_by:
            by_ipvs = (self._undo_ipvs, self._route) if packet.by_ipvs else ()
            yield from self._through(leg, self._at(Hook.FORWARD), *by_ipvs, self._leave)
        elif (packet.protocol, packet.header.destination, packet.header.port) in (
            self._virtual_services
        ):
            onward = self._balance, self._route, self._at(Hook.OUTPUT), self._route, self._leave
            yield from self._through(leg, self._at(Hook.INPUT, _IPVS_PRIORITY), *onward)
        elif packet.header.port is None and any(
            address == packet.header.destination for _, address, _ in self._virtual_services
        ):
            yield replace(leg, unknown="IPVS serves this address on some ports, so give a port")
        else:
            yield from self._at(Hook.INPUT)(leg)

    def _not_for_ipvs(self, leg: Leg) -> Iterator[Leg]:
        header = leg.packet.header
        served = (
            address == header.destination and header.port in (None, port)
            for _, address, port in self._virtual_services
        )
        if leg.packet.is_first and any(served):
            leg = replace(leg, unknown="trace does not follow the host's own packets through IPVS")
        yield leg

    def on_link(self, packet: Packet, link: Link, hook: Hook) -> Leg | None:
        """How a link's own ingress or egress chains can stop a packet that bypasses the host."""
        start = Leg(replace(packet, arrives_on=link, leaves_by=link), link)
        return next((leg for leg in self._at(hook)(start) if leg.is_stopped), None)

    def _leave(self, leg: Leg) -> Iterator[Leg]:
        last = Hook.EGRESS if leg.leaves_by else Hook.INPUT
        yield from self._through(leg, self._at(Hook.POSTROUTING), self._at(last), self._send)

    def _send(self, leg: Leg) -> Iterator[Leg]:
        yield replace(leg, dropped=leg.leaves_by.why_no_traffic) if leg.leaves_by else leg

    def _balance(self, leg: Leg) -> Iterator[Leg]:
        packet = leg.packet
        servers = self._virtual_services[
            packet.protocol, packet.header.destination, packet.header.port or 0
        ]
        if not packet.is_first:
            to = packet.translated
            header = packet.header._replace(destination=to.destination, port=to.port)
            yield replace(leg, packet=replace(packet, header=header))
        elif servers is None:
            yield replace(leg, unknown="IPVS forwards it without NAT, which trace does not follow")
        elif not servers:
            yield replace(leg, dropped="its virtual service in IPVS has no real server")
        else:
            for server in servers:
                yield replace(leg, packet=replace(packet.with_dnat(*server), by_ipvs=True))

    def _undo_ipvs(self, leg: Leg) -> Iterator[Leg]:
        packet, dialled = leg.packet, leg.packet.original
        header = packet.header._replace(source=dialled.destination, source_port=dialled.port)
        yield replace(leg, packet=replace(packet, header=header))
