"""Links, addresses, routes and rules as plain data, and a snapshot of them for one namespace."""

import functools
import struct
import sys
from collections.abc import Callable
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network, ip_address
from typing import NamedTuple, ParamSpec, Self, TypeVar

from pyroute2.netlink import NLM_F_APPEND, NLM_F_CREATE, NLM_F_REPLACE, rtnl
from pyroute2.netlink.rtnl.fibmsg import FR_ACT_GOTO, FR_ACT_NOP, FR_ACT_PROHIBIT, FR_ACT_TO_TBL
from pyroute2.netlink.rtnl.ifinfmsg import IFF_LOWER_UP, IFF_NOARP, IFF_UP

from ipamd.datapath.family import AF, ANYWHERE, OF_AF, Ip, Network, is_single
from ipamd.datapath.marks import Mark
from ipamd.datapath.netlink import requests
from ipamd.datapath.netlink.sockets import attributes, malformed

MAIN_TABLE = 254
LOCAL_TABLE = 255

LINK_HEADER = struct.Struct("=BxHiII")
IFLA_ADDRESS, IFLA_IFNAME, _IFLA_MTU, _IFLA_LINK, IFLA_IFALIAS, _IFLA_GROUP = 1, 3, 4, 5, 20, 27
_IFLA_MASTER, _IFLA_LINK_NETNSID = 10, 37
IFA_ADDRESS, _IFA_LOCAL = 1, 2
_RTM_F_CLONED = 0x200
_NDA_DST, _NDA_LLADDR = 1, 2
RTA_DST, RTA_OIF, _RTA_GATEWAY, _RTA_PRIORITY, RTA_TABLE = 1, 4, 5, 6, 15
RTA_MULTIPATH, _RTA_NH_ID = 9, 30
_FRA_DST, _FRA_SRC, FRA_PRIORITY, _FRA_FWMARK, _FRA_TABLE, _FRA_FWMASK = 1, 2, 6, 10, 15, 16
_FRA_GOTO, _FRA_SUPPRESS_PREFIXLEN, _FRA_PROTOCOL = 4, 14, 21
_FRA_IIFNAME, _FRA_IP_PROTO = 3, 22
_DANGLING = 4 | 8  # the flags of a rule whose goto target, or whose link, is missing
_KNOWN_IN_A_RULE = {
    _FRA_IIFNAME,
    _FRA_IP_PROTO,
    _FRA_DST,
    _FRA_SRC,
    FRA_PRIORITY,
    _FRA_FWMARK,
    _FRA_TABLE,
    _FRA_FWMASK,
    _FRA_SUPPRESS_PREFIXLEN,
    _FRA_PROTOCOL,
    _FRA_GOTO,
}


_Arguments = ParamSpec("_Arguments")
_Parsed = TypeVar("_Parsed")


def _parser(parse: Callable[_Arguments, _Parsed]) -> Callable[_Arguments, _Parsed]:
    """Makes a function raise KernelError for a message that is too short or lacks a part."""

    @functools.wraps(parse)
    def checked(*arguments: _Arguments.args, **named: _Arguments.kwargs) -> _Parsed:
        try:
            return parse(*arguments, **named)
        except (struct.error, LookupError, ValueError):
            raise malformed("message") from None

    return checked


def packed(value: int) -> bytes:
    return value.to_bytes(4, sys.byteorder)


def number(value: bytes | None) -> int:
    return int.from_bytes(value or b"", sys.byteorder)


def _text(value: bytes | None) -> str:
    return (value or b"").partition(b"\0")[0].decode(errors="backslashreplace")


def _network(af: int, address: bytes | None, length: int) -> Network:
    if not address:
        return ANYWHERE[OF_AF[af]]
    return (IPv4Network if af == AF[4] else IPv6Network)((address, length), strict=False)


def _shown(network: Network) -> str:
    return str(network.network_address if is_single(network) else network)


def _table(table: int) -> str:
    return {MAIN_TABLE: "main", LOCAL_TABLE: "local"}.get(table, str(table))


