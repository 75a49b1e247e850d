"""Reads any program's nftables tables from the kernel.

It does not run `nft`: the image has none, and an older `nft` can crash on a newer one's rules. The
numbers come from linux/netfilter/nf_tables.h.
"""

import errno
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from ipamd.datapath.netlink import nftcode as nft
from ipamd.datapath.netlink.sockets import Netlink, attribute_list, attributes, request
from ipamd.errors import KernelError

FAMILIES = {1: "inet", 2: "ip", 3: "arp", 5: "netdev", 7: "bridge", 10: "ip6"}

Fields = dict[int, bytes]

_SUBSYSTEM = 10 << 8
_GET_ELEMENTS = 13
_DORMANT = 1
_INTERVALS = 4
_ENDS_INTERVAL, _CATCHES_ALL = 1, 2


class HookedChain(NamedTuple):
    table: "Table"
    name: str
    hook: int
    priority: int
    kind: str
    drops: bool
    links: list[str]  # for a hook of single links, such as ingress; a prefix ends in "*"


class ListedRule(NamedTuple):
    handle: int
    comment: str
    expressions: list[tuple[str, Fields]]


class Element(NamedTuple):
    first: bytes
    last: bytes
    data: Fields  # of a map: a value, or a verdict


class ListedSet(NamedTuple):
    key_size: int
    fields: list[slice]  # the parts of the key that are compared separately
    singles: dict[bytes, Element]
    ranges: list[Element]
    otherwise: Fields | None  # the data of the element `*`


class Table:
    def __init__(self, netfilter: Netlink, family: int, name: bytes) -> None:
        self._netfilter = netfilter
        self._start = bytes([family, 0, 0, 0]) + nft.encode((1, name))
        self.family, self.name = FAMILIES.get(family, str(family)), nft.text(name)
        self._sets: dict[bytes, ListedSet] = {}

    def __str__(self) -> str:
        return f"{self.family} {self.name}"

    def rules(self, chain: str) -> list[ListedRule]:
        return list(map(_rule, self._rules.get(chain, ())))

    def set(self, name: bytes) -> ListedSet:
        if name not in self._sets:
            query = self._start + nft.encode((2, name))
            header = self._netfilter.get("read a set", request(_SUBSYSTEM | nft.GET_SET, query))
            bodies = self._netfilter.dump(_SUBSYSTEM | _GET_ELEMENTS, query)
            lists = (attributes(body, 4).get(3, b"") for body in bodies)
            elements = [attributes(each) for found in lists for _, each in attribute_list(found)]
            self._sets[name] = _set(attributes(header, 4), elements)
        return self._sets[name]

    @cached_property
    def _rules(self) -> dict[str, list[Fields]]:
        found: dict[str, list[Fields]] = {}
        for body in self._netfilter.dump(_SUBSYSTEM | nft.GET_RULE, self._start):
            rule = attributes(body, 4)
            found.setdefault(nft.text(rule[2]), []).append(rule)
        return found


def hooked_chains(netfilter: Netlink) -> Iterator[HookedChain]:
    """The chains that the kernel calls, in all tables that are not dormant."""
    try:
        listed = netfilter.dump(_SUBSYSTEM | nft.GET_TABLE, bytes(4))
    except KernelError as error:
        if error.errno in (errno.EINVAL, errno.EOPNOTSUPP):  # the kernel has no nftables
            return
        raise
    tables = {
        (body[0], found[1]): Table(netfilter, body[0], found[1])
        for body in listed
        if not number((found := attributes(body, 4))[2]) & _DORMANT
    }
    for body in netfilter.dump(_SUBSYSTEM | nft.GET_CHAIN, bytes(4)):
        chain = attributes(body, 4)
        if 4 in chain and (table := tables.get((body[0], chain[1]))):
            hook = attributes(chain[4])
            named = [*attribute_list(hook.get(4, b"")), *([(1, hook[3])] if 3 in hook else [])]
            links = [nft.text(name) + "*" * (kind == 2) for kind, name in named]
            place = number(hook[1]), int.from_bytes(hook[2], signed=True), nft.text(chain[7])
            yield HookedChain(table, nft.text(chain[3]), *place, not number(chain[5]), links)


def number(attribute: bytes) -> int:
    return int.from_bytes(attribute)


def value(data: bytes) -> bytes:
    return attributes(data)[1]


def _rule(found: Fields) -> ListedRule:
    parts = (attributes(each) for _, each in attribute_list(found.get(4, b"")))
    expressions = [(nft.text(each[1]), attributes(each.get(2, b""))) for each in parts]
    note = found.get(7, b"")
    return ListedRule(
        number(found[3]), nft.text(note[2:]) if note[:1] == b"\0" else "", expressions
    )


def _set(header: Fields, listed: list[Fields]) -> ListedSet:
    size, otherwise, starts, ends = number(header[5]), None, [], []
    for each in listed:
        flags, data = number(each.get(3, b"")), attributes(each.get(2, b""))
        if flags & _CATCHES_ALL:
            otherwise = data
        elif flags & _ENDS_INTERVAL:
            ends.append(value(each[1]))
        else:
            starts.append(Element(value(each[1]), value(each.get(10, each[1])), data))
    described = attribute_list(attributes(header.get(9, b"")).get(2, b""))
    fields, at = [], 0
    for length in [number(attributes(each)[1]) for _, each in described] or [size]:
        fields.append(slice(at, at + length))
        at += length + -length % 4
    if not number(header.get(3, b"")) & _INTERVALS:
        return ListedSet(size, fields, {each.first: each for each in starts}, [], otherwise)
    return ListedSet(size, fields, {}, starts if fields[1:] else _join(starts, ends), otherwise)


def _join(starts: list[Element], ends: list[bytes]) -> list[Element]:
    """An interval of a plain key is two elements. The second is one past its end, if it has one."""
    bounds: list[tuple[int, Element | None]] = [(number(end), None) for end in ends]
    bounds += [(number(start.first), start) for start in starts]
    bounds.sort(key=lambda bound: (bound[0], bound[1] is not None))
    bounds += [(1 << 8 * len(start.first), None) for start in starts[:1]]
    return [
        start._replace(last=(end - 1).to_bytes(len(start.first)))
        for (_, start), (end, _) in pairwise(bounds)
        if start
    ]
