"""Reads netlink notifications of changes to links, addresses, routes, rules and sysctls.

Other software may change its own links and routes all the time. A socket filter drops most of those
notifications in the kernel, and `read` drops the rest.
"""

import socket
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pyroute2.netlink import rtnl

from ipamd.datapath.family import AF, POD_GATEWAY, POD_GATEWAY6, Ip, Network, is_single, only
from ipamd.datapath.netlink import kernel, nsids, socket_filter
from ipamd.datapath.netlink.kernel import LOCAL_TABLE, MAIN_TABLE, Address, Link, Route, number
from ipamd.datapath.netlink.socket_filter import Clause, Test, has_kind, in_body, numbers
from ipamd.datapath.netlink.sockets import attributes, messages, pending

_RTMGRP_IPV6_RULE, _RTMGRP_IPV4_NETCONF, _RTMGRP_IPV6_NETCONF = 1 << 18, 1 << 23, 1 << 24
_RTMGRP_NSID, _RTM_DELNSID = 1 << 27, 89
_GROUPS = {
    4: rtnl.RTMGRP_IPV4_IFADDR
    | rtnl.RTMGRP_IPV4_ROUTE
    | rtnl.RTMGRP_IPV4_RULE
    | _RTMGRP_IPV4_NETCONF,
    6: rtnl.RTMGRP_IPV6_IFADDR | rtnl.RTMGRP_IPV6_ROUTE | _RTMGRP_IPV6_RULE | _RTMGRP_IPV6_NETCONF,
}
_LINKS = (rtnl.RTM_NEWLINK, rtnl.RTM_DELLINK)
_ADDRESSES = (rtnl.RTM_NEWADDR, rtnl.RTM_DELADDR)
_ROUTES = (rtnl.RTM_NEWROUTE, rtnl.RTM_DELROUTE)
_RULES = (rtnl.RTM_NEWRULE, rtnl.RTM_DELRULE)
_LEARNT = (rtnl.rt_proto["kernel"], rtnl.rt_proto["ra"])
_GATEWAYS6 = only(POD_GATEWAY6).supernet(new_prefix=120)  # see `pod_gateway`
_RTM_NEWNETCONF = 80
_NETCONFA_IFINDEX, _NETCONFA_FORWARDING, _NETCONFA_RP_FILTER = 1, 2, 3
_ALL_AND_DEFAULT = (0xFFFFFFFF, 0xFFFFFFFE)


class Watched(NamedTuple):
    """What is ours. A pod's veth is known by its name or alias, so an ADD does not change this."""

    macs: Collection[str]  # of the ENIs
    tables: Mapping[int, int]  # by the index of each ENI's link; 0 for any table
    veth_prefixes: Collection[str]
    alias_prefix: str
    pod_networks: Collection[Network]
    priorities: Collection[int]
    # The links of the main table's routes to networks. None if those routes do not matter.
    network_links: Collection[int] | None


@dataclass
class Changes:
    # The latest state of each changed link, by index. None means that the link was deleted.
    links: dict[int, Link | None] = field(default_factory=dict)
    # Every state that was reported for a link, including those that a later one replaced.
    states: set[Link] = field(default_factory=set)
    # Links that lost an address, route or sysctl that a pod needs. Setting a link down does that.
    stripped: set[int] = field(default_factory=set)
    # The addresses for which another program has added or deleted a route in the main table.
    rerouted: set[Ip] = field(default_factory=set)
    # The IDs of the namespaces that the kernel has destroyed.
    freed_nsids: set[int] = field(default_factory=set)
    # Another program changed our routing, or notifications were lost.
    routing: bool = False
    # The main table's routes to other software's networks may have changed.
    networks: bool = False
    # A link that is no known ENI has got a default route in a table of its own.
    new_table: bool = False


class Monitor:
    """Until `watch` is called, it collects all notifications."""

    def __init__(self, own_port: int, families: Collection[int]) -> None:
        self._own_port = own_port
        self.watched: Watched | None = None
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        groups = rtnl.RTMGRP_LINK | _RTMGRP_NSID | sum(_GROUPS[family] for family in families)
        self._socket.bind((0, groups))

    def fileno(self) -> int:
        return self._socket.fileno()

    def watch(self, watched: Watched) -> None:
        if watched != self.watched:
            clauses = [
                *_for_links(watched),
                Clause(False, [socket_filter.comes_from(self._own_port)]),
            ]
            clauses += [*_for_routes(watched), *_for_the_rest(watched)]
            socket_filter.attach(self._socket, clauses, otherwise=False)
            self.watched = watched

    def read(self) -> Changes:
        assert self.watched
        changes = Changes()
        for data in pending(self._socket, 512):
            if data is None:
                changes.routing = True
                continue
            for kind, _, _, port, body in messages(data):
                if kind in _LINKS or port != self._own_port:
                    note(changes, kind, body, self.watched)
        return changes


