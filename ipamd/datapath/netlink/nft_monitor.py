"""Reads netlink notifications of changes that other programs make to nftables tables."""

import ctypes
import socket
import struct
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from pyroute2 import netlink

from ipamd.datapath.netlink.nftcode import Table
from ipamd.datapath.netlink.sockets import messages, pending

_NFTABLES_GROUP = 7
_SO_ATTACH_FILTER = 26
_LOAD_WORD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_SENDER_OFFSET = 12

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
        self._ignore_own_changes()
        self._socket.setsockopt(
            netlink.SOL_NETLINK, netlink.NETLINK_ADD_MEMBERSHIP, _NFTABLES_GROUP
        )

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
    def unsubscribed(self) -> Iterator[None]:
        """Unsubscribes during a large change of our own. Then calls each listener with False.

        While a subscriber exists, the kernel allocates 8 KiB for each set element's notification,
        and keeps them all until the transaction ends. The socket filter drops them only then.
        """
        self._socket.setsockopt(
            netlink.SOL_NETLINK, netlink.NETLINK_DROP_MEMBERSHIP, _NFTABLES_GROUP
        )
        try:
            yield
        finally:
            self._socket.setsockopt(
                netlink.SOL_NETLINK, netlink.NETLINK_ADD_MEMBERSHIP, _NFTABLES_GROUP
            )
            for listener in self._listeners:
                listener(False)

    def _ignore_own_changes(self) -> None:
        """Uses a BPF socket filter, because our own changes would overflow the socket's buffer."""
        program = [(_LOAD_WORD, 0, 0, _SENDER_OFFSET)]
        for port in self._own_ports:
            program += [(_JUMP_IF_EQUAL, 0, 1, socket.htonl(port)), (_RETURN, 0, 0, 0)]
        program.append((_RETURN, 0, 0, 0xFFFFFFFF))
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *op) for op in program))
        option = struct.pack("HP", len(program), ctypes.addressof(code))
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, option)


def _concerns(data: bytes, table: Table) -> bool:
    """Whether any notification in `data` is about the table. The first test is only for speed."""
    return table.start[4:] in data and any(table.is_named_in(m.body) for m in messages(data))
