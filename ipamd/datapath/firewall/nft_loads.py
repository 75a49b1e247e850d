"""The values that nftables expressions load from a packet. A byte that is not known is None."""

import sys
from collections.abc import Sequence

from ipamd.datapath.family import AF
from ipamd.datapath.firewall.host import Host
from ipamd.datapath.firewall.packet import Packet
from ipamd.datapath.netlink import nftcode as nft
from ipamd.datapath.netlink.kernel import Link

Value = Sequence[int | None]

NOT_KNOWN: Value = [None] * 4
_ETHERTYPES = {4: b"\x08\x00", 6: b"\x86\xdd"}
_ETHERNET = 1
# Keys of `meta` and `ct`, and flags of `fib`, from linux/netfilter/nf_tables.h.
_ETHERTYPE, _IN_TYPE, _OUT_TYPE, _PACKET_TYPE, _IN_GROUP, _OUT_GROUP = 1, 8, 9, 19, 21, 22
_CT_FAMILY, _CT_PROTOCOL, _CT_SOURCE_PORT, _CT_PORT = 7, 10, 11, 12
_CT_SOURCES, _CT_DESTINATIONS = (8, 19, 21), (9, 20, 22)
_OF_SOURCE, _ON_IN_LINK, _ON_OUT_LINK, _ONLY_PRESENCE = 1, 8, 16, 32
_LINK_INDEX, _ADDRESS_TYPE = 1, 3
_UNICAST, _LOCAL = 1, 2
_SEEN_REPLY, _CONFIRMED, _HAS_SNAT, _HAS_DNAT = 2, 8, 16, 32


def payload(packet: Packet, base: int, offset: int, size: int) -> Value:
    flow, header = packet.header, list[int | None]()
    addresses = flow.source.packed + flow.destination.packed
    if base == nft.TRANSPORT_HEADER:
        header = [*_port(flow.source_port), *_port(flow.port), *[None] * 9, packet.tcp_flags]
    elif base == nft.NETWORK_HEADER and flow.source.version == 4:  # with "don't fragment"
        header = [0x45, 0, *[None] * 4, 0x40, 0, None, packet.protocol, None, None, *addresses]
    elif base == nft.NETWORK_HEADER:
        header = [0x60, *[None] * 5, packet.protocol, None, *addresses]
    return [header[at] if at < len(header) else None for at in range(offset, offset + size)]


def meta(packet: Packet, key: int) -> Value:
    family = packet.header.source.version
    is_in = key in (nft.IN_LINK, nft.IN_LINK_NAME, _IN_TYPE, _IN_GROUP)
    link = packet.arrives_on if is_in else packet.leaves_by
    if key in (nft.IN_LINK, nft.OUT_LINK):
        return nft.word(link.ifindex if link else 0)
    if key in (nft.IN_LINK_NAME, nft.OUT_LINK_NAME):
        return _name(link)
    if key in (_IN_GROUP, _OUT_GROUP) and link:
        return nft.word(link.group)
    if key in (_IN_TYPE, _OUT_TYPE) and link:
        return _ETHERNET.to_bytes(2, sys.byteorder)
    known: dict[int, Value] = {
        _ETHERTYPE: _ETHERTYPES[family],
        _PACKET_TYPE: b"\0",  # for this host
        nft.MARK: nft.word(packet.mark),
        nft.FAMILY: bytes([AF[family]]),
        nft.PROTOCOL: bytes([packet.protocol]),
    }
    return known.get(key, [None] * 16)


def connection(packet: Packet, key: int, of_reply: bool) -> Value:
    flow = packet.translated.reversed() if of_reply else packet.original
    status = _HAS_SNAT * packet.has_snat | _HAS_DNAT * packet.has_dnat
    known: dict[int, Value] = {
        nft.STATE: nft.word(nft.NEW if packet.is_first else nft.ESTABLISHED),
        nft.DIRECTION: bytes([packet.is_reply]),
        nft.STATUS: nft.word(status | (_SEEN_REPLY | _CONFIRMED) * (not packet.is_first)),
        nft.MARK: nft.word(packet.connmark),
        _CT_FAMILY: bytes([AF[flow.source.version]]),
        _CT_PROTOCOL: bytes([packet.protocol]),
        _CT_SOURCE_PORT: _port(flow.source_port),
        _CT_PORT: _port(flow.port),
        **dict.fromkeys(_CT_SOURCES, flow.source.packed),
        **dict.fromkeys(_CT_DESTINATIONS, flow.destination.packed),
    }
    return known[key] if packet.is_tracked and key in known else [None] * 16


def fib(packet: Packet, host: Host, result: int, flags: int) -> Value:
    address = packet.header.source if flags & _OF_SOURCE else packet.header.destination
    link = packet.arrives_on if flags & _ON_IN_LINK else None
    link = packet.leaves_by if flags & _ON_OUT_LINK else link
    if result == _ADDRESS_TYPE:
        return nft.word(_LOCAL if host.is_local(address, link) else _UNICAST)
    if flags & _OF_SOURCE and packet.arrives_on and host.routes_back(packet):
        if flags & _ONLY_PRESENCE:
            return b"\1"
        if result == _LINK_INDEX:
            return nft.word(packet.arrives_on.ifindex)
        return _name(packet.arrives_on)
    return NOT_KNOWN if result == _LINK_INDEX else [None] * 16


def _port(port: int | None) -> Value:
    return [None, None] if port is None else port.to_bytes(2)


def _name(link: Link | None) -> bytes:
    return (link.name if link else "").encode().ljust(16, b"\0")
