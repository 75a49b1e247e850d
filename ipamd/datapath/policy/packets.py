"""Receives packets from the policy table: copies by NFLOG, and DNS answers by a netfilter queue.

The numbers come from linux/netfilter/nfnetlink_log.h and nfnetlink_queue.h.
"""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from pyroute2.netlink import NETLINK_NETFILTER, NLMSG_ERROR, SOL_NETLINK

from ipamd.datapath.netlink import nftcode as nft
from ipamd.datapath.netlink.sockets import attributes, messages, request
from ipamd.datapath.policy.to_daemon import NUMBER
from ipamd.errors import KernelError
from ipamd.policy.api import PROTOCOLS, Packed

_QUEUE, _LOG = 3 << 8, 4 << 8  # subsystems. In both, a packet's message has type 0
_QUEUE_VERDICT, _QUEUE_CONFIG, _LOG_CONFIG = _QUEUE | 1, _QUEUE | 2, _LOG | 1
_ADDRESSED = bytes(2) + NUMBER.to_bytes(2)  # begins each message
_BIND, _COPY_PACKET, _FAIL_OPEN = 1, b"\2", 1
_LOG_IN_LINK, _LOG_PAYLOAD, _LOG_PREFIX = 4, 9, 10
_QUEUE_HEADER, _QUEUE_PAYLOAD = 1, 10
_NETLINK_NO_ENOBUFS, _SO_RCVBUFFORCE = 5, 33
_BUFFER_BYTES = 1 << 20
_LONGEST_QUEUE = 256
_IPV6_OPTIONS = (0, 43, 60)  # extension headers that give their length in units of 8 bytes


class Packet(NamedTuple):
    source: Packed
    destination: Packed
    protocol: int
    segment: bytes  # from the transport header on
    in_link: int = 0  # only a logged packet has it

    @property
    def ports(self) -> tuple[int, int] | None:
        if self.protocol not in PROTOCOLS.values() or len(self.segment) < 4:
            return None
        return int.from_bytes(self.segment[:2]), int.from_bytes(self.segment[2:4])


def parse(data: bytes) -> Packet | None:
    """None if the IP header is cut short."""
    if len(data) >= 20 and data[0] >> 4 == 4:
        is_later_fragment = int.from_bytes(data[6:8]) & 0x1FFF
        segment = b"" if is_later_fragment else data[4 * (data[0] & 15) :]
        return Packet(data[12:16], data[16:20], data[9], segment)
    if len(data) < 40:
        return None
    protocol, at = data[6], 40
    while protocol in _IPV6_OPTIONS and at + 2 <= len(data):
        protocol, at = data[at], at + 8 + 8 * data[at + 1]
    return Packet(data[8:24], data[24:40], protocol, data[at:])


class _Receiver:
    def __init__(self, what: str, kind: int, *configuration: nft.Attribute) -> None:
        self._socket = own = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER)
        own.setblocking(False)
        own.setsockopt(SOL_NETLINK, _NETLINK_NO_ENOBUFS, 1)
        with contextlib.suppress(PermissionError):  # in a user namespace
            own.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER_BYTES)
        own.send(request(kind, _ADDRESSED + nft.encode(*configuration)))
        # The kernel has answered by now if it refuses. Anything else is already a packet.
        with contextlib.suppress(BlockingIOError):
            first = own.recv(20, socket.MSG_PEEK)
            if struct.unpack_from("=H", first, 4)[0] == NLMSG_ERROR:
                own.close()
                number = -struct.unpack_from("=i", first, 16)[0]
                raise KernelError(
                    f"the kernel refused to {what} ({os.strerror(number)})",
                    f"see that no other program uses the NFLOG group or the queue {NUMBER}",
                    number,
                )

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def _receive(self, kind: int) -> list[dict[int, bytes]]:
        try:
            data = self._socket.recv(1 << 17)
        except BlockingIOError:
            return []
        return [attributes(each.body, 4) for each in messages(data) if each.kind == kind]


class LoggedPackets(_Receiver):
    def __init__(self) -> None:
        headers = (2, (128).to_bytes(4) + _COPY_PACKET + b"\0")
        # The kernel gathers packets for a tenth of a second, or until it has 50.
        batches = (3, 16384), (4, 10), (5, 50)
        super().__init__("log flows", _LOG_CONFIG, (1, bytes([_BIND])), headers, *batches)

    def read(self) -> Iterator[tuple[str, Packet]]:
        """One batch, if there is one. Each packet comes with the prefix of its rule."""
        for fields in self._receive(_LOG):
            if packet := parse(fields.get(_LOG_PAYLOAD, b"")):
                in_link = int.from_bytes(fields.get(_LOG_IN_LINK, b""))
                yield nft.text(fields.get(_LOG_PREFIX, b"")), packet._replace(in_link=in_link)


class QueuedPackets(_Receiver):
    """The kernel holds each packet until `release`. If the queue is full, packets skip it."""

    def __init__(self) -> None:
        bind, whole = (1, bytes([_BIND, 0, 0, 0])), (2, (0xFFFF).to_bytes(4) + _COPY_PACKET)
        limits = (3, _LONGEST_QUEUE), (4, _FAIL_OPEN), (5, _FAIL_OPEN)
        super().__init__("queue DNS answers", _QUEUE_CONFIG, bind, whole, *limits)

    def read(self) -> Iterator[tuple[bytes, Packet | None]]:
        """The next packet, if there is one, with its ID."""
        for fields in self._receive(_QUEUE):
            yield fields[_QUEUE_HEADER][:4], parse(fields.get(_QUEUE_PAYLOAD, b""))

    def release(self, packet_id: bytes, accept: bool) -> None:
        verdict = nft.encode((2, int(accept).to_bytes(4) + packet_id))
        self._socket.send(request(_QUEUE_VERDICT, _ADDRESSED + verdict))
