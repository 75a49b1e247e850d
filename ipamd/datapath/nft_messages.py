"""nf_tables' netlink messages and expressions, for our one table.

pyroute2 lacks several of these expressions, and takes far longer over the elements of a large set.
The numbers are those of linux/netfilter/nf_tables.h.
"""

import struct
import sys
from collections.abc import Iterable, Iterator, Sequence

from pyroute2.netlink import NLM_F_APPEND, NLM_F_CREATE

from ipamd.datapath.netlink import request
from ipamd.datapath.nftables import INET, POLICY_TABLE, SUBSYSTEM
from ipamd.policy.ruleset import Field, Set

NEW_TABLE, GET_TABLE, DELETE_TABLE, NEW_CHAIN, GET_CHAIN, DELETE_CHAIN = range(6)
NEW_RULE, GET_RULE, DELETE_RULE, NEW_SET, GET_SET, DELETE_SET = range(6, 12)
NEW_ELEMENTS, DELETE_ELEMENTS, NEW_OBJECT, GET_OBJECT = 12, 14, 18, 19
PREROUTING, INPUT, POSTROUTING = 0, 1, 4

_NESTED = 0x8000
_FIRST_REGISTER = 8
_EQUAL, _UNEQUAL, _AT_MOST, _AT_LEAST = 0, 1, 3, 5
_DROP, _ACCEPT, _JUMP = 0, 1, -3
_META_IIF, _META_IIFNAME, _META_NFPROTO, _META_L4PROTO = 4, 6, 15, 16
_NETWORK_HEADER, _TRANSPORT_HEADER = 1, 2
_NFPROTO = {4: 2, 6: 10}
_OFFSETS = {("source", 4): 12, ("destination", 4): 16, ("source", 6): 8, ("destination", 6): 24}
_COUNTER = 1
_VERDICT_TYPE = 0xFFFFFF00
_SET_FLAGS = {"keys": 0, "ranges": 4, "map": 8}
# An attribute, and so a message's list of elements, has at most 64 KiB.
_ELEMENTS_AT_ONCE = 500
_COMMENT_BYTES = 127


