"""Reads netlink notifications of changes to links, addresses, routes, rules and sysctls."""

import socket
from collections.abc import Collection
from dataclasses import dataclass, field

from pyroute2.netlink import rtnl

from ipamd.datapath.family import POD_GATEWAY, POD_GATEWAY6, is_single
from ipamd.datapath.netlink.kernel import LOCAL_TABLE, Address, Link, Route, is_configured, number
from ipamd.datapath.netlink.sockets import attributes, messages, pending

_RTMGRP_IPV6_RULE, _RTMGRP_IPV4_NETCONF, _RTMGRP_IPV6_NETCONF = 1 << 18, 1 << 23, 1 << 24
_GROUPS = {
    4: rtnl.RTMGRP_IPV4_IFADDR
    | rtnl.RTMGRP_IPV4_ROUTE
    | rtnl.RTMGRP_IPV4_RULE
    | _RTMGRP_IPV4_NETCONF,
    6: rtnl.RTMGRP_IPV6_IFADDR | rtnl.RTMGRP_IPV6_ROUTE | _RTMGRP_IPV6_RULE | _RTMGRP_IPV6_NETCONF,
}
_ADDRESSES = (rtnl.RTM_NEWADDR, rtnl.RTM_DELADDR)
_ROUTES = (rtnl.RTM_NEWROUTE, rtnl.RTM_DELROUTE)
_LEARNT = (rtnl.rt_proto["kernel"], rtnl.rt_proto["ra"])
_RTM_NEWNETCONF = 80
_NETCONFA_IFINDEX, _NETCONFA_FORWARDING = 1, 2
_ALL_LINKS = 0xFFFFFFFF


@dataclass
class Changes:
    # The latest state of each changed link, by index. None means that the link was deleted.
    links: dict[int, Link | None] = field(default_factory=dict)
    # Every state that was reported for a link, including those that a later one replaced.
    states: set[Link] = field(default_factory=set)
    # Links that lost an address or route that a pod needs. Setting a link down has this effect.
    stripped: set[int] = field(default_factory=set)
    # Another program changed routing, or notifications were lost.
    routing: bool = False


class Monitor:
    def __init__(self, own_port: int, families: Collection[int]) -> None:
        self._own_port = own_port
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        self._socket.bind((0, rtnl.RTMGRP_LINK | sum(_GROUPS[family] for family in families)))

    def fileno(self) -> int:
        return self._socket.fileno()

    def read(self, eni_links: Collection[int]) -> Changes:
        notices = Changes()
        for data in pending(self._socket, 4096):
            if data is None:
                notices.routing = True
                continue
            for kind, _, _, port, body in messages(data):
                if kind in (rtnl.RTM_NEWLINK, rtnl.RTM_DELLINK):
                    if body[0] == socket.AF_UNSPEC:  # skip the AF_BRIDGE messages for ports
                        _note_link(notices, kind, body)
                elif port == self._own_port:
                    continue
                elif body[0] == socket.AF_INET6 and kind in (*_ADDRESSES, *_ROUTES):
                    _note_ipv6(notices, kind, body, eni_links)
                elif kind == rtnl.RTM_DELADDR and Address.parse(body).address == POD_GATEWAY:
                    notices.stripped.add(number(body[4:8]))
                elif _affects_routing(kind, body, eni_links):
                    notices.routing = True
        return notices


def _note_link(notices: Changes, kind: int, body: bytes) -> None:
    ifindex = number(body[4:8])
    link = notices.links[ifindex] = None if kind == rtnl.RTM_DELLINK else Link.parse(body)
    if link:
        notices.states.add(link)
    # A new link is also down, but it has no alias yet.
    if link and not link.up and link.alias:
        notices.stripped.add(ifindex)


def _note_ipv6(notices: Changes, kind: int, body: bytes, eni_links: Collection[int]) -> None:
    """Filters by content: the kernel reports even the effects of our own changes with port 0."""
    if kind == rtnl.RTM_DELADDR and (address := Address.parse(body)).address == POD_GATEWAY6:
        notices.stripped.add(address.ifindex)
    elif kind in _ADDRESSES and number(body[4:8]) in eni_links:
        notices.routing |= not Address.parse(body).address.is_link_local
    elif kind in _ROUTES and is_configured(body):
        route, deleted = Route.parse(body), kind == rtnl.RTM_DELROUTE
        if deleted and is_single(route.destination):
            notices.stripped.add(route.ifindex)
        elif body[5] not in _LEARNT or (deleted and route.is_default):
            notices.routing = True


def _affects_routing(kind: int, body: bytes, eni_links: Collection[int]) -> bool:
    """Ignores local routes and other links' addresses: IPVS mode adds them for each Service."""
    if kind in _ADDRESSES:
        return number(body[4:8]) in eni_links
    if kind in _ROUTES:
        return body[4] != LOCAL_TABLE
    if kind == _RTM_NEWNETCONF:
        found = attributes(body, 4)
        ifindex = number(found.get(_NETCONFA_IFINDEX))
        stops = body[0] == socket.AF_INET and found.get(_NETCONFA_FORWARDING) == bytes(4)
        return stops or ifindex == _ALL_LINKS or ifindex in eni_links
    return kind in (rtnl.RTM_NEWRULE, rtnl.RTM_DELRULE)
