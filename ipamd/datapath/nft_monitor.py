"""The kernel's notices of what others do to our nftables table."""

import ctypes
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from pyroute2.netlink import (
    NETLINK_ADD_MEMBERSHIP,
    NETLINK_DROP_MEMBERSHIP,
    NETLINK_NETFILTER,
    SOL_NETLINK,
)

from ipamd.datapath.netlink import messages, pending
from ipamd.datapath.nftables import POLICY, POLICY_TABLE

_NFTABLES_GROUP = 7
_SO_ATTACH_FILTER = 26
_LOAD_WORD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_SENDER_OFFSET = 12
_NAME = POLICY_TABLE.encode()


class Meddling(NamedTuple):
    seen: bool
    possible: bool  # notices were lost, as when kube-proxy rewrites its own rules


class TableMonitor:
    def __init__(self, own_port: int) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER)
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        self._ignore(own_port)
        self._socket.bind((0, 1 << _NFTABLES_GROUP - 1))

    def fileno(self) -> int:
        return self._socket.fileno()

    def read(self) -> Meddling:
        seen = possible = False
        for data in pending(self._socket, 1024):
            if data is None:
                possible = True
                continue
            if not seen and _NAME in data:
                seen = any(_is_ours(message.body) for message in messages(data))
        return Meddling(seen, possible)

    @contextmanager
    def deaf(self) -> Iterator[None]:
        """For a large change of our own. What others do meanwhile goes unnoticed too.

        If anyone listens, the kernel takes 8 KiB for the notice of each element, and holds them
        all until the transaction ends. Only then does our filter throw them away.
        """
        self._socket.setsockopt(SOL_NETLINK, NETLINK_DROP_MEMBERSHIP, _NFTABLES_GROUP)
        try:
            yield
        finally:
            self._socket.setsockopt(SOL_NETLINK, NETLINK_ADD_MEMBERSHIP, _NFTABLES_GROUP)

    def _ignore(self, port: int) -> None:
        """In the kernel, or our own changes would overflow the socket."""
        program = (
            (_LOAD_WORD, 0, 0, _SENDER_OFFSET),
            (_JUMP_IF_EQUAL, 0, 1, socket.htonl(port)),
            (_RETURN, 0, 0, 0),
            (_RETURN, 0, 0, 0xFFFFFFFF),
        )
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *op) for op in program))
        option = struct.pack("HP", len(program), ctypes.addressof(code))
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, option)


def _is_ours(body: bytes) -> bool:
    """Between a notice's family and its table stands the ruleset's generation."""
    ours = POLICY.start
    return body[0] == ours[0] and body[4 : len(ours)] == ours[4:]
