"""A netlink socket that sends requests in batches and reads dumps.

pyroute2 encodes the requests (see `template`), but its sockets are too slow for the thread that
answers ADDs. They pass each message through an event loop, and decode every attribute of a dump.
"""

import errno
import fcntl
import os
import socket
import struct
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from pyroute2.netlink import NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR

from ipamd.errors import KernelError

HEADER = struct.Struct("=IHHII")
_ATTRIBUTE = struct.Struct("=HH")
_SOL_NETLINK, _NETLINK_CAP_ACK, _NETLINK_EXT_ACK = 270, 10, 11
_NLMSGERR_ATTR_MSG = 1
# Batches are limited, because each error reply uses space in the receive buffer until it is read.
_BATCH = 64
_DUMP_ATTEMPTS = 50
_SIOCGIFINDEX = 0x8933
_IFREQ = struct.Struct("=16si20x")


class Message(NamedTuple):
    kind: int
    flags: int
    sequence: int
    port: int
    body: bytes


class Refusal(NamedTuple):
    position: int
    errno: int
    text: str


def messages(data: bytes) -> Iterator[Message]:
    at = 0
    while at < len(data):
        size, kind, flags, sequence, port = HEADER.unpack_from(data, at)
        yield Message(kind, flags, sequence, port, data[at + HEADER.size : at + size])
        at += (size + 3) & ~3


def pending(listener: socket.socket, most: int) -> Iterator[bytes | None]:
    """Yields the datagrams queued on a non-blocking socket, and None if the kernel dropped some.

    `most` limits the number of reads, so that a flood of notifications cannot delay ADDs.
    """
    for _ in range(most):
        try:
            yield listener.recv(65536)
        except BlockingIOError:
            return
        except OSError as error:
            if error.errno != errno.ENOBUFS:
                raise
            yield None


def attributes(body: bytes, at: int = 0) -> dict[int, bytes]:
    found = {}
    while at < len(body):
        size, kind = _ATTRIBUTE.unpack_from(body, at)
        found[kind & 0x3FFF] = body[at + 4 : at + size]
        at += (size + 3) & ~3
    return found


def attribute_list(body: bytes) -> Iterator[tuple[int, bytes]]:
    """Like `attributes`, but for a list in which the same type can occur more than once."""
    at = 0
    while at < len(body):
        size, kind = _ATTRIBUTE.unpack_from(body, at)
        yield kind & 0x3FFF, body[at + 4 : at + size]
        at += (size + 3) & ~3


def request(kind: int, body: bytes, flags: int = 0) -> bytes:
    """Adds the netlink header to an encoded body."""
    return HEADER.pack(HEADER.size + len(body), kind, NLM_F_REQUEST | flags, 0, 0) + body


class Netlink:
    """A netlink socket. It stays in the network namespace in which it was created."""

    def __init__(self, protocol: int = socket.NETLINK_ROUTE) -> None:
        self.socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
        self.socket.setsockopt(_SOL_NETLINK, _NETLINK_CAP_ACK, 1)
        self.socket.setsockopt(_SOL_NETLINK, _NETLINK_EXT_ACK, 1)
        self.socket.bind((0, 0))

    @property
    def port(self) -> int:
        return int(self.socket.getsockname()[0])

    def close(self) -> None:
        self.socket.close()

    def ifindex(self, name: str) -> int:
        """Returns 0 if the link does not exist. That case is slow: the kernel runs modprobe."""
        try:
            answer = fcntl.ioctl(self.socket, _SIOCGIFINDEX, _IFREQ.pack(name.encode(), 0))
        except OSError:
            return 0
        return int(_IFREQ.unpack(answer)[1])

    def attempt(self, requests: Sequence[bytes]) -> list[Refusal]:
        """Sends all the requests, in order, and returns those that the kernel refused."""
        refusals = []
        for start in range(0, len(requests), _BATCH):
            numbered = enumerate(requests[start : start + _BATCH], start)
            self.socket.send(b"".join([r[:8] + struct.pack("=I", n) + r[12:] for n, r in numbered]))
            # The kernel processes the batch during send(), so all errors are already queued.
            while True:
                try:
                    data = self.socket.recv(4096, socket.MSG_DONTWAIT)
                except BlockingIOError:
                    break
                refusals += [_refusal(message) for message in messages(data)]
        return refusals

    def change(self, what: str, requests: Sequence[bytes], tolerate: Collection[int] = ()) -> None:
        for refusal in self.attempt(requests):
            if refusal.errno not in tolerate:
                raise _failure(what, refusal)

    def get(self, what: str, query: bytes) -> bytes:
        """Sends a query that has a single reply, and returns the reply's body."""
        self.socket.send(query)
        answer = next(messages(self.socket.recv(65536)))
        if answer.kind == NLMSG_ERROR:
            raise _failure(what, _refusal(answer))
        return answer.body

    def dump(self, kind: int, selector: bytes) -> list[bytes]:
        """Returns the message bodies of a dump. Retries if a change interrupted the dump."""
        for _ in range(_DUMP_ATTEMPTS):
            dumped = list(self.stream(kind, selector))
            if not any(message.flags & NLM_F_DUMP_INTR for message in dumped):
                return [message.body for message in dumped[:-1]]
        raise KernelError(
            f"{_DUMP_ATTEMPTS} netlink dumps in a row were interrupted by changes",
            "find what keeps changing links or addresses, with `ip monitor`",
            errno.EINTR,
        )

    def stream(self, kind: int, selector: bytes) -> Iterator[Message]:
        """Yields a dump's messages, including NLMSG_DONE. The caller must read all of them."""
        self.socket.send(request(kind, selector, NLM_F_DUMP))
        while True:
            for message in messages(self.socket.recv(65536)):
                if message.kind == NLMSG_ERROR:
                    raise _failure("list its state", _refusal(message))
                yield message
                if message.kind == NLMSG_DONE:
                    return


def _refusal(message: Message) -> Refusal:
    number = -struct.unpack_from("=i", message.body)[0]
    text = os.strerror(number)
    if detail := attributes(message.body, 4 + HEADER.size).get(_NLMSGERR_ATTR_MSG):
        text += ": " + detail.rstrip(b"\0").decode(errors="replace")
    return Refusal(message.sequence, number, text)


def _failure(what: str, refusal: Refusal) -> KernelError:
    remedy = (
        "run ipamd as root, with CAP_NET_ADMIN and CAP_SYS_ADMIN"
        if refusal.errno == errno.EPERM
        else "look at `dmesg` and `ip link` on the node"
    )
    return KernelError(f"the kernel refused to {what} ({refusal.text})", remedy, refusal.errno)
