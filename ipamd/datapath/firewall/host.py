"""Answers the questions that firewall rules ask about a namespace's addresses and routes."""

from ipamd.datapath.family import ANYWHERE, Ip
from ipamd.datapath.firewall.packet import Packet
from ipamd.datapath.netlink import lookup
from ipamd.datapath.netlink.kernel import Link, Snapshot
from ipamd.datapath.netlink.sockets import Netlink


class Host:
    def __init__(self, netlink: Netlink, found: Snapshot) -> None:
        self._netlink, self._found = netlink, found
        self._local = {each.address for each in found.addresses}

    def is_local(self, address: Ip, link: Link | None = None) -> bool:
        if link:
            return address in self._addresses_of(link)
        return address.is_loopback or address in self._local

    def routes_back(self, packet: Packet) -> bool | None:
        """Whether a reply would leave by the link on which the packet came. None if not certain.

        The kernel looks up a route from the packet's destination, which `ip route get` cannot do.
        """
        source, link = packet.header.source, packet.arrives_on
        anywhere = ANYWHERE[source.version].network_address
        way = lookup.route_get(self._netlink, self._found, anywhere, source)
        return True if link and getattr(way, "ifindex", 0) == link.ifindex else None

    def masquerade_address(self, packet: Packet) -> Ip | None:
        """The output link's own address. A link without one, such as a veth, borrows another's."""
        family, link = packet.header.source.version, packet.leaves_by
        for each in (*([link] if link else []), *sorted(self._found.links.values())):
            own = (a for a in self._addresses_of(each) if a.version == family)
            if usable := [a for a in own if not (a.is_link_local or a.is_loopback)]:
                return min(usable, key=int)
        return None

    def _addresses_of(self, link: Link) -> list[Ip]:
        return [each.address for each in self._found.addresses if each.ifindex == link.ifindex]