def note(changes: Changes, kind: int, body: bytes, watched: Watched) -> None:
    """Adds what one notification means."""
    if kind in _LINKS and body[:1] == b"\0":  # a bridge also reports its ports, as AF_BRIDGE
        link = Link.parse(body)
        changes.links[link.ifindex] = None if kind == rtnl.RTM_DELLINK else link
        if kind == rtnl.RTM_NEWLINK:
            changes.states.add(link)
            if link.alias and not link.up:  # a new link is also down, but it has no alias yet
                changes.stripped.add(link.ifindex)
    elif kind in _ADDRESSES:
        index, address, _ = Address.parse(body)
        if kind == rtnl.RTM_DELADDR and (address == POD_GATEWAY or address in _GATEWAYS6):
            changes.stripped.add(index)
        elif index in watched.tables:
            changes.routing |= not (address.version == 6 and address.is_link_local)
        else:  # the kernel does not report the IPv4 routes that go with an address or a link
            changes.networks |= index in (watched.network_links or ())
    elif kind in _ROUTES and kernel.is_configured(body):
        _note_route(changes, Route.parse(body), kind == rtnl.RTM_DELROUTE, body[5], watched)
    elif kind in _RULES:
        changes.routing |= kernel.priority_of(body) in watched.priorities
    elif kind == _RTM_DELNSID:
        changes.freed_nsids.add(nsids.in_message(body))
    elif kind == _RTM_NEWNETCONF:
        found = attributes(body, 4)
        index = number(found.get(_NETCONFA_IFINDEX))
        if index in watched.tables or index in _ALL_AND_DEFAULT:
            changes.routing = True
        # A new link reports all its values, and a change reports only one.
        elif body[0] == AF[4] and (len(found) == 2 or found.get(_NETCONFA_FORWARDING) == bytes(4)):
            changes.stripped.add(index)


def _note_route(
    changes: Changes, route: Route, deleted: bool, origin: int, watched: Watched
) -> None:
    tables = [watched.tables[i] for i in (route.ifindex, *route.hops) if i in watched.tables]
    in_main = route.table == MAIN_TABLE
    if in_main and is_single(route.destination):
        changes.rerouted.add(route.destination.network_address)
    if route.family == 6 and origin in _LEARNT and not (deleted and route.is_default):
        return  # the kernel reports these with each router advertisement
    if in_main:
        by_secondary_eni = any(table not in (0, MAIN_TABLE) for table in tables)
        changes.routing |= route.is_default or by_secondary_eni
        changes.networks |= watched.network_links is not None and not is_single(route.destination)
    elif route.table in watched.tables.values() or 0 in tables:
        changes.routing = True
    else:
        changes.new_table |= route.is_default and not deleted and bool(route.ifindex) and not tables


def _for_links(watched: Watched) -> Iterator[Clause]:
    def attribute(kind: int, values: Collection[bytes], offset: int = 0) -> Clause:
        return Clause(True, [has_kind(*_LINKS), Test(values, offset, (kind, 16))])

    yield Clause(True, [has_kind(*_LINKS), in_body(4, numbers(watched.tables))])
    macs = {bytes.fromhex(mac.replace(":", ""))[2:] for mac in watched.macs}
    yield attribute(kernel.IFLA_ADDRESS, macs, offset=2)
    yield attribute(kernel.IFLA_IFALIAS, [watched.alias_prefix.encode()[:4]])
    for prefix in sorted(watched.veth_prefixes):
        yield attribute(kernel.IFLA_IFNAME, [prefix.encode()[:2]])


def _for_routes(watched: Watched) -> Iterator[Clause]:
    def clause(accept: bool, *tests: Test) -> Clause:
        return Clause(accept, [has_kind(*_ROUTES), *tests])

    def attribute(kind: int, values: Collection[bytes], offset: int = 0) -> Test:
        return Test(values, offset, (kind, 12))

    def links(*tables: int) -> Test:
        indexes = (index for index, table in watched.tables.items() if table in tables)
        return attribute(kernel.RTA_OIF, numbers(indexes))

    own_tables = set(watched.tables.values()) - {0, MAIN_TABLE}
    yield clause(False, in_body(4, [bytes([LOCAL_TABLE])]))
    yield clause(True, in_body(1, [b"\0"]))  # a default route
    yield clause(True, attribute(kernel.RTA_TABLE, numbers(own_tables)))
    yield clause(True, links(0))
    main = in_body(4, [bytes([MAIN_TABLE])])
    yield clause(True, main, links(*own_tables))
    # The first next hop of a route that has several: 16 bytes with an IPv4 gateway, 28 with IPv6.
    yield clause(True, main, attribute(kernel.RTA_MULTIPATH, numbers((8, 16, 28), 2)))
    for family, bits, start, end in ((4, 32, 0, 2), (6, 128, 4, 8)):
        single = in_body(0, [bytes([AF[family], bits])])
        networks = (each for each in watched.pod_networks if each.version == family)
        # A VPC's CIDR is a /16 or smaller, and an IPv6 prefix a /80.
        parts = {network.network_address.packed[start:end] for network in networks}
        yield clause(True, main, single, attribute(kernel.RTA_DST, parts, start))
        yield clause(False, single)
    if watched.network_links is not None:
        yield clause(True, main)


def _for_the_rest(watched: Watched) -> Iterator[Clause]:
    yield Clause(True, [has_kind(_RTM_DELNSID)])
    links = numbers([*watched.tables, *(watched.network_links or ())])
    yield Clause(True, [has_kind(*_ADDRESSES), in_body(4, links)])
    gateways = [POD_GATEWAY.packed, POD_GATEWAY6.packed[:4]]
    yield Clause(True, [has_kind(rtnl.RTM_DELADDR), Test(gateways, 0, (kernel.IFA_ADDRESS, 8))])
    priorities = Test(numbers(watched.priorities), 0, (kernel.FRA_PRIORITY, 12))
    yield Clause(True, [has_kind(*_RULES), priorities])
    for kind, values in (
        (_NETCONFA_IFINDEX, [*watched.tables, *_ALL_AND_DEFAULT]),
        (_NETCONFA_RP_FILTER, [1]),
    ):
        yield Clause(True, [has_kind(_RTM_NEWNETCONF), Test(numbers(values), 0, (kind, 4))])
    stops = Test(numbers([0]), 0, (_NETCONFA_FORWARDING, 4))
    yield Clause(True, [has_kind(_RTM_NEWNETCONF), in_body(0, [bytes([AF[4]])]), stops])
