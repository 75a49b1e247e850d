"""Reads netlink notifications of changes that other programs make to nftables tables."""

import socket
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from pyroute2 import netlink

from ipamd.datapath.netlink import socket_filter
from ipamd.datapath.netlink.nftcode import Table
from ipamd.datapath.netlink.sockets import messages, pending

_NFTABLES_GROUP = 7

# The argument is True if a table changed. It is False if notifications were lost, for example while
# kube-proxy rewrote its rules, so that a table may have changed.
Listener = Callable[[bool], None]


class TableMonitor:
    """Subscribes to notifications only when the first table is watched."""

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, netlink.NETLINK_NETFILTER)
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        self._socket.bind((0, 0))
        self._listeners: dict[Listener, Collection[Table]] = {}
        self._own_ports: set[int] = set()

    def fileno(self) -> int:
        return self._socket.fileno()

    def watch(self, tables: Collection[Table], own_port: int, listener: Listener) -> None:
        """Does not report changes that are made through the netlink socket with `own_port`."""
        self._listeners[listener] = tables
        self._own_ports.add(own_port)
        # Our own changes would overflow the socket's buffer.
        own = socket_filter.Clause(False, [socket_filter.comes_from(*self._own_ports)])
        socket_filter.attach(self._socket, [own], otherwise=True)
        self._set_membership(netlink.NETLINK_ADD_MEMBERSHIP)

    def read(self) -> None:
        changed: set[Listener] = set()
        lost = False
        for data in pending(self._socket, 1024):
            if data is None:
                lost = True
                continue
            for listener, tables in self._listeners.items():
                if listener not in changed and any(_concerns(data, table) for table in tables):
                    changed.add(listener)
        for listener in self._listeners:
            if lost or listener in changed:
                listener(listener in changed)

    @contextmanager
    def unsubscribed(self, generation: Callable[[], int]) -> Iterator[None]:
        """Unsubscribes during one large transaction of our own.

        Each transaction adds 1 to the ruleset's `generation`. Unless that shows that ours was the
        only one, each listener is then called with False.

        While a subscriber exists, the kernel allocates 8 KiB for each set element's notification,
        and keeps them all until the transaction ends. The socket filter drops them only then.
        """
        before, was_alone = generation(), False
        self._set_membership(netlink.NETLINK_DROP_MEMBERSHIP)
        try:
            try:
                yield
            finally:
                self._set_membership(netlink.NETLINK_ADD_MEMBERSHIP)
            was_alone = generation() == before + 1
        finally:
            for listener in () if was_alone else self._listeners:
                listener(False)

    def _set_membership(self, option: int) -> None:
        self._socket.setsockopt(netlink.SOL_NETLINK, option, _NFTABLES_GROUP)


def _concerns(data: bytes, table: Table) -> bool:
    """Whether any notification in `data` is about the table. The first test is only for speed."""
    return table.start[4:] in data and any(table.is_named_in(m.body) for m in messages(data))