class Link(NamedTuple):
    ifindex: int
    name: str
    mac: str
    mtu: int
    up: bool
    alias: str
    group: int
    peer: int
    master: int = 0  # the bridge, bond or VRF that it is a port of
    arp: bool = True
    peer_nsid: int | None = None  # see `nsids`
    carrier: bool = True  # never, while it is down

    @classmethod
    @_parser
    def parse(cls, body: bytes) -> Self:
        _, _, index, flags, _ = LINK_HEADER.unpack_from(body)
        found = attributes(body, LINK_HEADER.size)
        return cls(
            index,
            _text(found.get(IFLA_IFNAME)),
            found.get(IFLA_ADDRESS, b"").hex(":"),
            number(found.get(_IFLA_MTU)),
            bool(flags & IFF_UP),
            _text(found.get(IFLA_IFALIAS)),
            number(found.get(_IFLA_GROUP)),
            number(found.get(_IFLA_LINK)),
            number(found.get(_IFLA_MASTER)),
            not flags & IFF_NOARP,
            number(found[_IFLA_LINK_NETNSID]) if _IFLA_LINK_NETNSID in found else None,
            bool(flags & IFF_LOWER_UP),
        )

    @property
    def why_no_traffic(self) -> str | None:
        if not self.up:
            return f"link {self.name} is down"
        return None if self.carrier else f"link {self.name} has no carrier"


class Address(NamedTuple):
    ifindex: int
    address: Ip
    length: int

    @classmethod
    @_parser
    def parse(cls, body: bytes) -> Self:
        found = attributes(body, 8)
        # For IPv6, the kernel sends IFA_LOCAL only if the address has a peer.
        own = found.get(_IFA_LOCAL) or found[IFA_ADDRESS]
        return cls(number(body[4:8]), ip_address(own), body[1])

    def add(self) -> bytes:
        return requests.add_address(self.length, index=self.ifindex, address=self.address)

    def delete(self) -> bytes:
        return requests.delete_address(self.length, index=self.ifindex, address=self.address)

    def __str__(self) -> str:
        return f"address {self.address}/{self.length}"


class HostScopeAddress(Address):
    """An address with host scope, which the kernel never chooses as a packet's source."""

    def add(self) -> bytes:
        scope = rtnl.rt_scope["host"]
        return requests.add_address(self.length, scope, index=self.ifindex, address=self.address)


class Neighbour(NamedTuple):
    ifindex: int
    address: Ip
    mac: str

    @classmethod
    @_parser
    def parse(cls, body: bytes) -> Self:
        found = attributes(body, 12)
        mac = found.get(_NDA_LLADDR, b"").hex(":")
        return cls(number(body[4:8]), ip_address(found[_NDA_DST]), mac)

    def add(self) -> bytes:
        mac = bytes.fromhex(self.mac.replace(":", ""))
        return requests.add_neighbour(index=self.ifindex, address=self.address, mac=mac)

    def delete(self) -> bytes:
        return requests.delete_neighbour(index=self.ifindex, address=self.address)

    def __str__(self) -> str:
        return f"neighbour {self.address} at {self.mac}"


def _hops(found: dict[int, bytes]) -> tuple[int, ...]:
    hops, multipath = [], found.get(RTA_MULTIPATH, b"")
    while multipath:
        hops.append(number(multipath[4:8]))
        multipath = multipath[max(number(multipath[:2]) + 3, 8) & ~3 :]
    return tuple(hops) or ((number(found.get(RTA_OIF)),) if _RTA_NH_ID in found else ())


