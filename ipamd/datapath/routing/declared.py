"""The configuration that the kernel should have, as a function of the node's state.

ADD, start-up, repair and CHECK all work from this one description. This module has the host's
links, routes, rules and sysctls. NAT is in `nat.declared`, and the inside of a pod in
`pods.veth_declared`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from ipaddress import IPv4Network
from itertools import groupby
from typing import NamedTuple, Self

from ipamd.config import Settings
from ipamd.datapath import marks
from ipamd.datapath.family import (
    ANYWHERE,
    FORWARDING,
    POD_GATEWAY,
    USUAL_METRIC,
    VPC_GATEWAY6,
    Ip,
    Network,
    is_single,
    only,
    pod_gateway,
)
from ipamd.datapath.netlink import kernel
from ipamd.datapath.netlink.kernel import MAIN_TABLE, Address, Link, Route, Rule, Snapshot
from ipamd.datapath.routing import branches
from ipamd.datapath.routing.items import Item, LinkUp, Sysctl, forwards, ipv6_on, loose, without_dad
from ipamd.model import Allocation, Eni, Instance, is_egress

TO_POD = 512
TO_LOCAL_NETWORK = 1020
MARKED_FOR_ENI = 1021
SNAT_EXCLUDED = 1023
MARKED = 1024
AFTER_MARKED = 1025
TO_EXTERNAL_SERVICE = 1535
FROM_POD = 1536
FROM_ENI = 32765
MAIN = 32766  # the kernel's own rule
# The rules at these priorities work together with the rules of NAT.
FOR_MARKS = (TO_LOCAL_NETWORK, MARKED_FOR_ENI, SNAT_EXCLUDED, MARKED, AFTER_MARKED)
PRIORITIES = frozenset(
    [*branches.PRIORITIES, TO_POD, *FOR_MARKS, TO_EXTERNAL_SERVICE, FROM_POD, FROM_ENI, MAIN]
)

_LARGEST_MTU = 9001
_OTHER_CARDS_TABLES = 10000


class Uplink(NamedTuple):
    """One of a pod's ipvlan links: its ENI, and the data that its routes depend on."""

    addresses: tuple[Ip, ...]
    eni: Eni
    parent: Link
    instance: Instance
    settings: Settings


class WiredPod(NamedTuple):
    allocation: Allocation
    ifindex: int  # of its host veth
    eni: Eni | None  # the ENI that has its IPv4 address, if any
    eni6: Eni | None = None  # the ENI that has its IPv6 address
    uplinks: tuple[Uplink, ...] = ()  # of an ipvlan pod, if all its ENIs have links
    # Of its host veth, if known. The pod has this MAC in a permanent neighbour entry.
    mac: str = ""
    alias: str = ""
    trunk: Link | None = None  # for a pod on a branch ENI, if the node has the trunk's link

    @classmethod
    def of(cls, allocation: Allocation, ifindex: int, holder: Callable[[Ip], Eni | None]) -> Self:
        enis = {address.version: holder(address) for address in allocation.addresses}
        return cls(allocation, ifindex, enis.get(4), enis.get(6))

    @property
    def families(self) -> list[int]:
        return [address.version for address in self.allocation.addresses]

    def eni_of(self, address: Ip) -> Eni | None:
        return self.eni if address.version == 4 else self.eni6

    def uplink_of(self, address: Ip) -> Uplink | None:
        return next((uplink for uplink in self.uplinks if address in uplink.addresses), None)

    def with_uplinks(
        self, settings: Settings, instance: Instance, link_with_mac: Callable[[str], Link | None]
    ) -> Self:
        """Adds an uplink for each ENI. A dual-stack pod's addresses may be on two ENIs."""
        if self.allocation.datapath != "ipvlan":
            return self
        uplinks = []
        for eni, addresses in groupby(self.allocation.vpc_addresses, self.eni_of):
            if not (eni and (parent := link_with_mac(eni.mac))):
                return self
            uplinks.append(Uplink(tuple(addresses), eni, parent, instance, settings))
        return self._replace(uplinks=tuple(uplinks))


class FamiliesInUse(NamedTuple):
    """The families in which pods have addresses of the VPC, and those in which they have egress."""

    native: frozenset[int]
    egress: frozenset[int]

    @classmethod
    def of(cls, settings: Settings, allocations: Iterable[Allocation]) -> Self:
        """Pods that were wired under earlier settings count too."""
        native, egress = set(settings.families), set(filter(None, [settings.egress_family]))
        for allocation in allocations:
            native.add(allocation.address.version)
            if second := allocation.second:
                (egress if is_egress(second) else native).add(second.version)
        return cls(frozenset(native), frozenset(egress))

    @property
    def families(self) -> tuple[int, ...]:
        """The families that the node routes. The node may use IPv4, even if no pod does."""
        return tuple(sorted({4, *self.native, *self.egress}))


