"""A netlink socket that sends requests in batches and reads dumps.

pyroute2 encodes the requests (see `template`), but its sockets are too slow for the thread that
answers ADDs. They pass each message through an event loop, and decode every attribute of a dump.
"""

import contextlib
import errno
import fcntl
import os
import socket
import struct
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from pyroute2.netlink import NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR

from ipamd.errors import KernelError

HEADER = struct.Struct("=IHHII")
_ATTRIBUTE = struct.Struct("=HH")
_SOL_NETLINK, _NETLINK_CAP_ACK, _NETLINK_EXT_ACK, _NETLINK_GET_STRICT_CHK = 270, 10, 11, 12
_NLMSGERR_ATTR_MSG = 1
# Batches are limited, because each error reply uses space in the receive buffer until it is read.
_BATCH = 64
_DUMP_ATTEMPTS = 50
_SEARCH_ATTEMPTS = 3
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


def malformed(what: str) -> KernelError:
    return KernelError(f"a netlink {what} is malformed", "report it, with the kernel's version")


def messages(data: bytes) -> Iterator[Message]:
    at, end = 0, len(data)
    while at < end:
        if end - at < HEADER.size:
            raise malformed("message")
        size, kind, flags, sequence, port = HEADER.unpack_from(data, at)
        if not HEADER.size <= size <= end - at:
            raise malformed("message")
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
    return dict(attribute_list(body, at))


def attribute_list(body: bytes, at: int = 0) -> Iterator[tuple[int, bytes]]:
    """Like `attributes`, but for a list in which the same type can occur more than once."""
    while at + 4 <= len(body):
        size, kind = _ATTRIBUTE.unpack_from(body, at)
        if size < 4:
            raise malformed("attribute")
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

    def ask_for_filtered_dumps(self) -> None:
        """Before Linux 4.20 the kernel ignores a dump's filters, so callers must filter too."""
        with contextlib.suppress(OSError):
            self.socket.setsockopt(_SOL_NETLINK, _NETLINK_GET_STRICT_CHK, 1)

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

    def dump(
        self, kind: int, selector: bytes, keep: Callable[[bytes], object] = bool
    ) -> list[bytes]:
        """Returns the message bodies of a dump. Retries if a change interrupted the dump."""
        for _ in range(_DUMP_ATTEMPTS):
            kept, whole = self._dump_once(kind, selector, keep)
            if whole:
                return kept
        raise KernelError(
            f"{_DUMP_ATTEMPTS} netlink dumps in a row were interrupted by changes",
            "find what keeps changing links or addresses, with `ip monitor`",
            errno.EINTR,
        )

    def search(self, kind: int, selector: bytes, keep: Callable[[bytes], object]) -> list[bytes]:
        """Like `dump`, for a long list that other software may change without a pause.

        An interrupted dump can skip an entry, so this joins the results of a few. An entry may
        then be there twice, or may just have been deleted.
        """
        joined = []
        for _ in range(_SEARCH_ATTEMPTS):
            kept, whole = self._dump_once(kind, selector, keep)
            if whole:
                return kept
            joined += kept
        return joined

    def bodies(self, kind: int, selector: bytes) -> Iterator[bytes]:
        """Like `stream`, for a caller that needs only the entries."""
        return (each.body for each in self.stream(kind, selector) if each.kind != NLMSG_DONE)

    def stream(self, kind: int, selector: bytes) -> Iterator[Message]:
        """Yields a dump's messages, including NLMSG_DONE. The caller must read all of them."""
        self.socket.send(request(kind, selector, NLM_F_DUMP))
        while True:
            for message in messages(self.socket.recv(65536)):
                # NLMSG_DONE begins with the error that ended the dump, if one did.
                if message.kind in (NLMSG_ERROR, NLMSG_DONE) and any(message.body[:4]):
                    raise _failure("list its state", _refusal(message))
                yield message
                if message.kind == NLMSG_DONE:
                    return

    def _dump_once(
        self, kind: int, selector: bytes, keep: Callable[[bytes], object]
    ) -> tuple[list[bytes], bool]:
        kept, whole = [], True
        for message in self.stream(kind, selector):
            whole &= not message.flags & NLM_F_DUMP_INTR
            if message.kind != NLMSG_DONE and keep(message.body):
                kept.append(message.body)
        return kept, whole


def _refusal(message: Message) -> Refusal:
    number = -struct.unpack_from("=i", message.body)[0]
    text = os.strerror(number)
    request_header = HEADER.size if message.kind == NLMSG_ERROR else 0
    if detail := attributes(message.body, 4 + request_header).get(_NLMSGERR_ATTR_MSG):
        text += ": " + detail.rstrip(b"\0").decode(errors="replace")
    return Refusal(message.sequence, number, text)


def _failure(what: str, refusal: Refusal) -> KernelError:
    remedy = (
        "run ipamd as root, with CAP_NET_ADMIN and CAP_SYS_ADMIN"
        if refusal.errno == errno.EPERM
        else "look at `dmesg` and `ip link` on the node"
    )
    return KernelError(f"the kernel refused to {what} ({refusal.text})", remedy, refusal.errno)