class Route(NamedTuple):
    table: int
    destination: Network
    ifindex: int
    gateway: Ip | None = None
    metric: int = 0
    # The output links of a multipath route, or of a route that uses a nexthop object.
    hops: tuple[int, ...] = ()

    @classmethod
    @_parser
    def parse(cls, body: bytes) -> Self:
        found = attributes(body, 12)
        gateway = found.get(_RTA_GATEWAY)
        return cls(
            number(found.get(RTA_TABLE)),
            _network(body[0], found.get(RTA_DST), body[1]),
            number(found.get(RTA_OIF)),
            ip_address(gateway) if gateway else None,
            number(found.get(_RTA_PRIORITY)),
            _hops(found),
        )

    @property
    def family(self) -> int:
        return self.destination.version

    @property
    def is_default(self) -> bool:
        return not self.destination.prefixlen

    def add(self) -> bytes:
        """Replaces an existing route to the same destination, like `ip route replace`."""
        return self._request(rtnl.RTM_NEWROUTE, NLM_F_CREATE | NLM_F_REPLACE)

    def append(self) -> bytes:
        """Keeps existing routes to the same destination, like `ip route append`."""
        return self._request(rtnl.RTM_NEWROUTE, NLM_F_CREATE | NLM_F_APPEND)

    def delete(self) -> bytes:
        # The kernel deletes a route with `hops` only if the request has no next hop.
        route = self._replace(ifindex=0, gateway=None) if self.hops else self
        return route._request(rtnl.RTM_DELROUTE, 0)

    def _request(self, kind: int, flags: int) -> bytes:
        return requests.route(
            kind,
            flags,
            self.destination.prefixlen,
            table=self.table,
            destination=self.destination.network_address,
            index=self.ifindex,
            gateway=self.gateway,
            metric=self.metric,
        )

    def __str__(self) -> str:
        destination = "default" if self.is_default else self.destination
        via = f" via {self.gateway}" if self.gateway else ""
        return f"route '{destination}{via}' in table {_table(self.table)}"


class Rule(NamedTuple):
    priority: int
    table: int
    source: Network
    destination: Network
    mark: Mark | None = None
    # The priority to jump to, instead of a table lookup. 0 means `nop`, used as a goto's target.
    goto: int | None = None
    # Ignore the table's default route (`suppress_prefixlength 0`).
    skips_default: bool = False
    # False if the rule has a selector or an action that the daemon's rules never use.
    is_understood: bool = True
    arrives_on: str = ""  # a link's name
    ip_protocol: int = 0
    prohibits: bool = False

    @property
    def plain(self) -> bool:
        """Whether only the addresses and the mark decide where it sends a packet."""
        return self.is_understood and not (self.arrives_on or self.ip_protocol or self.prohibits)

    @classmethod
    def for_all(cls, family: int, priority: int, table: int, mark: Mark | None = None) -> Self:
        return cls(priority, table, ANYWHERE[family], ANYWHERE[family], mark)

    @classmethod
    def coming_from(cls, source: Network, priority: int, table: int) -> Self:
        return cls(priority, table, source, ANYWHERE[source.version])

    @classmethod
    def going_to(cls, destination: Network, priority: int, table: int) -> Self:
        return cls(priority, table, ANYWHERE[destination.version], destination)

    @classmethod
    @_parser
    def parse(cls, body: bytes) -> Self:
        found = attributes(body, 12)
        tos, action, flags = body[3], body[7], number(body[8:12])
        mark = Mark(number(found.get(_FRA_FWMARK)), number(found.get(_FRA_FWMASK)))
        suppressed = number(found.get(_FRA_SUPPRESS_PREFIXLEN, b"\xff" * 4))
        return cls(
            number(found.get(FRA_PRIORITY)),
            number(found.get(_FRA_TABLE)),
            _network(body[0], found.get(_FRA_SRC), body[2]),
            _network(body[0], found.get(_FRA_DST), body[1]),
            mark if any(mark) else None,
            number(found.get(_FRA_GOTO)) if action in (FR_ACT_GOTO, FR_ACT_NOP) else None,
            suppressed == 0,
            found.keys() <= _KNOWN_IN_A_RULE
            and suppressed in (0, 0xFFFFFFFF)
            and action in (FR_ACT_TO_TBL, FR_ACT_GOTO, FR_ACT_NOP, FR_ACT_PROHIBIT)
            and not (tos or flags & ~_DANGLING),
            _text(found.get(_FRA_IIFNAME)),
            number(found.get(_FRA_IP_PROTO)),
            action == FR_ACT_PROHIBIT,
        )

    @property
    def family(self) -> int:
        return self.source.version

    def add(self) -> bytes:
        return self._request(rtnl.RTM_NEWRULE)

    def delete(self) -> bytes:
        return self._request(rtnl.RTM_DELRULE)

    def _request(self, kind: int) -> bytes:
        source, destination = self.source, self.destination
        return requests.rule(
            kind,
            source.version,
            source.prefixlen,
            destination.prefixlen,
            self.mark,
            self.goto,
            self.skips_default,
            self.prohibits,
            self.ip_protocol,
            # systemd-networkd deletes others' rules, except those that the kernel seems to own.
            self.table == LOCAL_TABLE and kind == rtnl.RTM_NEWRULE,
            priority=self.priority,
            table=self.table,
            source=source.network_address if source.prefixlen else None,
            destination=destination.network_address if destination.prefixlen else None,
            arrives_on=self.arrives_on or None,
        )

    def __str__(self) -> str:
        source = _shown(self.source) if self.source.prefixlen else "all"
        words = [f"{self.priority}:", f"from {source}"]
        if self.destination.prefixlen:
            words.append(f"to {_shown(self.destination)}")
        if self.mark:
            words.append(f"fwmark {self.mark}")
        if self.arrives_on:
            words.append(f"iif {self.arrives_on}")
        if self.ip_protocol:
            words.append(f"ipproto {self.ip_protocol}")
        if self.prohibits:
            words.append("prohibit")
        elif self.goto is None:
            words.append(f"lookup {_table(self.table)}")
        else:
            words.append(f"goto {self.goto}" if self.goto else "nop")
        if self.skips_default:
            words.append("suppress_prefixlength 0")
        kind = "rule" if self.family == 4 else "IPv6 rule"
        return f"{kind} '{' '.join(words)}'"