@dataclass(frozen=True)
class Node:
    settings: Settings
    instance: Instance
    enis: Sequence[Eni]
    pods: Sequence[WiredPod]
    unmanaged: Sequence[Eni] = ()  # the other ENIs that are attached
    # The settings turn marks off, but connections that need them are still open.
    draining: bool = False

    @cached_property
    def in_use(self) -> FamiliesInUse:
        return FamiliesInUse.of(self.settings, (pod.allocation for pod in self.pods))

    @cached_property
    def eni_mtu(self) -> int:
        """At least the largest MTU of any pod, because its peers still send packets that large."""
        of_pods = (min(pod.allocation.mtu, _LARGEST_MTU) for pod in self.pods)
        return max([self.settings.eni_mtu, *of_pods])

    @cached_property
    def strict_families(self) -> frozenset[int]:
        """The families in which branch pods use strict mode, or new ones would."""
        settings, allocations = self.settings, (pod.allocation for pod in self.pods)
        in_use = {
            a.version for each in filter(branches.is_strict, allocations) for a in each.addresses
        }
        is_on = settings.pod_eni and settings.branch_mode == "strict"
        return frozenset(in_use.union(settings.families if is_on else ()))

    @property
    def trunk(self) -> Eni | None:
        """None also if no pod has a branch, and none can get one."""
        if self.settings.pod_eni or any(pod.allocation.branch for pod in self.pods):
            return next((eni for eni in self.unmanaged if eni.is_trunk), None)
        return None

    @property
    def does_snat(self) -> bool:
        """Whether pods' IPv4 addresses get SNAT. A pod's own IPv6 address never needs it."""
        return 4 in self.in_use.native and not self.settings.external_snat

    @property
    def excluded_from_snat(self) -> list[Network]:
        """The destinations that see a pod's own IPv4 address."""
        instance, excluded = self.instance, self.settings.exclude_snat_cidrs
        return list(dict.fromkeys((*instance.vpc_cidrs, *excluded, *instance.peered_cidrs)))

    @property
    def marks_replies(self) -> bool:
        return self.settings.node_port_support or self.draining

    @property
    def uses_marks(self) -> bool:
        return self.marks_replies or not self.settings.external_snat


class OwnAddress(NamedTuple):
    """An address of the node on one of its ENIs, and the route table for packets from it."""

    address: Ip
    table: int
    mark: marks.Mark  # sends a packet to that table
    eni_id: str


def table_of(eni: Eni) -> int:
    if card := eni.place.card:
        return _OTHER_CARDS_TABLES + 100 * card + eni.device
    return MAIN_TABLE if eni.is_primary else eni.device + 1


def own_addresses(node: Node, found: Snapshot) -> list[OwnAddress]:
    """The node's addresses. An unmanaged ENI uses the route table that the host made for it."""
    on_links: dict[int, set[Ip]] = {}
    for each in found.addresses:
        if not each.address.is_link_local:
            on_links.setdefault(each.ifindex, set()).add(each.address)
    connmark, result = node.settings.connmark, []
    hosts_tables = tables_by_link(found) if node.unmanaged else {}
    for eni, number in _numbered([*node.enis, *node.unmanaged]):
        link, managed = found.link_with_mac(eni.mac), eni in node.enis
        ifindex = link.ifindex if link else 0
        addresses = on_links.get(ifindex, set())
        own_ipv4 = [eni.address] if eni.address else []
        if managed:
            addresses = {*own_ipv4, *(a for a in addresses if not eni.holds(a))}
        elif (ifindex, 4) in hosts_tables:  # an address may be on `lo`, or be a Service's
            addresses |= {*own_ipv4, *(b.network_address for b in eni.blocks if is_single(b))}
        for address in sorted(addresses, key=lambda address: (address.version, int(address))):
            if address.version not in node.in_use.families:
                continue
            table = table_of(eni) if managed else hosts_tables.get((ifindex, address.version))
            if table in (None, MAIN_TABLE):
                own = OwnAddress(address, MAIN_TABLE, marks.by_primary_eni(connmark), eni.id)
            else:
                own = OwnAddress(address, table, marks.by_eni(connmark, number), eni.id)
            result.append(own)
    return result


def tables_by_link(found: Snapshot) -> dict[tuple[int, int], int]:
    """By link index and family, the table other than `main` that has the link's widest route."""
    routes = [route for route in found.routes if route.table != MAIN_TABLE and route.ifindex]
    routes.sort(key=lambda route: (route.destination.prefixlen, route.table), reverse=True)
    return {(route.ifindex, route.family): route.table for route in routes}


