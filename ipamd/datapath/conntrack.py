"""Reading conntrack's table, and making it forget the connections of an address."""

import errno
from collections.abc import Collection
from contextlib import closing

from pyroute2.netlink import NETLINK_NETFILTER
from pyroute2.netlink.nfnetlink import NFNL_SUBSYS_CTNETLINK
from pyroute2.netlink.nfnetlink.nfctsocket import IPCTNL_MSG_CT_DELETE, IPCTNL_MSG_CT_GET

from ipamd.datapath.family import AF, Ip
from ipamd.datapath.netlink.kernel import MAIN_TABLE, Snapshot
from ipamd.datapath.netlink.sockets import Netlink, attributes, request
from ipamd.datapath.routing import declared
from ipamd.datapath.routing.declared import Node

_GET = NFNL_SUBSYS_CTNETLINK << 8 | IPCTNL_MSG_CT_GET
_DELETE = NFNL_SUBSYS_CTNETLINK << 8 | IPCTNL_MSG_CT_DELETE
_CTA_PROTOINFO, _CTA_PROTOINFO_TCP, _CTA_PROTOINFO_TCP_STATE = 4, 1, 1
_TCP_OPEN = (b"\3", b"\4", b"\5")  # ESTABLISHED, FIN_WAIT and CLOSE_WAIT


def forget(addresses: Collection[Ip]) -> None:
    """Reads each family's table once, so a busy node calls it from a thread, for many addresses."""
    packed = {address.packed for address in addresses}
    sizes = {address.version: address.max_prefixlen // 8 for address in addresses}
    with closing(Netlink(NETLINK_NETFILTER)) as netlink:
        # An entry, sent back as it came, is the request to delete it.
        stale = [
            request(_DELETE, message.body)
            for family, size in sizes.items()
            for message in netlink.stream(_GET, bytes([AF[family], 0, 0, 0]))
            if not packed.isdisjoint(_endpoints(message.body, size))
        ]
        netlink.change("delete conntrack entries", stale, tolerate=[errno.ENOENT])


def any_needs_marks(node: Node, found: Snapshot) -> bool:
    """Whether an open connection needs marks that the settings no longer ask for.

    It does if NAT gives its packets a source that has another route table than their own.
    """
    tables = {own.address: own.table for own in declared.own_addresses(node, found)}
    for pod in node.pods:
        for address in pod.allocation.addresses:
            if eni := pod.eni_of(address):
                tables[address] = declared.table_of(eni)
    by_snat = node.settings.external_snat  # otherwise those marks are still on
    packed = {address.packed: table for address, table in tables.items()}
    sizes = {address.version: address.max_prefixlen // 8 for address in tables}
    needed = False
    with closing(Netlink(NETLINK_NETFILTER)) as netlink:
        for family, size in sizes.items():
            for message in netlink.stream(_GET, bytes([AF[family], 0, 0, 0])):
                client, dialled, server, seen_as = _endpoints(message.body, size)
                sources = [(server, dialled), (client, seen_as)] if by_snat else [(server, dialled)]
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
    """An entry opens with its two tuples, and each of those with its source and destination.

    Walking its attributes instead would take several times as long, on tables of a million.
    """
    reply = 4 + max(entry[4:6], default=0)  # a tuple is under 256 bytes, in either byte order
    return (
        entry[16 : 16 + size],
        entry[20 + size : 20 + 2 * size],
        entry[reply + 12 : reply + 12 + size],
        entry[reply + 16 + size : reply + 16 + 2 * size],
    )
