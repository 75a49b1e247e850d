"""The kernel's notices of what others do to the nftables tables that we watch."""

import ctypes
import socket
import struct
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from pyroute2.netlink import (
    NETLINK_ADD_MEMBERSHIP,
    NETLINK_DROP_MEMBERSHIP,
    NETLINK_NETFILTER,
    SOL_NETLINK,
)

from ipamd.datapath.netlink.nftcode import Table
from ipamd.datapath.netlink.sockets import messages, pending

_NFTABLES_GROUP = 7
_SO_ATTACH_FILTER = 26
_LOAD_WORD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_SENDER_OFFSET = 12

# Called with True if a table was changed, and with False if it may have been: notices were lost,
# as when kube-proxy rewrites its own rules.
Listener = Callable[[bool], None]


class TableMonitor:
    """It asks the kernel for no notices until a table is watched."""

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER)
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        self._socket.bind((0, 0))
        self._listeners: dict[Listener, Collection[Table]] = {}
        self._own_ports: set[int] = set()

    def fileno(self) -> int:
        return self._socket.fileno()

    def watch(self, tables: Collection[Table], own_port: int, listener: Listener) -> None:
        """Changes that come from the socket with that port are not reported."""
        self._listeners[listener] = tables
        self._own_ports.add(own_port)
        self._ignore_own_changes()
        self._socket.setsockopt(SOL_NETLINK, NETLINK_ADD_MEMBERSHIP, _NFTABLES_GROUP)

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
    def deaf(self) -> Iterator[None]:
        """For a large change of our own. Afterwards, every listener is told of lost notices.

        If anyone listens, the kernel takes 8 KiB for the notice of each element, and holds them
        all until the transaction ends. Only then does our filter throw them away.
        """
        self._socket.setsockopt(SOL_NETLINK, NETLINK_DROP_MEMBERSHIP, _NFTABLES_GROUP)
        try:
            yield
        finally:
            self._socket.setsockopt(SOL_NETLINK, NETLINK_ADD_MEMBERSHIP, _NFTABLES_GROUP)
            for listener in self._listeners:
                listener(False)

    def _ignore_own_changes(self) -> None:
        """In the kernel, or our own changes would overflow the socket."""
        program = [(_LOAD_WORD, 0, 0, _SENDER_OFFSET)]
        for port in self._own_ports:
            program += [(_JUMP_IF_EQUAL, 0, 1, socket.htonl(port)), (_RETURN, 0, 0, 0)]
        program.append((_RETURN, 0, 0, 0xFFFFFFFF))
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *op) for op in program))
        option = struct.pack("HP", len(program), ctypes.addressof(code))
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, option)


def _concerns(data: bytes, table: Table) -> bool:
    """Between a notice's family and its table's name stands the ruleset's generation."""
    family, name = table.start[0], table.start[4:]
    return name in data and any(
        message.body[0] == family and message.body.startswith(name, 4) for message in messages(data)
    )