def _numbered(enis: Sequence[Eni]) -> list[tuple[Eni, int]]:
    """An ENI's number in marks is its device number. ENIs of other cards get unused numbers."""
    numbers = range(marks.LAST_ENI_NUMBER, -1, -1)
    usual = {
        eni.device: eni
        for eni in enis
        if eni.attachment and not eni.place.card and eni.device in numbers
    }
    others = sorted((eni for eni in enis if eni not in usual.values()), key=lambda eni: eni.id)
    left = zip(others, (number for number in numbers if number not in usual), strict=False)
    return [*((usual[number], number) for number in sorted(usual)), *left]


def gateway_address(pod: WiredPod) -> Address:
    """The host's source for neighbour discovery. A kernel-generated address would wait for DAD."""
    return Address(pod.ifindex, pod_gateway(6, pod.allocation.sandbox.position), 64)


def table_to_pod(allocation: Allocation) -> int:
    branch = allocation.branch
    return branches.table_of(branch.vlan) if branch and branch.strict else MAIN_TABLE


def pod_routes(pod: WiredPod) -> list[Route]:
    table = table_to_pod(pod.allocation)
    return [
        Route(table, only(address), pod.ifindex, None, USUAL_METRIC[address.version])
        for address in pod.allocation.addresses
    ]


def pod_rules(pod: WiredPod) -> list[Rule]:
    branch = pod.allocation.branch
    if branch and branch.strict:
        return list(branches.strict_rules(pod.allocation, branch))
    rules = []
    for address in pod.allocation.addresses:
        own, eni = only(address), pod.eni_of(address)
        rules.append(Rule.going_to(own, TO_POD, MAIN_TABLE))
        # The VPC drops a packet that leaves through an ENI without its source address.
        if branch and not is_egress(address):
            rules.append(Rule.coming_from(own, FROM_POD, branches.table_of(branch.vlan)))
        elif eni and not eni.is_primary:
            rules.append(Rule.coming_from(own, FROM_POD, table_of(eni)))
    return rules


def for_handing_over(pod: WiredPod) -> list[Sysctl | Address]:
    """An ipvlan pod uses its veth for replies that the host must translate. See `ipvlan_marks`."""
    if pod.allocation.datapath != "ipvlan" or pod.allocation.address.version != 4:
        return []
    # On a link without an address, a loose rp_filter is as strict as a strict one.
    return [loose(pod.allocation.veth), kernel.HostScopeAddress(pod.ifindex, POD_GATEWAY, 32)]


def host_veth(pod: WiredPod) -> LinkUp:
    """The rules of NAT and NetworkPolicy know a pod by the name of this link."""
    return LinkUp(pod.ifindex, pod.allocation.mtu, pod.allocation.veth, pod.mac, pod.alias)


def for_pod(pod: WiredPod) -> list[Item]:
    items: list[Item] = [host_veth(pod), forwards(pod.allocation.veth)]
    if 6 in pod.families:
        items += [*ipv6_on(pod.allocation.veth), gateway_address(pod)]
    return [*items, *for_handing_over(pod), *pod_routes(pod), *pod_rules(pod)]


def for_eni(eni: Eni, node: Node, found: Snapshot) -> Iterator[Item]:
    link, table = found.link_with_mac(eni.mac), table_of(eni)
    if eni.address and not eni.is_primary:
        yield Rule.coming_from(only(eni.address), FROM_ENI, table)
    if link is None:
        return
    yield LinkUp(link.ifindex, node.eni_mtu, may_be_port=eni.is_primary)
    yield forwards(link.name)
    # After DNAT, a pod's traffic can arrive on one ENI while its route table uses another.
    yield loose(link.name)
    if eni.is_primary:
        return
    if eni.address and eni.subnet.cidr:
        yield Address(link.ifindex, eni.address, eni.subnet.cidr.prefixlen)
        yield Route(table, only(eni.subnet.gateway), link.ifindex)
        yield Route(table, ANYWHERE[4], link.ifindex, eni.subnet.gateway)
    # Configure IPv6 even before the ENI has a prefix, so that its first pod does not wait.
    if 6 in node.in_use.native:
        yield without_dad(link.name)
        yield from ipv6_on(link.name)
        yield default_route6(eni, link)


def default_route6(eni: Eni, link: Link) -> Route:
    return Route(table_of(eni), ANYWHERE[6], link.ifindex, VPC_GATEWAY6, USUAL_METRIC[6])