@dataclass(frozen=True)
class Snapshot:
    links: dict[int, Link]
    addresses: frozenset[Address] = frozenset()
    routes: frozenset[Route] = frozenset()
    rules: frozenset[Rule] = frozenset()
    # The main table has too many routes to networks, so `routes` has only some of them.
    crowded: bool = False

    def rules_in_order(self) -> list[Rule]:
        return sorted(self.rules, key=lambda rule: (rule.family, rule.priority, str(rule)))

    def link_named(self, name: str) -> Link | None:
        return next((link for link in self.links.values() if link.name == name), None)

    def link_with_mac(self, mac: str) -> Link | None:
        """Finds an ENI's link by its MAC, because a link's name can change after a hot-plug.

        A VLAN or ipvlan link has its parent's MAC and a higher index, so take the lowest index.
        """
        return min((link for link in self.links.values() if link.mac == mac), default=None)


@_parser
def is_configured(route: bytes) -> bool:
    """False for the routes that the kernel manages itself: local, link-local and cached."""
    if route[4] == LOCAL_TABLE or number(route[8:12]) & _RTM_F_CLONED:
        return False
    return route[0] == AF[4] or attributes(route, 12).get(RTA_DST, b"")[:2] != b"\xfe\x80"


# These read one fact from a message, much faster than `parse`.


def table_and_links(route: bytes) -> tuple[int, tuple[int, ...]]:
    found = attributes(route, 12)
    return number(found.get(RTA_TABLE)), _hops(found) or (number(found.get(RTA_OIF)),)


def leads_to_network(route: bytes) -> bool:
    """False for a default route, and for a route to one address."""
    return 0 < route[1] < (32 if route[0] == AF[4] else 128)


def priority_of(rule: bytes) -> int:
    return number(attributes(rule, 12).get(FRA_PRIORITY))


def route_selector(table: int, ifindex: int) -> bytes:
    """The attributes with which a dump asks for the routes of one table and link. 0 means any."""
    wanted = {RTA_TABLE: table, RTA_OIF: ifindex}
    return b"".join(struct.pack("=HHI", 8, kind, value) for kind, value in wanted.items() if value)
