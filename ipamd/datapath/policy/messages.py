"""Encodes the policy table's sets, counters and matches as netlink messages."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from pyroute2.netlink import NLM_F_CREATE

from ipamd.datapath.family import AF
from ipamd.datapath.marks import KUBE_MASQUERADE
from ipamd.datapath.netlink import nftcode as nft
from ipamd.datapath.netlink.nftcode import data, encode, expression
from ipamd.datapath.policy.presence import POLICY
from ipamd.datapath.routing import branches
from ipamd.policy.api import family_of
from ipamd.policy.ruleset import Field, Set, View

_COUNTER = 1
_VERDICT_TYPE = 0xFFFFFF00
_SET_FLAGS = {"keys": 0, "ranges": 4, "map": 8, "expiring": 0x10}
# An attribute, and so a message's list of elements, has at most 64 KiB.
_ELEMENTS_AT_ONCE = 500
_ELEMENT_TIMEOUT = 4
_ORIGINAL_ADDRESS, _ORIGINAL_PORT = {4: 20, 6: 22}, 12  # `ct` keys of a connection's destination


def counter(name: str) -> bytes:
    return POLICY.message(nft.NEW_OBJECT, NLM_F_CREATE, (2, name), (3, _COUNTER), (4, b""))


def new_set(which: Set) -> bytes:
    kind = size = 0
    for field in which.key:
        kind = kind << 6 | _type(field, which.family)
        size += _size(field, which.family)
    shape: list[nft.Attribute] = [(3, _SET_FLAGS[which.kind]), (4, kind), (5, size), (10, 0)]
    if which.kind == "map":
        shape.append((6, _VERDICT_TYPE))
    if which.key == ("veth",):  # tells `nft list` that the key is in the host's byte order
        shape.append((13, bytes([0, 4]) + nft.word(1)))
    return POLICY.message(nft.NEW_SET, NLM_F_CREATE, (2, which.name), *shape)


def delete_set(name: str) -> bytes:
    return POLICY.message(nft.DELETE_SET, 0, (2, name))


def keys(kind: int, which: Set, found: Sequence[bytes]) -> Iterator[bytes]:
    """All keys of a set have the same length, so the element header is encoded only once."""
    head = _element(found[0])[: -len(found[0])]
    for start in range(0, len(found), _ELEMENTS_AT_ONCE):
        yield _elements(kind, which, head + head.join(found[start : start + _ELEMENTS_AT_ONCE]))


def jumps(which: Set, chains: Iterable[tuple[bytes, str]]) -> Iterator[bytes]:
    for key, name in chains:
        yield _elements(nft.NEW_ELEMENTS, which, _element(key, (2, nft.verdict(nft.JUMP, name))))


def expiring_keys(which: Set, lifetimes: Mapping[bytes, float]) -> Iterator[bytes]:
    for key, seconds in lifetimes.items():
        timeout = _ELEMENT_TIMEOUT, max(int(1000 * seconds), 1).to_bytes(8)
        yield _elements(nft.NEW_ELEMENTS, which, _element(key, timeout))


def without_keys(which: Set, found: Sequence[bytes]) -> Iterator[bytes]:
    """The kernel refuses to delete a key that has expired, so such keys are added first."""
    if which.kind == "expiring":
        yield from keys(nft.NEW_ELEMENTS, which, found)
    yield from keys(nft.DELETE_ELEMENTS, which, found)


def ranges(which: Set, found: Iterable[tuple[bytes, bytes]]) -> Iterator[bytes]:
    """A second element, one past the last address, ends a range. The highest address needs none."""
    for first, last in found:
        both = _element(first)
        if last.strip(b"\xff"):
            both += _element((int.from_bytes(last) + 1).to_bytes(len(last)), (3, 1))
        yield _elements(nft.NEW_ELEMENTS, which, both)


def _element(key: bytes, *more: nft.Attribute) -> bytes:
    return encode((1, encode((1, data(key)), *more)))


def _elements(kind: int, which: Set, encoded: bytes) -> bytes:
    flags = NLM_F_CREATE if kind == nft.NEW_ELEMENTS else 0
    return POLICY.message(kind, flags, (2, which.name), (3, encoded))


def _type(field: Field, family: int) -> int:
    """The type's number in the nft program, which needs it to list the set."""
    return {"veth": 41, "protocol": 12, "port": 13}.get(field, 7 if family == 4 else 8)