def for_node(node: Node, found: Snapshot) -> Iterator[Item]:
    settings, families = node.settings, node.in_use.families
    if 6 in families and (primary := found.link_with_mac(node.instance.mac)):
        # Set this first: with a lower accept_ra, forwarding deletes the learned default route.
        yield Sysctl(f"net/ipv6/conf/{primary.name}/accept_ra", "2")
    for family in families:
        yield Sysctl(FORWARDING[family], "1")
    yield forwards("default")
    yield from _rules_for_marks(node, found)
    yield from branches.for_node(node.strict_families, found)
    for cidr in settings.external_service_cidrs:
        # The main table's default route and its route to the subnet use the primary ENI,
        # where the VPC would drop a packet that has a secondary ENI's source.
        for part in _without(cidr, node.instance.subnet.cidr):
            yield Rule.going_to(part, TO_EXTERNAL_SERVICE, MAIN_TABLE)._replace(skips_default=True)


def _rules_for_marks(node: Node, found: Snapshot) -> Iterator[Rule]:
    """Routing comes after DNAT, so these rules see a connection's real destination.

    No hook of iptables runs between DNAT and routing. So a first packet is marked whatever its
    destination. If that is excluded from SNAT, a rule at SNAT_EXCLUDED skips the rule at MARKED.
    """
    connmark = node.settings.connmark
    if node.does_snat:
        yield Rule.for_all(4, AFTER_MARKED, 0)._replace(goto=0)
        mark = marks.by_destination(connmark)
        for cidr in node.excluded_from_snat:
            # Split 0.0.0.0/0: the kernel treats a rule without a destination as a duplicate.
            for part in [cidr] if cidr.prefixlen else cidr.subnets():
                yield Rule(SNAT_EXCLUDED, 0, ANYWHERE[4], part, mark, AFTER_MARKED)
    if node.marks_replies:
        yield from _rules_for_replies(node, found)
    for family in node.in_use.families if node.uses_marks else ():
        yield Rule.for_all(family, MARKED, MAIN_TABLE, marks.by_primary_eni(connmark))
    if node.uses_marks and 6 in node.in_use.native:
        # Secondary ENIs have no IPv6 address, so masquerading gives the primary ENI's.
        yield Rule.for_all(6, MARKED, MAIN_TABLE, marks.Mark.bits(marks.KUBE_MASQUERADE))


def _rules_for_replies(node: Node, found: Snapshot) -> Iterator[Rule]:
    """A reply from an ENI's address uses that ENI, unless the client is behind another link.

    Such a link is a bridge or a tunnel of the host.
    """
    secondary = [own for own in own_addresses(node, found) if own.table != MAIN_TABLE]
    for own in secondary:
        yield Rule.for_all(own.address.version, MARKED_FOR_ENI, own.table, own.mark)
    families = {own.address.version for own in secondary}
    mark = marks.by_any_eni(node.settings.connmark)
    for route in () if found.crowded else routes_by_other_links(node, found):
        network = route.destination
        in_vpc = any(network.network_address in cidr for cidr in node.instance.vpc_cidrs)
        if route.family in families and not (is_single(network) or route.is_default or in_vpc):
            yield Rule.going_to(network, TO_LOCAL_NETWORK, MAIN_TABLE)._replace(mark=mark)


def routes_by_other_links(node: Node, found: Snapshot) -> list[Route]:
    """The main table's routes by links that are neither ENIs nor pods' veths."""
    enis = (found.link_with_mac(eni.mac) for eni in (*node.enis, *node.unmanaged))
    known = {0, *(link.ifindex for link in enis if link), *(pod.ifindex for pod in node.pods)}
    return [r for r in found.routes if r.table == MAIN_TABLE and r.ifindex not in known]


def _without(cidr: IPv4Network, part: IPv4Network | None) -> list[IPv4Network]:
    if part is None:
        return [cidr]
    if cidr.subnet_of(part):
        return []
    return sorted(cidr.address_exclude(part)) if part.subnet_of(cidr) else [cidr]


def everything(node: Node, found: Snapshot) -> dict[Item, str]:
    """Maps each item to its pod, ENI or node. Apply the sysctls first, then the rest in order."""
    items = dict.fromkeys(for_node(node, found), "the node")
    for eni in node.enis:
        items |= dict.fromkeys(for_eni(eni, node, found), eni.id)
    trunk = found.link_with_mac(node.trunk.mac) if node.trunk else None
    if node.trunk and trunk:
        items |= dict.fromkeys(branches.for_trunk(trunk, node.eni_mtu), node.trunk.id)
    for pod in node.pods:
        items |= dict.fromkeys(for_pod(pod), str(pod.allocation))
        if pod.ifindex in found.links:  # otherwise its VLAN link may not have been read either
            of_branch = branches.for_branch(pod.allocation, trunk, found)
            items |= dict.fromkeys(of_branch, str(pod.allocation))
    return items
