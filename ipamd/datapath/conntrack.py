"""Reads the conntrack table, and deletes the entries of given addresses."""

import errno
from collections.abc import Collection
from contextlib import closing
from typing import NamedTuple

from pyroute2.netlink import NETLINK_NETFILTER
from pyroute2.netlink.nfnetlink import NFNL_SUBSYS_CTNETLINK
from pyroute2.netlink.nfnetlink.nfctsocket import IPCTNL_MSG_CT_DELETE, IPCTNL_MSG_CT_GET

from ipamd.datapath import sysctl
from ipamd.datapath.family import AF, Ip
from ipamd.datapath.netlink.kernel import MAIN_TABLE, Snapshot
from ipamd.datapath.netlink.sockets import Netlink, attributes, request
from ipamd.datapath.routing import declared
from ipamd.datapath.routing.declared import Node

_GET = NFNL_SUBSYS_CTNETLINK << 8 | IPCTNL_MSG_CT_GET
_DELETE = NFNL_SUBSYS_CTNETLINK << 8 | IPCTNL_MSG_CT_DELETE
_CTA_PROTOINFO, _CTA_PROTOINFO_TCP, _CTA_PROTOINFO_TCP_STATE = 4, 1, 1
_TCP_OPEN = (b"\3", b"\4", b"\5")  # ESTABLISHED, FIN_WAIT and CLOSE_WAIT


class Fill(NamedTuple):
    entries: int
    limit: int

    @property
    def is_nearly_full(self) -> bool:
        return self.entries > 0.9 * self.limit


def fill() -> Fill | None:
    """None if conntrack is not loaded, or has no limit."""
    entries, limit = (sysctl.read(f"net/netfilter/nf_conntrack_{n}") for n in ("count", "max"))
    return Fill(int(entries), int(limit)) if entries and limit and int(limit) else None


def forget(addresses: Collection[Ip]) -> None:
    """Deletes the addresses' entries. It scans the whole table, so call it from a thread."""
    packed = {address.packed for address in addresses}
    sizes = {address.version: address.max_prefixlen // 8 for address in addresses}
    with closing(Netlink(NETLINK_NETFILTER)) as netlink:
        # The body of a delete request is the entry itself, exactly as the kernel sent it.
        stale = [
            request(_DELETE, message.body)
            for family, size in sizes.items()
            for message in netlink.stream(_GET, bytes([AF[family], 0, 0, 0]))
            if not packed.isdisjoint(_endpoints(message.body, size))
        ]
        netlink.change("delete conntrack entries", stale, tolerate=[errno.ENOENT])


def any_needs_marks(node: Node, found: Snapshot) -> bool:
    """Whether an open connection still needs marks that the settings have turned off.

    A connection needs them if its source address uses a different route table after NAT.
    """
    tables = {own.address: own.table for own in declared.own_addresses(node, found)}
    for pod in node.pods:
        for address in pod.allocation.addresses:
            if eni := pod.eni_of(address):
                tables[address] = declared.table_of(eni)
    no_snat = node.settings.external_snat  # with SNAT, the marks for it are set anyway
    packed = {address.packed: table for address, table in tables.items()}
    sizes = {address.version: address.max_prefixlen // 8 for address in tables}
    needed = False
    with closing(Netlink(NETLINK_NETFILTER)) as netlink:
        for family, size in sizes.items():
            for message in netlink.stream(_GET, bytes([AF[family], 0, 0, 0])):
                client, dialled, server, seen_as = _endpoints(message.body, size)
                sources = [(server, dialled), (client, seen_as)] if no_snat else [(server, dialled)]
                needed = needed or any(
                    after in packed
                    and packed[after] != packed.get(before, MAIN_TABLE)
                    and _is_open(message.body)
                    for before, after in sources
                )
    return needed


def _is_open(entry: bytes) -> bool:
    tcp = attributes(attributes(entry, 4).get(_CTA_PROTOINFO, b"")).get(_CTA_PROTOINFO_TCP)
    return tcp is None or attributes(tcp).get(_CTA_PROTOINFO_TCP_STATE) in _TCP_OPEN


def _endpoints(entry: bytes, size: int) -> tuple[bytes, ...]:
    """Returns the source and destination of the original direction, then those of the reply.

    It uses fixed offsets. Parsing the attributes would be several times slower on a large table.
    """
    reply = 4 + max(entry[4:6], default=0)  # a tuple is under 256 bytes, in either byte order
    return (
        entry[16 : 16 + size],
        entry[20 + size : 20 + 2 * size],
        entry[reply + 12 : reply + 12 + size],
        entry[reply + 16 + size : reply + 16 + 2 * size],
    )
