"""nftables as netlink messages, for rules that an ADD must make without running `nft`.

A rule is a run of expressions, each of which loads, tests or stores the first register. The numbers
are those of linux/netfilter/nf_tables.h. pyroute2 has no class for several of these expressions,
and takes far longer over the elements of a large set.
"""

import struct
import sys
from collections.abc import Iterator

from pyroute2.netlink import NLM_F_APPEND, NLM_F_CREATE, NLM_F_EXCL

from ipamd.datapath.family import AF, Ip
from ipamd.datapath.netlink import Netlink, attributes, request

INET = 1  # the family of a table for both IPv4 and IPv6
PREROUTING, INPUT, OUTPUT, POSTROUTING = 0, 1, 3, 4
MARK, IN_LINK, OUT_LINK, IN_LINK_NAME, FAMILY, PROTOCOL = 3, 4, 5, 6, 15, 16  # of a packet
STATE, DIRECTION = 0, 1  # of a connection, which has a MARK too
INVALID, ESTABLISHED, RELATED, NEW, UNTRACKED = 1, 2, 4, 8, 64
NETWORK_HEADER, TRANSPORT_HEADER = 1, 2
FIRST_REGISTER = 8  # of those that hold 32 bits each
JUMP = -3

NEW_TABLE, GET_TABLE, DELETE_TABLE, NEW_CHAIN, GET_CHAIN, DELETE_CHAIN = range(6)
NEW_RULE, GET_RULE, DELETE_RULE, NEW_SET, GET_SET, DELETE_SET = range(6, 12)
NEW_ELEMENTS, DELETE_ELEMENTS, NEW_OBJECT, GET_OBJECT = 12, 14, 18, 19

Attribute = tuple[int, int | str | bytes]

_SUBSYSTEM = 10
_BATCH_BEGIN, _BATCH_END = 16, 17
_GET_GENERATION = 16
_RULE_COMMENT, _COMMENT_BYTES = 7, 127
_MANGLE_PRIORITY = -150
_DROP, _ACCEPT, _GOTO = 0, 1, -4
_AT_MOST, _AT_LEAST = 3, 5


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
    """A mark, a state or a link's index as a register holds it."""
    return value.to_bytes(4, sys.byteorder)


def packet(key: int, register: int = FIRST_REGISTER) -> bytes:
    return expression("meta", (1, register), (2, key))


def connection(key: int) -> bytes:
    return expression("ct", (1, 1), (2, key))


def header(base: int, offset: int, size: int, register: int = FIRST_REGISTER) -> bytes:
    return expression("payload", (1, register), (2, base), (3, offset), (4, size))


def link_back() -> bytes:
    """The link on which the packet arrived if the route to its source leads there, or else 0."""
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


def mark_packet(bit: int) -> bytes:
    return packet(MARK) + _with(bit) + expression("meta", (2, MARK), (3, 1))


def mark_connection(bit: int) -> bytes:
    return connection(MARK) + _with(bit) + expression("ct", (2, MARK), (4, 1))


def _with(bit: int) -> bytes:
    return masked(word(bit ^ 0xFFFFFFFF), word(bit))


def is_in(name: str) -> bytes:
    return expression("lookup", (1, name), (2, 1))


def keep_in(name: str) -> bytes:
    """Adds the register to a set, or starts its time there anew."""
    return expression("dynset", (1, name), (3, 1), (4, 1))


def copy_to(gateway: Ip, ifindex: int) -> bytes:
    return (
        expression("immediate", (1, 1), (2, data(gateway.packed)))
        + expression("immediate", (1, 2), (2, data(word(ifindex))))
        + expression("dup", (1, 1), (2, 2))
    )


def verdict(code: int, chain: str = "") -> bytes:
    """As data, for a map or for a rule."""
    return encode((2, encode((1, code), (2, chain)) if chain else encode((1, code))))


def _then(code: int, chain: str = "") -> bytes:
    return expression("immediate", (1, 0), (2, verdict(code, chain)))


def goto(chain: str) -> bytes:
    return _then(_GOTO, chain)


def jump(chain: str) -> bytes:
    return _then(JUMP, chain)


ACCEPT, DROP = _then(_ACCEPT), _then(_DROP)


class Table:
    """Gives the messages about one table."""

    def __init__(self, family: int, name: str) -> None:
        """`family` is 4, 6 or INET."""
        # Every message begins with this, which names its table.
        self.start = bytes([AF.get(family, family), 0, 0, 0]) + encode((1, name))

    def create(self, exclusively: bool = True) -> bytes:
        return self.message(NEW_TABLE, NLM_F_CREATE | NLM_F_EXCL * exclusively, (2, 0))

    def delete(self) -> bytes:
        return self.message(DELETE_TABLE, 0)

    def chain(self, name: str, hook: int | None = None, priority: int = _MANGLE_PRIORITY) -> bytes:
        """At OUTPUT, a packet whose mark it changes is routed again."""
        if hook is None:
            return self.message(NEW_CHAIN, NLM_F_CREATE, (3, name))
        place = encode((1, hook), (2, priority))
        kind = "route" if hook == OUTPUT else "filter"
        return self.message(NEW_CHAIN, NLM_F_CREATE, (3, name), (4, place), (5, _ACCEPT), (7, kind))

    def ports(self, name: str, seconds: int) -> bytes:
        """A set that rules fill, and whose members expire."""
        shape = (3, 0x10 | 0x20), (4, 13), (5, 2), (9, encode((1, 65536))), (10, 1)
        timeout = (seconds * 1000).to_bytes(8)
        return self.message(NEW_SET, NLM_F_CREATE, (2, name), *shape, (11, timeout))

    def rule(self, chain: str, comment: str, expressions: bytes) -> bytes:
        text = comment.encode()[:_COMMENT_BYTES] + b"\0"
        note = [(_RULE_COMMENT, bytes([0, len(text)]) + text)] if comment else []
        flags = NLM_F_CREATE | NLM_F_APPEND
        return self.message(NEW_RULE, flags, (2, chain), (4, expressions), *note)

    def comments(self, netfilter: Netlink) -> Iterator[str]:
        """Of the rules that the kernel has in it."""
        for body in self.dump(netfilter, GET_RULE):
            yield attributes(body, 4).get(_RULE_COMMENT, b"")[2:-1].decode(errors="replace")

    def dump(self, netfilter: Netlink, kind: int) -> list[bytes]:
        """The kernel does not filter every kind of dump by table."""
        bodies = netfilter.dump(_SUBSYSTEM << 8 | kind, self.start)
        return [
            body
            for body in bodies
            if body[0] == self.start[0] and body.startswith(self.start[4:], 4)
        ]

    def message(self, kind: int, flags: int, *fields: Attribute) -> bytes:
        return request(_SUBSYSTEM << 8 | kind, self.start + encode(*fields), flags)


def generation(netlink: Netlink) -> int:
    """Counts the transactions that have changed anything, in any table of the namespace."""
    query = request(_SUBSYSTEM << 8 | _GET_GENERATION, bytes(4))
    return int.from_bytes(attributes(netlink.get("give its rules' generation", query), 4)[1])


def transaction(*messages: bytes) -> list[bytes]:
    """The kernel takes all of them or none. They must be sent in one piece."""
    subsystem = bytes([0, 0, 0, _SUBSYSTEM])
    return [request(_BATCH_BEGIN, subsystem), *messages, request(_BATCH_END, subsystem)]
