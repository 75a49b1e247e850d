"""Reads the part of the host's network that concerns the node's ENIs and pods.

Other software may have thousands of links, addresses, rules and routes. The kernel leaves out what
it can filter, and the rest is dropped as it arrives. That can still take a second, so the daemon
calls these functions from a thread. Each uses a socket of its own.
"""

import errno
from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain

from pyroute2.netlink import rtnl

from ipamd.datapath.family import AF, BOTH, is_single
from ipamd.datapath.netlink import kernel, queries
from ipamd.datapath.netlink.kernel import MAIN_TABLE, Address, Link, Route, Rule, Snapshot
from ipamd.datapath.netlink.sockets import Netlink
from ipamd.datapath.routing import branches, declared
from ipamd.datapath.routing.declared import Node, WiredPod
from ipamd.errors import KernelError

ANY_TABLE = 0
# With more routes to networks in the main table, a snapshot is `crowded`.
MOST_NETWORKS = 64
# Of the routes that have the same family, table and link.
_MOST_ROUTES = 100
# The kernel resumes a dump of rules by position, so a DEL meanwhile makes it skip a rule.
_RULE_READINGS = 4
# In the header of a rule: no destination, no source, no TOS, and the main table.
_ALL_TO_MAIN = bytes([0, 0, 0, MAIN_TABLE])


def tables_by_mac(node: Node) -> dict[str, int]:
    """The table in which each ENI has its routes. The host chooses that of an unmanaged one."""
    managed = {eni.mac: declared.table_of(eni) for eni in node.enis}
    return {node.instance.mac: MAIN_TABLE} | {e.mac: ANY_TABLE for e in node.unmanaged} | managed


def read_node(node: Node, families: Collection[int], known: Iterable[int] = ()) -> Snapshot:
    """`known` are the indexes that the ENIs' links had last time, which saves a search."""
    tables = tables_by_mac(node)
    with closing(_filtering()) as netlink:
        enis = _eni_links(netlink, tables, known)
        veths = _links(netlink, (pod.ifindex for pod in node.pods))
        with_addresses = [*enis, *(pod.ifindex for pod in node.pods if _has_address(pod))]
        addresses = _addresses(netlink, families, with_addresses)
        wanted = [
            (tables[link.mac], i) for i, link in enis.items() if tables[link.mac] != MAIN_TABLE
        ]
        vlans = [pod.allocation.branch.vlan for pod in node.pods if pod.allocation.branch]
        wanted += [(branches.table_of(vlan), 0) for vlan in vlans]
        links = enis | veths | _vlan_links(netlink, vlans)
        dumps = (_routes(netlink, families, *each) for each in [(MAIN_TABLE, 0), *wanted])
        routes, crowded = _select(chain.from_iterable(dumps), links)
        rules = _rules(netlink, families)
        addresses |= set(_sources_on_other_links(netlink, rules, addresses))
    return Snapshot(links, addresses, routes, rules, crowded)


def read_pod(pod: WiredPod) -> Snapshot:
    """The host's side of one pod."""
    with closing(_filtering()) as netlink:
        if not (links := _links(netlink, [pod.ifindex])):
            return Snapshot({})
        addresses = _addresses(netlink, pod.families, links)
        bodies = list(_routes(netlink, pod.families, MAIN_TABLE, pod.ifindex))
        if branch := pod.allocation.branch:
            links |= _vlan_links(netlink, [branch.vlan])
            bodies += _routes(netlink, pod.families, branches.table_of(branch.vlan), 0)
        routes, _ = _select(bodies, links)
        rules: frozenset[Rule] = frozenset()
        for _ in range(_RULE_READINGS):
            rules |= _rules(netlink, pod.families)
            if rules.issuperset(declared.pod_rules(pod)):
                break
        return Snapshot(links, addresses, routes, rules)


def read_eni(mac: str) -> Snapshot:
    """One ENI's link and its addresses."""
    with closing(_filtering()) as netlink:
        links = _eni_links(netlink, [mac], ())
        return Snapshot(links, _addresses(netlink, BOTH, links))


def read_links(links: dict[int, Link]) -> Snapshot:
    """Adds the routes to these links. If some are VLAN links of branches, also the rules."""
    vlans = list(filter(None, (branches.vlan_of(link.name) for link in links.values())))
    with closing(_filtering()) as netlink:
        dumps = (_routes(netlink, BOTH, t, 0) for t in (MAIN_TABLE, *map(branches.table_of, vlans)))
        routes, _ = _select(chain.from_iterable(dumps), links)
        return Snapshot(links, routes=routes, rules=_rules(netlink, BOTH if vlans else ()))


