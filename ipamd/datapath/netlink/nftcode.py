"""Encodes nftables rules as netlink messages, so that the daemon needs no `nft` program.

A rule is a sequence of expressions. Most load, test or store the first register. The numbers come
from linux/netfilter/nf_tables.h. pyroute2 is not used because it lacks several of these
expressions, and is much slower at encoding a large set.
"""

import contextlib
import errno
import os
import socket
import struct
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pyroute2.netlink import NLM_F_APPEND, NLM_F_CREATE, NLM_F_EXCL

from ipamd.datapath.family import AF, Ip
from ipamd.datapath.netlink.sockets import Netlink, attribute_list, attributes, messages, request
from ipamd.errors import KernelError, is_host_shortage

INET = 1  # the family of a table for both IPv4 and IPv6
PREROUTING, INPUT, FORWARD, OUTPUT, POSTROUTING = range(5)
MARK, IN_LINK, OUT_LINK, IN_LINK_NAME, OUT_LINK_NAME = range(3, 8)  # `meta` keys
FAMILY, PROTOCOL = 15, 16
STATE, DIRECTION, STATUS = range(3)  # `ct` keys; MARK is valid here too
INVALID, ESTABLISHED, RELATED, NEW, UNTRACKED = 1, 2, 4, 8, 64
NETWORK_HEADER, TRANSPORT_HEADER = 1, 2
FIRST_REGISTER = 8  # the first 32-bit register
JUMP = -3

NEW_TABLE, GET_TABLE, DELETE_TABLE, NEW_CHAIN, GET_CHAIN, DELETE_CHAIN = range(6)
NEW_RULE, GET_RULE, DELETE_RULE, NEW_SET, GET_SET, DELETE_SET = range(6, 12)
NEW_ELEMENTS, DELETE_ELEMENTS, NEW_OBJECT, GET_OBJECT = 12, 14, 18, 19

Attribute = tuple[int, int | str | bytes]

_SUBSYSTEM = 10
_BATCH_BEGIN, _BATCH_END = 16, 17
_GET_GENERATION = 16
_RULE_COMMENT, _COMMENT_BYTES = 7, 127
_DROP, _ACCEPT, _GOTO, _RETURN = 0, 1, -4, -5
_DORMANT = 1
_SO_SNDBUFFORCE = 32
_AT_MOST, _AT_LEAST = 3, 5
_ADDRESS_OFFSETS = {"source": {4: 12, 6: 8}, "destination": {4: 16, 6: 24}}  # in the IP header


