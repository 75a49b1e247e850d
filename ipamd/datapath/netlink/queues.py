"""Reads what can drop packets on a link: queueing disciplines (qdiscs), filters and XDP."""

import errno
import struct
from typing import NamedTuple

from pyroute2.netlink import rtnl

from ipamd.datapath.netlink.kernel import number, packed
from ipamd.datapath.netlink.sockets import Netlink, attributes, request
from ipamd.errors import KernelError

_HEADER = 20
_TCA_KIND, _TCA_STATS = 1, 3
_IFLA_XDP, _IFLA_XDP_ATTACHED = 43, 2
_STATS = struct.Struct("=QII")  # bytes sent, packets sent, packets dropped
# The two places of a `clsact` qdisc's filters. An `ingress` qdisc answers to both.
_FILTER_PARENTS = (0xFFFFFFF2, 0xFFFFFFF3)


class Qdisc(NamedTuple):
    ifindex: int
    kind: str
    sent: int
    dropped: int


def qdiscs(netlink: Netlink) -> list[Qdisc]:
    found = []
    for body in netlink.search(rtnl.RTM_GETQDISC, bytes(_HEADER), bool):
        _, sent, dropped = _STATS.unpack_from(attributes(body, _HEADER)[_TCA_STATS])
        found.append(Qdisc(number(body[4:8]), _kind(body), sent, dropped))
    return found


def filter_kinds(netlink: Netlink, ifindex: int) -> set[str]:
    """Of the filters that packets pass as they enter or leave the link, such as `u32` or `bpf`."""
    queries = (
        bytes(4) + packed(ifindex) + bytes(4) + packed(p) + bytes(4) for p in _FILTER_PARENTS
    )
    return {_kind(body) for query in queries for body in netlink.dump(rtnl.RTM_GETTFILTER, query)}


def has_xdp_program(netlink: Netlink, ifindex: int) -> bool:
    query = request(rtnl.RTM_GETLINK, bytes(4) + packed(ifindex) + bytes(8))
    try:
        link = attributes(netlink.get("read a link", query), 16)
    except KernelError as error:
        if error.errno != errno.ENODEV:
            raise
        return False
    return any(attributes(link.get(_IFLA_XDP, b"")).get(_IFLA_XDP_ATTACHED, b""))


def _kind(body: bytes) -> str:
    return attributes(body, _HEADER).get(_TCA_KIND, b"").rstrip(b"\0").decode(errors="replace")
