"""Has the kernel report what nftables and iptables-nft do to one connection's packets.

This is what `nft monitor trace` shows. A temporary table turns tracing on for that connection.
"""

import errno
import signal
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager

from pyroute2.netlink import NETLINK_ADD_MEMBERSHIP, NETLINK_NETFILTER, NLM_F_CREATE, SOL_NETLINK

from ipamd.datapath.family import Ip
from ipamd.datapath.firewall.nft_listing import FAMILIES, number
from ipamd.datapath.firewall.packet import RuleName
from ipamd.datapath.netlink import nftcode as nft
from ipamd.datapath.netlink.sockets import Netlink, attributes, messages, pending
from ipamd.errors import KernelError

# From linux/netfilter/nf_tables.h and nfnetlink.h.
_GROUP = 9
_TABLE, _CHAIN, _HANDLE, _TYPE, _VERDICT, _ID = 1, 2, 3, 4, 5, 6
_TRANSPORT, _OUT_LINK, _POLICY = 9, 12, 16
_BY_RULE = 3
_OWNED = 2  # the kernel deletes such a table when its socket closes, even after SIGKILL
_CT_SOURCE_PORT, _META_TRACE = 11, 12
_CT_SOURCE = {4: 19, 6: 21}

_FIRST, _AFTER_CONNTRACK, _LAST = -10_000, -199, (1 << 31) - 2
_TRACE = nft.expression("immediate", (1, 1), (2, nft.data(b"\1"))) + nft.expression(
    "meta", (2, _META_TRACE), (3, 1)
)


class Watch:
    """What has been seen so far. Call `read` when `listener` is readable."""

    def __init__(self, listener: socket.socket, table: str, port: int) -> None:
        self.listener = listener
        self.dropped_by: RuleName | None = None
        self.left_by: int | None = None  # a link's index, or 0 if the host itself got the packet
        self.dropped_reply = False
        self._table, self._port = table, port.to_bytes(2)
        self._is_reply: dict[bytes, bool] = {}  # by the kernel's ID of each of our packets

    def read(self) -> None:
        for data in filter(None, pending(self.listener, 10_000)):
            for message in messages(data):
                self._note(FAMILIES.get(message.body[0], ""), attributes(message.body, 4))

    def _note(self, family: str, event: dict[int, bytes]) -> None:
        table, chain, packet = nft.text(event[_TABLE]), nft.text(event[_CHAIN]), event[_ID]
        ports, by_rule = event.get(_TRANSPORT, b""), number(event[_TYPE]) == _BY_RULE
        # Another program may be tracing other packets.
        if self._port in (ports[:2], ports[2:4]):
            self._is_reply[packet] = ports[:2] != self._port
        if table == self._table and by_rule:
            self._is_reply[packet] = chain.startswith("reply")
            if chain.startswith("passed") and self.left_by is None:
                self.left_by = number(event.get(_OUT_LINK, b""))
        code = attributes(event[_VERDICT])[1] if _VERDICT in event else event.get(_POLICY)
        if code and not code[-1] and packet in self._is_reply and not self.dropped_by:
            handle = number(event.get(_HANDLE, b"")) if by_rule else 0
            self.dropped_by = RuleName("nftables", f"{family} {table}", chain, "", handle)
            self.dropped_reply = self._is_reply[packet]


@contextmanager
def watching(protocol: int, source: Ip, port: int) -> Iterator[Watch]:
    """For the connection that will be opened from this address and port."""
    name = f"routed-eni-trace-{port}"
    table = nft.Table(source.version, name)
    content = list(_content(table, protocol, source, port))
    what, remedy = "trace a packet", "run this as root, on a kernel that has nf_tables"
    with closing(Netlink(NETLINK_NETFILTER)) as own, closing(Netlink(NETLINK_NETFILTER)) as events:
        events.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 20)
        events.socket.setsockopt(SOL_NETLINK, NETLINK_ADD_MEMBERSHIP, _GROUP)
        events.socket.setblocking(False)
        try:
            owned = table.message(nft.NEW_TABLE, NLM_F_CREATE, (2, _OWNED))
            nft.commit(own, [owned, *content], what, remedy)
        except KernelError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                raise
            nft.commit(own, [table.create(), *content], what, remedy)  # before Linux 5.12
        # Such an old kernel would keep the table of a process that one of these signals ended.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGHUP))
        try:
            yield Watch(events.socket, name, port)
        finally:
            nft.commit(own, [table.delete()], "end the trace", remedy)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _content(table: nft.Table, protocol: int, source: Ip, port: int) -> Iterator[bytes]:
    sent = (
        nft.address("source", source.version)
        + nft.equals(source.packed)
        + nft.header(nft.TRANSPORT_HEADER, 0, 2)
        + nft.equals(port.to_bytes(2))
    )
    ours = b"".join(
        nft.expression("ct", (1, 1), (2, key), (3, b"\0")) + nft.equals(wanted)
        for key, wanted in (
            (_CT_SOURCE[source.version], source.packed),
            (_CT_SOURCE_PORT, port.to_bytes(2)),
        )
    )
    forth, back = (ours + nft.connection(nft.DIRECTION) + nft.equals(way) for way in (b"\0", b"\1"))
    for purpose, hooks, priority, condition in (
        ("sent", (nft.PREROUTING, nft.OUTPUT), _FIRST, sent),
        ("reply", (nft.PREROUTING, nft.OUTPUT), _AFTER_CONNTRACK, back),
        ("passed", (nft.INPUT, nft.POSTROUTING), _LAST, forth),
    ):
        for hook in hooks:
            yield table.chain(chain := f"{purpose}-{hook}", nft.Hook(hook, priority))
            yield table.rule(chain, "", nft.protocol(protocol) + condition + _TRACE)
