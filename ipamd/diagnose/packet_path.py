"""Works out the paths of a connection's first packet, of the reply, and of the packets after them.

It sends nothing. There are several paths if a Service has several endpoints, or if a rule cannot be
evaluated.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from socket import IPPROTO_TCP, IPPROTO_UDP

from ipamd.datapath.firewall.hooks import Hook
from ipamd.datapath.firewall.packet import Flow, Packet, RuleName
from ipamd.datapath.netlink import lookup, queries
from ipamd.datapath.netlink.kernel import Link
from ipamd.datapath.netlink.lookup import Unroutable
from ipamd.datapath.pods import ipvlan
from ipamd.datapath.routing import branches
from ipamd.datapath.routing.declared import WiredPod
from ipamd.diagnose.node_snapshot import NodeSnapshot, Unknown
from ipamd.diagnose.packet_legs import Leg, Legs
from ipamd.errors import printable
from ipamd.model import Address, Allocation, Eni

# It stands for whichever port the client's kernel chooses.
_CLIENT_PORT = 45678
# The first and the last that Linux chooses by default.
CLIENT_PORTS = 32768, 60999


@dataclass(frozen=True)
class PacketPath:
    out: Leg
    eni: Eni | None = None  # by which it leaves the node
    back: Leg | None = None
    dropped: str | None = None
    unknown: str | None = None
    rule: RuleName | None = None  # the one that stops it
    assumed: tuple[RuleName, ...] = ()  # rules that cannot be evaluated, and are taken to match
    by_ipvlan: bool = False  # the pod's routes send the packet out, not the host's

    @property
    def flow(self) -> Flow:
        """As the destination sees it."""
        return self.out.packet.translated


class Paths:
    def __init__(self, node: NodeSnapshot) -> None:
        self._node = node
        self.legs = Legs(node)
        self._pods = {a: pod for pod in node.declared.pods for a in pod.allocation.addresses}
        self._veths = {pod.ifindex: pod for pod in node.declared.pods}

    def pod_with(self, address: Address) -> WiredPod | None:
        return self._pods.get(address)

    def follow(
        self,
        source: Address,
        destination: Address,
        service: tuple[int, int] | None,
        client_port: int = _CLIENT_PORT,
    ) -> list[PacketPath]:
        """`service` is the protocol and the port. Without it, any port of TCP or UDP is meant."""
        paths = [
            path
            for protocol, port in (
                [service] if service else [(IPPROTO_TCP, None), (IPPROTO_UDP, None)]
            )
            for path in self._of(protocol, Flow(source, client_port, destination, port))
        ]
        # A rule that stops the first packet can stop later ones too. Name the first packet.
        return sorted(paths, key=lambda path: path.back is not None)

    def _of(self, protocol: int, flow: Flow) -> Iterator[PacketPath]:
        node, first = self._node, Packet.opening(protocol, flow, None)
        if pod := self.pod_with(flow.source):
            yield from self._by_ipvlan(pod, first) or self._from(self._veth_of(pod), first)
        elif any(each.address == flow.source for each in node.kernel.addresses):
            yield from self._from(None, first)
        else:
            yield from self._from_the_vpc(first)

    def _from_the_vpc(self, first: Packet) -> Iterator[PacketPath]:
        node, destination = self._node, first.header.destination
        eni, pod = node.eni_of(destination), self.pod_with(destination)
        link = node.kernel.link_with_mac(eni.mac) if eni else None
        if link is None:
            lacks = f"{eni.id} has no link" if eni else f"no ENI of this node holds {destination}"
            yield PacketPath(Leg(first, None), dropped=lacks)
        elif pod and pod.uplink_of(destination):  # ipvlan takes it before the host sees it
            path = PacketPath(Leg(first, link), dropped=link.why_no_traffic, by_ipvlan=True)
            yield self._on_parent(path, link, first, Hook.INGRESS, Hook.EGRESS)
        else:
            yield from self._from(link, first)

    def _from(self, link: Link | None, first: Packet) -> Iterator[PacketPath]:
        for out in self.legs.of(replace(first, arrives_on=link)):
            out = self._checked(out)
            path = PacketPath(out, self._eni_of(out.leaves_by), assumed=out.packet.assumed)
            if out.is_stopped:
                yield _stopped(path, out, "")
                continue
            for back in self.legs.of(out.packet.following(self._way_in(path), is_reply=True)):
                back = self._checked_reply(back, link)
                answered = replace(path, back=back, assumed=back.packet.assumed)
                if back.is_stopped:
                    yield _stopped(answered, back, "the reply is lost: ")
                    continue
                for later in self.legs.of(back.packet.following(link, is_reply=False)):
                    yield self._with_later(answered, self._checked(later), link)

    def _with_later(self, path: PacketPath, later: Leg, came_by: Link | None) -> PacketPath:
        path = replace(path, assumed=later.packet.assumed)
        if later.is_stopped:
            return _stopped(path, later, "the packets after the first are lost: ")
        if later.packet.protocol == IPPROTO_TCP:  # the server's later packets have other flags
            for back in self.legs.of(later.packet.later_reply(self._way_in(path))):
                if (back := self._checked_reply(back, came_by)).is_stopped:
                    path = replace(path, assumed=back.packet.assumed)
                    lost = _stopped(path, back, "the replies after the first are lost: ")
                    is_certain = back.packet.assumed == later.packet.assumed
                    if is_certain or lost.unknown:
                        return lost
                    return replace(lost, dropped=None, unknown=f"perhaps {lost.dropped}")
        return path

    def _way_in(self, path: PacketPath) -> Link | None:
        """The link on which the reply comes. An ipvlan pod hands its replies to the host."""
        pod = self.pod_with(path.flow.source)
        if path.eni and pod and pod.uplink_of(path.flow.source):
            return self._veth_of(pod)
        return path.out.leaves_by

    def _checked(self, leg: Leg) -> Leg:
        """Adds what happens to a packet on the link by which it leaves."""
        link, flow = leg.leaves_by, leg.packet.header
        if leg.is_stopped:
            return leg
        pod = self.pod_with(flow.destination)
        if self._eni_of(link) and (strict := self._strict_pod_within_node(flow)):
            why = (
                f"it crosses the VPC and comes back to this node, since {strict} is in strict mode"
            )
            return replace(leg, unknown=f"{why}; trace does not follow it back in")
        if eni := self._eni_of(link):
            dropped = self._dropped_by_vpc(eni, leg.packet)
            return replace(
                leg, dropped=dropped, unknown=None if dropped else _odd_next_hop(eni, leg)
            )
        if link and link.ifindex not in self._veths:
            why = f"it leaves by {link.name}, which is neither an ENI's link nor a pod's veth"
            return replace(leg, unknown=why)
        if link == (self._veth_of(pod) if pod else None):
            return leg
        receiver = link.name if link else "the host itself"
        meant = f"the pod's {pod.allocation.veth}" if pod else str(flow.destination)
        return replace(leg, dropped=f"{_deciding_rule(leg)} sends it to {receiver}, not to {meant}")

    def _strict_pod_within_node(self, flow: Flow) -> Allocation | None:
        """A branch pod in strict mode that is one end, if both ends are on this node."""
        node, ends = self._node, (flow.source, flow.destination)
        if not all(map(node.eni_of, ends)):
            return None
        pods = filter(None, map(node.pod_addresses.get, ends))
        return next(filter(branches.is_strict, pods), None)

    def _checked_reply(self, back: Leg, came_by: Link | None) -> Leg:
        if not back.is_stopped and self._eni_of(came_by) and not back.leaves_by:
            return replace(back, dropped=f"{_deciding_rule(back)} sends it to the host itself")
        return self._checked(back)

    def _dropped_by_vpc(self, eni: Eni, packet: Packet) -> str | None:
        node, source, destination = self._node, packet.header.source, packet.header.destination
        if (owner := node.eni_of(source)) != eni:
            whose = f"{owner.id} holds" if owner else "no ENI of this node holds"
            return f"the VPC drops it: it leaves by {eni.id}, and {whose} its source {source}"
        if node.eni_of(destination) in node.declared.enis:
            if pod := node.pod_addresses.get(destination):
                return f"it leaves by {eni.id}, although {pod} is on this node"
            return f"this node holds {destination}, and no pod has it"
        if (
            packet.is_reply
            or node.settings.external_snat
            or eni in node.branch_enis  # its subnet's route table decides
            or source.version == 6
            or source == node.instance.address
            or any(destination in cidr for cidr in node.declared.excluded_from_snat)
        ):
            return None
        return (
            f"it leaves the VPC from {source}, without SNAT to the node's address, "
            "and an internet gateway drops it"
        )

    def _by_ipvlan(self, pod: WiredPod, first: Packet) -> list[PacketPath]:
        """Empty if the pod's routes send the packet to the host."""
        node, address, destination = self._node, first.header.source, first.header.destination
        if not (uplink := pod.uplink_of(address)):
            return []
        eni, parent = uplink.eni, uplink.parent
        if (namespace := node.namespace_of(pod)) is None:
            cause = (
                "its namespace, whose routes choose between ipvlan and the host, cannot be found"
            )
            raise Unknown(
                f"{printable(pod.allocation)}: {cause}", "run this where /var/run/netns has it"
            )
        with namespace:
            inside = queries.snapshot(namespace.netlink)
            link = ipvlan.links_of(inside.links.values(), pod.allocation).get(uplink.addresses[0])
            way = lookup.route_get(namespace.netlink, inside, address, destination)
            if isinstance(way, Unroutable):
                dropped = f"the pod drops it: {way.reason}"
                return [PacketPath(Leg(first, link), dropped=dropped, by_ipvlan=True)]
            if link is None or way.ifindex != link.ifindex:
                return []
            back = lookup.route_get(namespace.netlink, inside, destination, address, link.ifindex)
        path = PacketPath(Leg(first, link, way=way, leaves_by=parent), eni, by_ipvlan=True)
        if parent.why_no_traffic:
            return [replace(path, dropped=parent.why_no_traffic)]
        # A packet to another pod of this node comes back from the VPC, or ipvlan delivers it.
        target = self.pod_with(destination)
        if not (target or any(each.address == destination for each in node.attached_enis)):
            if by_vpc := self._dropped_by_vpc(eni, first):
                return [replace(path, dropped=by_vpc)]
        elif (owner := node.eni_of(destination)) and not (target and target.uplink_of(destination)):
            onward = self._from(node.kernel.link_with_mac(owner.mac), first)
            return [replace(each, out=path.out, eni=eni, by_ipvlan=True) for each in onward]
        if isinstance(back, Unroutable):
            return [replace(path, dropped=f"the reply is lost: the pod drops it: {back.reason}")]
        path = replace(path, back=Leg(first, parent, way=back, leaves_by=link))
        return [self._on_parent(path, parent, first, Hook.EGRESS, Hook.INGRESS)]

    def _on_parent(
        self, path: PacketPath, parent: Link, first: Packet, forth: Hook, back: Hook
    ) -> PacketPath:
        """An ipvlan pod's packets skip the host's chains, but not those of its ENI's link."""
        for packet, hook in (first, forth), (first.following(parent, is_reply=True), back):
            if not path.dropped and (leg := self.legs.on_link(packet, parent, hook)):
                return _stopped(path, leg, "")
        return path

    def _veth_of(self, pod: WiredPod) -> Link:
        return self._node.kernel.links[pod.ifindex]

    def _eni_of(self, link: Link | None) -> Eni | None:
        enis = (*self._node.attached_enis, *self._node.branch_enis)
        return next((eni for eni in enis if link and eni.mac == link.mac), None)


def _stopped(path: PacketPath, leg: Leg, preface: str) -> PacketPath:
    dropped = leg.dropped and preface + leg.dropped
    return replace(path, dropped=dropped, unknown=leg.unknown, rule=leg.rule)


def _odd_next_hop(eni: Eni, leg: Leg) -> str | None:
    """The VPC answers ARP only for its router, and for the addresses that are in use."""
    destination, cidr = leg.packet.header.destination, eni.subnet.cidr
    if not (leg.way and cidr) or destination.version == 6:
        return None
    if leg.way.gateway is None and destination not in cidr and not destination.is_link_local:
        return f"its route has no gateway, although {destination} is not in the subnet of {eni.id}"
    if leg.way.gateway not in (None, eni.subnet.gateway):
        return f"its route's gateway {leg.way.gateway} is not the subnet's router"
    return None


def _deciding_rule(leg: Leg) -> str:
    return str(leg.way.rule) if leg.way and leg.way.rule else "the kernel"