def encode(*fields: Attribute) -> bytes:
    encoded = b""
    for kind, value in fields:
        if isinstance(value, int):
            value = value.to_bytes(4, signed=value < 0)
        elif isinstance(value, str):
            value = value.encode() + b"\0"
        encoded += struct.pack("=HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)
    return encoded


def expression(name: str, *fields: Attribute) -> bytes:
    return encode((1, encode((1, name), (2, encode(*fields)))))


def data(value: bytes) -> bytes:
    return encode((1, value))


def word(value: int) -> bytes:
    """Encodes a mark, a state or a link index in host byte order, as registers hold them."""
    return value.to_bytes(4, sys.byteorder)


def packet(key: int, register: int = FIRST_REGISTER) -> bytes:
    return expression("meta", (1, register), (2, key))


def connection(key: int) -> bytes:
    return expression("ct", (1, 1), (2, key))


def header(base: int, offset: int, size: int, register: int = FIRST_REGISTER) -> bytes:
    return expression("payload", (1, register), (2, base), (3, offset), (4, size))


def address(which: str, family: int, register: int = FIRST_REGISTER) -> bytes:
    """Loads the packet's "source" or "destination" address."""
    size = 4 if family == 4 else 16
    return header(NETWORK_HEADER, _ADDRESS_OFFSETS[which][family], size, register)


def protocol(number: int) -> bytes:
    return packet(PROTOCOL) + equals(bytes([number]))


def link_back() -> bytes:
    """A reverse path check: loads the input link if the route to the source uses it, else 0."""
    return expression("fib", (1, 1), (2, 1), (3, 1 | 8))


def equals(value: bytes) -> bytes:
    return expression("cmp", (1, 1), (2, 0), (3, data(value)))


def differs(value: bytes) -> bytes:
    return expression("cmp", (1, 1), (2, 1), (3, data(value)))


def between(first: bytes, last: bytes) -> bytes:
    if first == last:
        return equals(first)
    bounds = ((_AT_LEAST, first), (_AT_MOST, last))
    return b"".join(expression("cmp", (1, 1), (2, how), (3, data(end))) for how, end in bounds)


def masked(mask: bytes, flip: bytes = b"") -> bytes:
    flip = flip or bytes(len(mask))
    return expression("bitwise", (1, 1), (2, 1), (3, len(mask)), (4, data(mask)), (5, data(flip)))


def has_any(bits: int) -> bytes:
    return masked(word(bits)) + differs(word(0))


def mark_packet(value: int, mask: int = 0) -> bytes:
    """Sets the masked bits of the mark to `value`. Without a mask, ORs `value` into the mark."""
    return packet(MARK) + _set_bits(value, mask) + expression("meta", (2, MARK), (3, 1))


def mark_connection(value: int, mask: int = 0) -> bytes:
    return connection(MARK) + _set_bits(value, mask) + expression("ct", (2, MARK), (4, 1))


def _set_bits(value: int, mask: int) -> bytes:
    return masked(word((mask or value) ^ 0xFFFFFFFF), word(value))


def is_in(name: str) -> bytes:
    return expression("lookup", (1, name), (2, 1))


def keep_in(name: str) -> bytes:
    """Adds the register's value to a set. If it is already there, restarts its timeout."""
    return expression("dynset", (1, name), (3, 1), (4, 1))


def copy_to(gateway: Ip, ifindex: int) -> bytes:
    return (
        expression("immediate", (1, 1), (2, data(gateway.packed)))
        + expression("immediate", (1, 2), (2, data(word(ifindex))))
        + expression("dup", (1, 1), (2, 2))
    )


def verdict(code: int, chain: str = "") -> bytes:
    """Encodes a verdict as data, for use in a verdict map or a rule."""
    return encode((2, encode((1, code), (2, chain)) if chain else encode((1, code))))


def _verdict_expression(code: int, chain: str = "") -> bytes:
    return expression("immediate", (1, 0), (2, verdict(code, chain)))


def goto(chain: str) -> bytes:
    return _verdict_expression(_GOTO, chain)


def jump(chain: str) -> bytes:
    return _verdict_expression(JUMP, chain)


ACCEPT, DROP, RETURN = map(_verdict_expression, (_ACCEPT, _DROP, _RETURN))
_COUNTER = encode((1, "counter"))  # how an expression that counts packets begins
_CHAIN_COUNTERS = 8  # NFTA_CHAIN_COUNTERS


class Hook(NamedTuple):
    number: int
    priority: int
    kind: str = "filter"  # or "nat"; or "route", which routes a packet again if its mark changes


class FoundChain(NamedTuple):
    hook: Hook | None
    drops: bool  # the chain's policy is DROP


class FoundRule(NamedTuple):
    handle: bytes
    comment: str
    compared: list[bytes]  # the operands of its `cmp` expressions

    @property
    def summary(self) -> tuple[str, list[bytes]]:
        return self.comment, self.compared


class Table:
    """Builds the messages that change one table, and reads the table from the kernel."""

    def __init__(self, family: int, name: str) -> None:
        """`family` is 4, 6 or INET."""
        # Every message about this table begins with its family and its name.
        self.start = bytes([AF.get(family, family), 0, 0, 0]) + encode((1, name))

    def create(self, exclusively: bool = True) -> bytes:
        return self.message(NEW_TABLE, NLM_F_CREATE | NLM_F_EXCL * exclusively, (2, 0))

    def delete(self) -> bytes:
        return self.message(DELETE_TABLE, 0)

    def chain(self, name: str, hook: Hook | None = None) -> bytes:
        if hook is None:
            return self.message(NEW_CHAIN, NLM_F_CREATE, (3, name))
        place = (4, encode((1, hook.number), (2, hook.priority)))
        return self.message(NEW_CHAIN, NLM_F_CREATE, (3, name), place, (5, _ACCEPT), (7, hook.kind))

    def delete_chain(self, name: str) -> bytes:
        """Deletes the chain's rules too."""
        return self.message(DELETE_CHAIN, 0, (3, name))

    def delete_all_rules(self, chain: str = "") -> bytes:
        return self.message(DELETE_RULE, 0, *([(2, chain)] if chain else []))

    def delete_rule(self, chain: str, handle: bytes) -> bytes:
        return self.message(DELETE_RULE, 0, (2, chain), (3, handle))

    def ports(self, name: str, seconds: int) -> bytes:
        """Creates a set of ports that rules add to. Each element expires after `seconds`."""
        shape = (3, 0x10 | 0x20), (4, 13), (5, 2), (9, encode((1, 65536))), (10, 1)
        timeout = (seconds * 1000).to_bytes(8)
        return self.message(NEW_SET, NLM_F_CREATE, (2, name), *shape, (11, timeout))

    def rule(self, chain: str, comment: str, expressions: bytes) -> bytes:
        encoded = comment.encode()[:_COMMENT_BYTES] + b"\0"
        note = [(_RULE_COMMENT, bytes([0, len(encoded)]) + encoded)] if comment else []
        flags = NLM_F_CREATE | NLM_F_APPEND
        return self.message(NEW_RULE, flags, (2, chain), (4, expressions), *note)

    def exists(self, netfilter: Netlink) -> bool:
        return self._find(netfilter, GET_TABLE) is not None

    def is_active(self, netfilter: Netlink) -> bool:
        found = self._find(netfilter, GET_TABLE)
        return found is not None and not int.from_bytes(found[2]) & _DORMANT

    def find_chain(self, netfilter: Netlink, name: str) -> FoundChain | None:
        found = self._find(netfilter, GET_CHAIN, (3, name))
        if found is None or 4 not in found:
            return None if found is None else FoundChain(None, False)
        number, priority = (int.from_bytes(attributes(found[4])[n], signed=True) for n in (1, 2))
        return FoundChain(Hook(number, priority, text(found[7])), int.from_bytes(found[5]) == _DROP)

    def chain_names(self, netfilter: Netlink) -> list[str]:
        return [text(attributes(body, 4)[3]) for body in self.dump(netfilter, GET_CHAIN)]

    def rules(self, netfilter: Netlink, chain: str = "") -> Iterator[FoundRule]:
        """Returns the rules of one chain, or of the whole table if `chain` is empty."""
        for body in self.dump(netfilter, GET_RULE, *([(2, chain)] if chain else [])):
            found = attributes(body, 4)
            comment = text(found.get(_RULE_COMMENT, b"")[2:])
            yield FoundRule(found[3], *summary(comment, found.get(4, b"")))

    def contents(self, netfilter: Netlink, chain: str) -> Iterator[bytes]:
        """The kernel's description of a chain and its rules, without the counters of packets."""
        if (found := self._find(netfilter, GET_CHAIN, (3, chain))) is None:
            return
        yield from (value for kind, value in found.items() if kind != _CHAIN_COUNTERS)
        for body in netfilter.bodies(_SUBSYSTEM << 8 | GET_RULE, self.start + encode((2, chain))):
            rule = attributes(body, 4)
            steps = attribute_list(rule.pop(4, b""))
            yield from (step for _, step in steps if not step.startswith(_COUNTER))
            yield from rule.values()

    def _find(self, netfilter: Netlink, kind: int, *fields: Attribute) -> dict[int, bytes] | None:
        try:
            return attributes(netfilter.get("read a table", self.message(kind, 0, *fields)), 4)
        except KernelError as error:
            if is_host_shortage(error):
                raise
            return None  # not found, or the kernel has no nftables

    def dump(self, netfilter: Netlink, kind: int, *fields: Attribute) -> list[bytes]:
        """Filters by table here too, because the kernel does not for every kind of dump."""
        query = self.start + encode(*fields)
        return netfilter.dump(_SUBSYSTEM << 8 | kind, query, self.is_named_in)

    def is_named_in(self, body: bytes) -> bool:
        """Compares family and name. It skips the bytes between them, which hold a generation."""
        return body[0] == self.start[0] and body.startswith(self.start[4:], 4)

    def message(self, kind: int, flags: int, *fields: Attribute) -> bytes:
        return request(_SUBSYSTEM << 8 | kind, self.start + encode(*fields), flags)


def text(attribute: bytes) -> str:
    return attribute.partition(b"\0")[0].decode(errors="replace")


def summary(comment: str, expressions: bytes) -> tuple[str, list[bytes]]:
    """Returns a rule's comment and `cmp` operands. iptables-nft stores a comment as a match."""
    compared = []
    for _, element in attribute_list(expressions):
        parts = attributes(element)
        name, fields = text(parts[1]), attributes(parts.get(2, b""))
        if name == "cmp":
            compared.append(attributes(fields[3])[1])
        elif name == "match" and text(fields[1]) == "comment":
            comment = text(fields[3])
    return comment, compared


def generation(netlink: Netlink) -> int:
    """A counter that increases whenever any table in the network namespace changes."""
    query = request(_SUBSYSTEM << 8 | _GET_GENERATION, bytes(4))
    return int.from_bytes(attributes(netlink.get("give its rules' generation", query), 4)[1])


def transaction(*requests: bytes) -> list[bytes]:
    """The kernel applies all the requests or none. Send the result in a single datagram."""
    subsystem = bytes([0, 0, 0, _SUBSYSTEM])
    return [request(_BATCH_BEGIN, subsystem), *requests, request(_BATCH_END, subsystem)]


def commit(
    netlink: Netlink, requests: Iterable[bytes], what: str, remedy: str = "run ipamd as root"
) -> None:
    """Sends a transaction of any size in one datagram. The kernel replies only with errors."""
    batch = b"".join(transaction(*requests))
    own, number = netlink.socket, 0
    try:
        # getsockopt(SO_SNDBUF) returns twice the size that was set.
        if 2 * (room := len(batch) + 4096) > own.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF):
            own.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, room)
            with contextlib.suppress(PermissionError):  # in a user namespace
                own.setsockopt(socket.SOL_SOCKET, _SO_SNDBUFFORCE, room)
        own.send(batch)
    except OSError as error:
        number = error.errno or errno.EIO
    while True:
        try:
            answer = next(messages(own.recv(4096, socket.MSG_DONTWAIT)))
            if number in (0, errno.ENOBUFS):
                number = -struct.unpack_from("=i", answer.body)[0]
        except BlockingIOError:
            break
        except OSError as error:  # ENOBUFS: more errors than the socket's buffer holds
            if error.errno != errno.ENOBUFS:
                raise
            number = number or errno.ENOBUFS
    if number:
        raise KernelError(f"the kernel refused to {what} ({os.strerror(number)})", remedy, number)