def read_all() -> Snapshot:
    """For `ipamctl`: all links, addresses and rules, and a limited number of each link's routes."""
    with closing(_filtering()) as netlink:
        links = queries.search_links(netlink, lambda _: True)
        routes, crowded = _select(_routes(netlink, BOTH, ANY_TABLE, 0), links)
        addresses = netlink.search(rtnl.RTM_GETADDR, bytes(8), lambda body: body[0] in AF.values())
        rules = _dump(netlink, rtnl.RTM_GETRULE, BOTH, bytes(11))
        found = Snapshot(links, frozenset(map(Address.parse, addresses)), routes, crowded=crowded)
        return replace(found, rules=frozenset(map(Rule.parse, rules)))


def _filtering() -> Netlink:
    netlink = Netlink()
    netlink.ask_for_filtered_dumps()
    return netlink


def _has_address(pod: WiredPod) -> bool:
    return 6 in pod.families or pod.allocation.datapath == "ipvlan"


def _links(netlink: Netlink, indexes: Iterable[int]) -> dict[int, Link]:
    return {index: link for index in indexes if (link := queries.link_at(netlink, index))}


def _vlan_links(netlink: Netlink, vlans: Iterable[int]) -> dict[int, Link]:
    found = (queries.link_named(netlink, branches.link_name(vlan)) for vlan in vlans)
    return {link.ifindex: link for link in found if link}


def _eni_links(netlink: Netlink, macs: Collection[str], known: Iterable[int]) -> dict[int, Link]:
    links = _links(netlink, known)
    if not set(macs) <= {link.mac for link in links.values()}:
        links |= queries.search_links(netlink, lambda link: link.mac in macs)
    found = map(Snapshot(links).link_with_mac, macs)
    return {link.ifindex: link for link in found if link}


def _addresses(
    netlink: Netlink, families: Collection[int], links: Iterable[int]
) -> frozenset[Address]:
    found: set[Address] = set()
    for index in links:
        bodies = _dump(netlink, rtnl.RTM_GETADDR, families, bytes(3) + kernel.packed(index))
        found.update(Address.parse(body) for body in bodies if kernel.number(body[4:8]) == index)
    return frozenset(found)


def _routes(netlink: Netlink, families: Collection[int], table: int, link: int) -> Iterator[bytes]:
    """0 stands for any table, or any link."""
    selector = bytes(11) + kernel.route_selector(table, link)
    return filter(kernel.is_configured, _dump(netlink, rtnl.RTM_GETROUTE, families, selector))


def _rules(netlink: Netlink, families: Collection[int]) -> frozenset[Rule]:
    """Those at our priorities, and those for all packets. The kernel cannot filter rules."""
    bodies = _dump(netlink, rtnl.RTM_GETRULE, families, bytes(11))
    return frozenset(
        Rule.parse(body)
        for body in bodies
        if kernel.priority_of(body) in declared.PRIORITIES or body[1:5] == _ALL_TO_MAIN
    )


def _dump(netlink: Netlink, kind: int, families: Collection[int], rest: bytes) -> Iterator[bytes]:
    """`rest` is the request after its first byte, the family."""
    for af in (AF[family] for family in families):
        try:
            # If the kernel does not support the requested family, it dumps all families.
            yield from (body for body in netlink.bodies(kind, bytes([af]) + rest) if body[0] == af)
        except KernelError as error:
            if error.errno not in (errno.ENOENT, errno.ENODEV):  # no such table, or no such link
                raise


def _select(bodies: Iterable[bytes], links: Container[int]) -> tuple[frozenset[Route], bool]:
    """Keeps a limited number of routes. All links that are not in `links` count as one."""
    kept, networks = [], 0
    counts: Counter[tuple[int, int, int]] = Counter()
    for body in bodies:
        table, leaves_by = kernel.table_and_links(body)
        group = body[0], table, next((index for index in leaves_by if index in links), 0)
        counts[group] += 1
        is_network = table == MAIN_TABLE and kernel.leads_to_network(body)
        networks += is_network
        is_default = not body[1]
        if (
            counts[group] <= _MOST_ROUTES
            or is_default
            or (is_network and networks <= MOST_NETWORKS)
        ):
            kept.append(body)
    return frozenset(map(Route.parse, kept)), networks > MOST_NETWORKS


def _sources_on_other_links(
    netlink: Netlink, rules: Iterable[Rule], known: Collection[Address]
) -> Iterator[Address]:
    """A rule at FROM_ENI is not ours to remove while any link has its source address."""
    sources = {r.source for r in rules if r.priority == declared.FROM_ENI and is_single(r.source)}
    for address in {each.network_address for each in sources} - {each.address for each in known}:
        if queries.is_local(netlink, address):
            yield Address(0, address, address.max_prefixlen)
