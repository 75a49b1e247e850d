"""Asks the kernel for single links, and for everything in a pod's namespace."""

import errno
import itertools
from collections.abc import Callable, Collection, Container, Iterator

from pyroute2.netlink import rtnl
from pyroute2.netlink.rtnl.ndmsg import NUD_PERMANENT

from ipamd.datapath.family import AF, BOTH, OF_AF, Ip
from ipamd.datapath.netlink import requests
from ipamd.datapath.netlink.kernel import (
    LINK_HEADER,
    Address,
    Link,
    Neighbour,
    Route,
    Rule,
    Snapshot,
    is_configured,
    number,
)
from ipamd.datapath.netlink.sockets import Netlink, attributes, request
from ipamd.errors import KernelError

# A pod with CAP_NET_ADMIN can fill its namespace. This limits what that costs the daemon.
MOST_IN_A_POD = 5000
_IFLA_OPERSTATE, _IF_OPER_UP = 16, 6


def snapshot(netlink: Netlink, families: Collection[int] = BOTH) -> Snapshot:
    """Everything in a pod's namespace. For the host's, see `routing.reader`."""
    routes = filter(is_configured, _dump(netlink, rtnl.RTM_GETROUTE, 12, families, "routes"))
    links = map(
        Link.parse, netlink.dump(rtnl.RTM_GETLINK, bytes(LINK_HEADER.size), _limit("links"))
    )
    return Snapshot(
        {link.ifindex: link for link in links},
        frozenset(map(Address.parse, _dump(netlink, rtnl.RTM_GETADDR, 8, families, "addresses"))),
        frozenset(map(Route.parse, routes)),
        frozenset(map(Rule.parse, _dump(netlink, rtnl.RTM_GETRULE, 12, families, "rules"))),
    )


def neighbours(netlink: Netlink, families: Collection[int]) -> frozenset[Neighbour]:
    bodies = _dump(netlink, rtnl.RTM_GETNEIGH, 12, families, "neighbours")
    return frozenset(map(Neighbour.parse, bodies))


def permanent_neighbours(netlink: Netlink, links: Container[int]) -> set[Neighbour]:
    def wanted(body: bytes) -> bool:
        is_ip = body[0] in OF_AF
        return is_ip and number(body[4:8]) in links and number(body[8:10]) == NUD_PERMANENT

    return set(map(Neighbour.parse, netlink.search(rtnl.RTM_GETNEIGH, bytes(12), wanted)))


def _dump(
    netlink: Netlink, kind: int, header: int, families: Collection[int], what: str
) -> Iterator[bytes]:
    for af in (AF[family] for family in families):
        # If the kernel does not support the requested family, it dumps all families.
        dumped = netlink.dump(kind, bytes([af]).ljust(header, b"\0"), _limit(what))
        yield from (body for body in dumped if body[0] == af)


class TooLarge(KernelError):
    """The dump was not read to its end, so its socket is of no more use."""


def _limit(what: str) -> Callable[[bytes], bool]:
    counted = itertools.count()

    def keep(_: bytes) -> bool:
        if next(counted) == MOST_IN_A_POD:
            raise TooLarge(
                f"the pod has more than {MOST_IN_A_POD} {what}, so ipamd does not look inside it",
                "look with `ip` in the pod's namespace",
            )
        return True

    return keep


def search_links(netlink: Netlink, wanted: Callable[[Link], object]) -> dict[int, Link]:
    bodies = netlink.search(
        rtnl.RTM_GETLINK, bytes(LINK_HEADER.size), lambda b: wanted(Link.parse(b))
    )
    return {link.ifindex: link for link in map(Link.parse, bodies)}


def link_at(netlink: Netlink, ifindex: int) -> Link | None:
    return _find_link(netlink, _link_query(ifindex)) if ifindex else None


def link_named(netlink: Netlink, name: str) -> Link | None:
    return _find_link(netlink, requests.find_link(name=name))


def _find_link(netlink: Netlink, query: bytes) -> Link | None:
    try:
        return Link.parse(netlink.get("look up a link", query))
    except KernelError as error:
        if error.errno != errno.ENODEV:
            raise
        return None


def _link_query(ifindex: int) -> bytes:
    return request(rtnl.RTM_GETLINK, LINK_HEADER.pack(0, 0, ifindex, 0, 0))


def is_operational(netlink: Netlink, ifindex: int) -> bool:
    """Whether the link can send. That starts a moment after it gets carrier.

    Since Linux 6.8, this query also makes the kernel finish that step at once.
    """
    body = netlink.get("look up a link", _link_query(ifindex))
    return number(attributes(body, LINK_HEADER.size).get(_IFLA_OPERSTATE)) == _IF_OPER_UP


def is_local(netlink: Netlink, address: Ip) -> bool:
    try:
        route = netlink.get(f"look up {address}", requests.find_route(destination=address))
    except KernelError as error:
        if error.errno not in (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EINVAL, errno.EACCES):
            raise
        return False  # there is no route, or one that drops packets
    return bool(route[7] == rtnl.rt_type["local"])
