"""Asks the kernel whether an ipset has a packet's address, as `ipset test` does.

The numbers come from linux/netfilter/ipset/ip_set.h.
"""

from functools import cache

from pyroute2.netlink import NLA_F_NESTED, NLA_F_NET_BYTEORDER

from ipamd.datapath.family import AF
from ipamd.datapath.firewall.packet import Packet
from ipamd.datapath.netlink.nftcode import Attribute, encode, text
from ipamd.datapath.netlink.sockets import Netlink, attributes, request
from ipamd.errors import KernelError

_TEST, _HEADER = 6 << 8 | 11, 6 << 8 | 12
_TYPE_NAME, _FAMILY, _DATA = 3, 5, 7
_IP, _PORT, _PROTOCOL, _SECOND_IP = 1, 4, 7, 20
_NOT_IN_SET = 4103


class Ipsets:
    def __init__(self, netfilter: Netlink) -> None:
        self._netfilter = netfilter
        self._header = cache(self._read_header)

    def contains(self, name: str, sides: str, packet: Packet) -> bool | None:
        """`sides` is iptables' list, such as "dst,dst,src". None if it cannot be known."""
        if (header := self._header(name)) is None:
            return None
        flow, (method, _, fields) = packet.header, text(header[_TYPE_NAME]).partition(":")
        if header[_FAMILY][0] not in (0, AF[flow.source.version]):
            return False
        if len(fields.split(",")) > len(sides.split(",")):
            return False
        data: list[Attribute] = []
        for field, side in zip(fields.split(","), sides.split(","), strict=False):
            address, port = flow[:2] if side == "src" else flow[2:]
            if field in ("ip", "net"):
                value = encode(
                    ((1 if address.version == 4 else 2) | NLA_F_NET_BYTEORDER, address.packed)
                )
                is_second = any(kind == _IP | NLA_F_NESTED for kind, _ in data)
                data.append(((_SECOND_IP if is_second else _IP) | NLA_F_NESTED, value))
            elif field == "port" and port is not None:
                data.append((_PORT | NLA_F_NET_BYTEORDER, port.to_bytes(2)))
                data += [(_PROTOCOL, bytes([packet.protocol]))] * (method == "hash")
            else:
                return None
        query = request(_TEST, _about(name) + encode((_DATA | NLA_F_NESTED, encode(*data))))
        refusals = self._netfilter.attempt([query])
        return None if any(each.errno != _NOT_IN_SET for each in refusals) else not refusals

    def _read_header(self, name: str) -> dict[int, bytes] | None:
        try:
            return attributes(self._netfilter.get("read a set", request(_HEADER, _about(name))), 4)
        except KernelError:
            return None


def _about(name: str) -> bytes:
    return bytes([AF[4], 0, 0, 0]) + encode((1, b"\6"), (2, name))  # protocol version 6