def _attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("=HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def _nest(kind: int, *attributes: bytes) -> bytes:
    return _attribute(kind | _NESTED, b"".join(attributes))


def _text(kind: int, text: str) -> bytes:
    return _attribute(kind, text.encode() + b"\0")


def _number(kind: int, number: int) -> bytes:
    return _attribute(kind, struct.pack("!I", number & 0xFFFFFFFF))


def _value(kind: int, value: bytes) -> bytes:
    return _nest(kind, _attribute(1, value))


def _verdict(kind: int, code: int, chain: str = "") -> bytes:
    return _nest(kind, _nest(2, _number(1, code), _text(2, chain) if chain else b""))


def _native(number: int) -> bytes:
    return number.to_bytes(4, sys.byteorder)


# Every message names its table in its first attribute.
IN_TABLE = bytes([INET, 0, 0, 0]) + _text(1, POLICY_TABLE)


def _message(kind: int, *attributes: bytes, flags: int = 0) -> bytes:
    return request(SUBSYSTEM << 8 | kind, IN_TABLE + b"".join(attributes), flags)


def table() -> bytes:
    return _message(NEW_TABLE, _number(2, 0), flags=NLM_F_CREATE)


def delete_table() -> bytes:
    return _message(DELETE_TABLE)


def counter(name: str) -> bytes:
    return _message(NEW_OBJECT, _text(2, name), _number(3, _COUNTER), _nest(4), flags=NLM_F_CREATE)


def chain(name: str) -> bytes:
    return _message(NEW_CHAIN, _text(3, name), flags=NLM_F_CREATE)


def base_chain(name: str, hook: int, priority: int) -> bytes:
    where = _nest(4, _number(1, hook), _number(2, priority))
    kind = _number(5, _ACCEPT) + _text(7, "filter")
    return _message(NEW_CHAIN, _text(3, name), where, kind, flags=NLM_F_CREATE)


def delete_chain(name: str) -> bytes:
    """With its rules."""
    return _message(DELETE_CHAIN, _text(3, name))


def rule(chain: str, expressions: bytes, comment: str = "") -> bytes:
    text = comment.encode()[:_COMMENT_BYTES] + b"\0"
    note = _attribute(7, bytes([0, len(text)]) + text) if comment else b""
    flags = NLM_F_CREATE | NLM_F_APPEND
    return _message(NEW_RULE, _text(2, chain), _nest(4, expressions), note, flags=flags)


def delete_all_rules() -> bytes:
    return _message(DELETE_RULE)


def new_set(which: Set) -> bytes:
    kind = size = 0
    for field in which.key:
        kind = kind << 6 | _type(field, which.family)
        size += _size(field, which.family)
    attributes = [_text(2, which.name), _number(3, _SET_FLAGS[which.kind])]
    attributes += [_number(4, kind), _number(5, size), _number(10, 0)]
    if which.kind == "map":
        attributes.append(_number(6, _VERDICT_TYPE))
    if which.key == ("veth",):  # tells `nft list` that the key is in the host's byte order
        attributes.append(_attribute(13, bytes([0, 4]) + _native(1)))
    return _message(NEW_SET, *attributes, flags=NLM_F_CREATE)


def delete_set(name: str) -> bytes:
    return _message(DELETE_SET, _text(2, name))


def keys(kind: int, which: Set, found: Sequence[bytes]) -> Iterator[bytes]:
    """A set's keys are of one length, so they differ only in their last bytes."""
    head = _nest(1, _value(1, found[0]))[: -len(found[0])]
    for start in range(0, len(found), _ELEMENTS_AT_ONCE):
        yield _elements(kind, which, head + head.join(found[start : start + _ELEMENTS_AT_ONCE]))


def jumps(which: Set, chains: Iterable[tuple[bytes, str]]) -> Iterator[bytes]:
    for key, name in chains:
        yield _elements(NEW_ELEMENTS, which, _nest(1, _value(1, key), _verdict(2, _JUMP, name)))


def ranges(which: Set, found: Iterable[tuple[bytes, bytes]]) -> Iterator[bytes]:
    """A range ends at an element of its own, just past it; or with the addresses."""
    for first, last in found:
        both = _nest(1, _value(1, first))
        if last.strip(b"\xff"):
            past = (int.from_bytes(last, "big") + 1).to_bytes(len(last), "big")
            both += _nest(1, _value(1, past), _number(3, 1))
        yield _elements(NEW_ELEMENTS, which, both)


def _elements(kind: int, which: Set, encoded: bytes) -> bytes:
    flags = NLM_F_CREATE if kind == NEW_ELEMENTS else 0
    return _message(kind, _text(2, which.name), _nest(3, encoded), flags=flags)


def _type(field: Field, family: int) -> int:
    """As the nft program numbers them, so that it can list the set."""
    return {"veth": 41, "port": 13}.get(field, 7 if family == 4 else 8)


def _size(field: Field, family: int) -> int:
    return {"veth": 16, "port": 4}.get(field, 4 if family == 4 else 16)


def _expression(name: str, *attributes: bytes) -> bytes:
    return _nest(1, _text(1, name), _nest(2, *attributes))


def _meta(key: int, register: int = _FIRST_REGISTER) -> bytes:
    return _expression("meta", _number(1, register), _number(2, key))


def _payload(base: int, offset: int, size: int, register: int = _FIRST_REGISTER) -> bytes:
    where = _number(2, base) + _number(3, offset) + _number(4, size)
    return _expression("payload", _number(1, register), where)


def _compare(value: bytes, operator: int = _EQUAL) -> bytes:
    return _expression("cmp", _number(1, _FIRST_REGISTER), _number(2, operator), _value(3, value))


def _between(first: bytes, last: bytes) -> bytes:
    if first == last:
        return _compare(first)
    return _compare(first, _AT_LEAST) + _compare(last, _AT_MOST)


def _mask(mask: bytes) -> bytes:
    registers = _number(1, _FIRST_REGISTER) + _number(2, _FIRST_REGISTER)
    operands = _value(4, mask) + _value(5, bytes(len(mask)))
    return _expression("bitwise", registers, _number(3, len(mask)), operands)


def _family(family: int) -> bytes:
    return _meta(_META_NFPROTO) + _compare(bytes([_NFPROTO[family]]))


def within(which: Set, negated: bool = False) -> bytes:
    """For a map, this also follows the verdict that it finds."""
    loads, register = _family(which.family) if which.family else b"", _FIRST_REGISTER
    for field in which.key:
        size = _size(field, which.family)
        if field == "veth":
            loads += _meta(_META_IIFNAME, register)
        elif field == "port":
            loads += _payload(_TRANSPORT_HEADER, 2, 2, register)
        else:
            loads += _payload(_NETWORK_HEADER, _OFFSETS[field, which.family], size, register)
        register += size // 4
    then = _number(3, 0) if which.kind == "map" else _number(5, negated)
    return loads + _expression("lookup", _text(1, which.name), _number(2, _FIRST_REGISTER), then)


def protocol(number: int) -> bytes:
    return _meta(_META_L4PROTO) + _compare(bytes([number]))


def ports(first: int, last: int) -> bytes:
    bounds = (port.to_bytes(2, "big") for port in (first, last))
    return _payload(_TRANSPORT_HEADER, 2, 2) + _between(*bounds)


def count(name: str) -> bytes:
    return _expression("objref", _number(1, _COUNTER), _text(2, name))


def jump(name: str) -> bytes:
    return _expression("immediate", _number(1, 0), _verdict(2, _JUMP, name))


ACCEPT = _expression("immediate", _number(1, 0), _verdict(2, _ACCEPT))
DROP = _expression("immediate", _number(1, 0), _verdict(2, _DROP))
# Established, or related.
KNOWN_CONNECTION = (
    _expression("ct", _number(1, _FIRST_REGISTER), _number(2, 0))
    + _mask(_native(2 | 4))
    + _compare(_native(0), _UNEQUAL)
)
# It came in by no link, and the type of its source address is "local". IPVS sends on what it takes
# in as if the node had made it, so the first alone would not do.
FROM_THE_NODE = (
    _meta(_META_IIF)
    + _compare(_native(0))
    + _expression("fib", _number(1, _FIRST_REGISTER), _number(2, 3), _number(3, 1))
    + _compare(_native(2))
)
_SOURCE6 = _family(6) + _payload(_NETWORK_HEADER, _OFFSETS["source", 6], 16)
FROM_LINK_LOCAL = (
    _SOURCE6 + _mask(b"\xff\xc0".ljust(16, b"\0")) + _compare(b"\xfe\x80".ljust(16, b"\0"))
)
FROM_UNSPECIFIED = _SOURCE6 + _compare(bytes(16))
NEIGHBOUR_DISCOVERY = (
    _family(6) + protocol(58) + _payload(_TRANSPORT_HEADER, 0, 1) + _between(b"\x87", b"\x88")
)
