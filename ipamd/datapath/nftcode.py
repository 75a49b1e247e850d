"""nftables as netlink messages, for rules that an ADD must make without running `nft`.

A rule is a run of expressions, each of which loads, tests or stores register 1. The numbers are
those of linux/netfilter/nf_tables.h. pyroute2 has no class for several of these expressions.
"""

import struct
import sys
from collections.abc import Iterator

from pyroute2.netlink import NLM_F_APPEND, NLM_F_CREATE, NLM_F_EXCL

from ipamd.datapath.family import AF, Ip
from ipamd.datapath.netlink import Netlink, attributes, request

PREROUTING, OUTPUT = 0, 3
MARK, IN_LINK, OUT_LINK, PROTOCOL = 3, 4, 5, 16  # of a packet
STATE, DIRECTION = 0, 1  # of a connection, which has a MARK too
INVALID, ESTABLISHED, RELATED, NEW, UNTRACKED = 1, 2, 4, 8, 64
NETWORK_HEADER, TRANSPORT_HEADER = 1, 2

_SUBSYSTEM = 10
_BATCH_BEGIN, _BATCH_END = 16, 17
_NEW_TABLE, _DELETE_TABLE, _NEW_CHAIN, _NEW_RULE, _GET_RULE, _NEW_SET = 0, 2, 3, 6, 7, 9
_RULE_TABLE, _RULE_COMMENT = 1, 7
_MANGLE_PRIORITY = -150
_DROP, _ACCEPT, _GOTO = 0, 1, -4


def _fields(*fields: tuple[int, int | str | bytes]) -> bytes:
    encoded = b""
    for kind, value in fields:
        if isinstance(value, int):
            value = value.to_bytes(4, signed=value < 0)
        elif isinstance(value, str):
            value = value.encode() + b"\0"
        encoded += struct.pack("=HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)
    return encoded


def _expression(name: str, *fields: tuple[int, int | str | bytes]) -> bytes:
    return _fields((1, _fields((1, name), (2, _fields(*fields)))))


def _data(value: bytes) -> bytes:
    return _fields((1, value))


def word(value: int) -> bytes:
    """A mark, a state or a link's index as a register holds it."""
    return value.to_bytes(4, sys.byteorder)


def packet(key: int) -> bytes:
    return _expression("meta", (1, 1), (2, key))


def connection(key: int) -> bytes:
    return _expression("ct", (1, 1), (2, key))


def header(base: int, offset: int, size: int) -> bytes:
    return _expression("payload", (1, 1), (2, base), (3, offset), (4, size))


def link_back() -> bytes:
    """The link on which the packet arrived if the route to its source leads there, or else 0."""
    return _expression("fib", (1, 1), (2, 1), (3, 1 | 8))


def equals(value: bytes) -> bytes:
    return _expression("cmp", (1, 1), (2, 0), (3, _data(value)))


def differs(value: bytes) -> bytes:
    return _expression("cmp", (1, 1), (2, 1), (3, _data(value)))


def masked(mask: bytes, flip: bytes = b"") -> bytes:
    flip = flip or bytes(len(mask))
    return _expression(
        "bitwise", (1, 1), (2, 1), (3, len(mask)), (4, _data(mask)), (5, _data(flip))
    )


def has_any(bits: int) -> bytes:
    return masked(word(bits)) + differs(word(0))


def mark_packet(bit: int) -> bytes:
    return packet(MARK) + _with(bit) + _expression("meta", (2, MARK), (3, 1))


def mark_connection(bit: int) -> bytes:
    return connection(MARK) + _with(bit) + _expression("ct", (2, MARK), (4, 1))


def _with(bit: int) -> bytes:
    return masked(word(bit ^ 0xFFFFFFFF), word(bit))


def is_in(name: str) -> bytes:
    return _expression("lookup", (1, name), (2, 1))


def keep_in(name: str) -> bytes:
    """Adds the register to a set, or starts its time there anew."""
    return _expression("dynset", (1, name), (3, 1), (4, 1))


def copy_to(gateway: Ip, ifindex: int) -> bytes:
    return (
        _expression("immediate", (1, 1), (2, _data(gateway.packed)))
        + _expression("immediate", (1, 2), (2, _data(word(ifindex))))
        + _expression("dup", (1, 1), (2, 2))
    )


def _verdict(*fields: tuple[int, int | str]) -> bytes:
    return _expression("immediate", (1, 0), (2, _fields((2, _fields(*fields)))))


def goto(chain: str) -> bytes:
    return _verdict((1, _GOTO), (2, chain))


ACCEPT, DROP = _verdict((1, _ACCEPT)), _verdict((1, _DROP))


class Table:
    """Gives the messages that make and delete one table."""

    def __init__(self, family: int, name: str) -> None:
        self._start = bytes([AF[family], 0, 0, 0]) + _fields((1, name))
        self._name = name

    def create(self) -> bytes:
        return self._message(_NEW_TABLE, NLM_F_CREATE | NLM_F_EXCL)

    def delete(self) -> bytes:
        return self._message(_DELETE_TABLE, 0)

    def chain(self, name: str, hook: int | None) -> bytes:
        """At OUTPUT, a packet whose mark it changes is routed again."""
        if hook is None:
            return self._message(_NEW_CHAIN, NLM_F_CREATE, (3, name))
        place = _fields((1, hook), (2, _MANGLE_PRIORITY))
        kind = "route" if hook == OUTPUT else "filter"
        return self._message(_NEW_CHAIN, NLM_F_CREATE, (3, name), (4, place), (7, kind))

    def ports(self, name: str, seconds: int) -> bytes:
        """A set that rules fill, and whose members expire."""
        shape = (3, 0x10 | 0x20), (4, 13), (5, 2), (9, _fields((1, 65536))), (10, 1)
        timeout = (seconds * 1000).to_bytes(8)
        return self._message(_NEW_SET, NLM_F_CREATE, (2, name), *shape, (11, timeout))

    def rule(self, chain: str, comment: str, expressions: bytes) -> bytes:
        note = bytes([0, len(comment) + 1]) + comment.encode() + b"\0"
        fields = (2, chain), (4, expressions), (_RULE_COMMENT, note)
        return self._message(_NEW_RULE, NLM_F_CREATE | NLM_F_APPEND, *fields)

    def comments(self, netfilter: Netlink) -> Iterator[str]:
        """Of the rules that the kernel has in it."""
        for body in netfilter.dump(_SUBSYSTEM << 8 | _GET_RULE, self._start[:4]):
            found = attributes(body, 4)
            if found[_RULE_TABLE] == self._name.encode() + b"\0":
                yield found.get(_RULE_COMMENT, b"")[2:-1].decode(errors="replace")

    def _message(self, kind: int, flags: int, *fields: tuple[int, int | str | bytes]) -> bytes:
        return request(_SUBSYSTEM << 8 | kind, self._start + _fields(*fields), flags)


def transaction(*messages: bytes) -> list[bytes]:
    """The kernel takes all of them or none. They must fit in one of `Netlink`'s batches."""
    subsystem = bytes([0, 0, 0, _SUBSYSTEM])
    return [request(_BATCH_BEGIN, subsystem), *messages, request(_BATCH_END, subsystem)]