def _size(field: Field, family: int) -> int:
    return {"veth": 16, "protocol": 4, "port": 4}.get(field, 4 if family == 4 else 16)


def _family(family: int) -> bytes:
    return nft.packet(nft.FAMILY) + nft.equals(bytes([AF[family]]))


def _destination(family: int, view: View, register: int = nft.FIRST_REGISTER) -> bytes:
    if view == "dialled":
        return expression("ct", (1, register), (2, _ORIGINAL_ADDRESS[family]), (3, b"\0"))
    return nft.address("destination", family, register)


def _port(view: View, register: int = nft.FIRST_REGISTER) -> bytes:
    if view == "dialled":
        return expression("ct", (1, register), (2, _ORIGINAL_PORT), (3, b"\0"))
    return nft.header(nft.TRANSPORT_HEADER, 2, 2, register)


def within(which: Set, view: View = "translated", negated: bool = False) -> bytes:
    """For a map, this also follows the verdict that it finds."""
    loads, register = _family(which.family) if which.family else b"", nft.FIRST_REGISTER
    for field in which.key:
        if field == "veth":
            loads += nft.packet(nft.IN_LINK_NAME, register)
        elif field == "protocol":
            loads += nft.packet(nft.PROTOCOL, register)
        elif field == "port":
            loads += _port(view, register)
        elif field == "destination":
            loads += _destination(which.family, view, register)
        else:
            loads += nft.address(field, which.family, register)
        register += _size(field, which.family) // 4
    then = (3, 0) if which.kind == "map" else (5, negated)
    return loads + expression("lookup", (1, which.name), (2, nft.FIRST_REGISTER), then)


def ports(first: int, last: int, view: View = "translated") -> bytes:
    return _port(view) + nft.between(first.to_bytes(2), last.to_bytes(2))


def not_dialled(port: int) -> bytes:
    """The connection was opened to another port. An untracked packet does not match."""
    return _port("dialled") + nft.differs(port.to_bytes(2))


def to(address: bytes, view: View) -> bytes:
    family = family_of(address)
    return _family(family) + _destination(family, view) + nft.equals(address)


def sent_by(which: Set, port: int) -> bytes:
    """The packet's source is in that set of addresses, and has that port."""
    source = _family(which.family) + nft.address("source", which.family) + nft.is_in(which.name)
    return source + nft.header(nft.TRANSPORT_HEADER, 0, 2) + nft.equals(port.to_bytes(2))


def count(name: str) -> bytes:
    return expression("objref", (1, _COUNTER), (2, name))


KNOWN_CONNECTION = nft.connection(nft.STATE) + nft.has_any(nft.ESTABLISHED | nft.RELATED)
UNTRACKED = nft.connection(nft.STATE) + nft.has_any(nft.UNTRACKED | nft.INVALID)
REPLY = nft.connection(nft.DIRECTION) + nft.equals(b"\1")
TO_BE_MASQUERADED = nft.packet(nft.MARK) + nft.has_any(KUBE_MASQUERADE)
_SOURCE_IS_LOCAL = expression("fib", (1, nft.FIRST_REGISTER), (2, 3), (3, 1)) + nft.equals(
    nft.word(2)
)
# The packet has no input link, and its source address is of type "local". The first test is not
# enough, because IPVS forwards packets as if the node had sent them.
FROM_THE_NODE = nft.packet(nft.IN_LINK) + nft.equals(nft.word(0)) + _SOURCE_IS_LOCAL
# The node reaches a branch pod in strict mode through the VPC. If the node only forwarded the
# packet and gave it its own address, the packet was checked on its way out.
FROM_THE_NODE_BY_BRANCH = (
    nft.packet(nft.IN_LINK_NAME) + nft.equals(branches.LINK_PREFIX.encode()) + _SOURCE_IS_LOCAL
)
_SOURCE6 = _family(6) + nft.address("source", 6)
FROM_LINK_LOCAL = (
    _SOURCE6 + nft.masked(b"\xff\xc0".ljust(16, b"\0")) + nft.equals(b"\xfe\x80".ljust(16, b"\0"))
)
FROM_UNSPECIFIED = _SOURCE6 + nft.equals(bytes(16))
NEIGHBOUR_DISCOVERY = (
    _family(6)
    + nft.protocol(58)
    + nft.header(nft.TRANSPORT_HEADER, 0, 1)
    + nft.between(b"\x87", b"\x88")
)
