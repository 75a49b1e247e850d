"""What the kernel should hold, as a function of the node's state.

ADD, start-up, repair and CHECK all work from this one description. NAT is declared in `nat`,
and the inside of an ipvlan pod goes on in `declared_ipvlan`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from ipaddress import IPv4Address, IPv6Address
from itertools import groupby
from typing import NamedTuple, Self

from ipamd.config import Settings
from ipamd.datapath.family import ANYWHERE, FORWARDING, USUAL_METRIC, Ip, only
from ipamd.datapath.kernel import (
    MAIN_TABLE,
    Address,
    HiddenAddress,
    Link,
    Neighbour,
    Route,
    Rule,
    Snapshot,
)
from ipamd.model import Allocation, Eni, Instance, is_egress

POD_GATEWAY = IPv4Address("169.254.1.1")
POD_GATEWAY6 = IPv6Address("fe80::1")
# The VPC's router answers to this on every ENI's link.
VPC_GATEWAY6 = IPv6Address("fe80:ec2::1")
_TO_POD_GATEWAY = only(POD_GATEWAY)

TO_POD = 512
MARKED = 1024
TO_EXTERNAL_SERVICE = 1535
FROM_POD = 1536
FROM_ENI = 32765


class LinkUp(NamedTuple):
    ifindex: int
    mtu: int  # 0 for any


class Sysctl(NamedTuple):
    name: str
    value: str


Item = LinkUp | Address | Route | Rule | Sysctl


class Uplink(NamedTuple):
    """One of a pod's ipvlan links: the ENI that it is on, and what decides the routes by it."""

    addresses: tuple[Ip, ...]
    eni: Eni
    parent: Link
    instance: Instance
    settings: Settings


class WiredPod(NamedTuple):
    allocation: Allocation
    ifindex: int  # of its host veth
    eni: Eni | None  # the one that holds its IPv4 address, if any does
    eni6: Eni | None = None  # the one that holds its IPv6 address
    uplinks: tuple[Uplink, ...] = ()  # of an ipvlan pod, if all its ENIs have links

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
        """One for each ENI: a dual-stack pod's addresses may be on two."""
        if self.allocation.datapath != "ipvlan":
            return self
        uplinks = []
        for eni, addresses in groupby(self.allocation.vpc_addresses, self.eni_of):
            if not (eni and (parent := link_with_mac(eni.mac))):
                return self
            uplinks.append(Uplink(tuple(addresses), eni, parent, instance, settings))
        return self._replace(uplinks=tuple(uplinks))


class Carried(NamedTuple):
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
        """Those that the node routes. Every ENI has an IPv4 address, whatever the pods have."""
        return tuple(sorted({4, *self.native, *self.egress}))


@dataclass(frozen=True)
class Node:
    settings: Settings
    instance: Instance
    enis: Sequence[Eni]
    pods: Sequence[WiredPod]

    @cached_property
    def carried(self) -> Carried:
        return Carried.of(self.settings, (pod.allocation for pod in self.pods))

    @cached_property
    def has_ipvlan(self) -> bool:
        return "ipvlan" in (self.settings.datapath, *(p.allocation.datapath for p in self.pods))


def table_of(eni: Eni) -> int:
    return MAIN_TABLE if eni.is_primary else eni.device + 1


def marks_connections(settings: Settings) -> bool:
    return settings.node_port_support or not settings.external_snat


def inside_pod(
    allocation: Allocation, ifindex: int, host_mac: str
) -> Iterator[Address | Route | Neighbour]:
    for address in allocation.addresses:
        yield Address(ifindex, address, address.max_prefixlen)
        if address.version == 4:
            yield Route(MAIN_TABLE, _TO_POD_GATEWAY, ifindex)
            yield Route(MAIN_TABLE, ANYWHERE[4], ifindex, POD_GATEWAY)
            yield Neighbour(ifindex, POD_GATEWAY, host_mac)
        else:
            # At one metric, IPv6 would spread traffic over all of a pod's interfaces.
            yield Route(MAIN_TABLE, ANYWHERE[6], ifindex, POD_GATEWAY6, USUAL_METRIC[6] + ifindex)
            yield Neighbour(ifindex, POD_GATEWAY6, host_mac)


def ipv6_on(link: str) -> list[Sysctl]:
    """For a link whose routes are ours alone, so that no router advertisement may add one."""
    return [Sysctl(f"net/ipv6/conf/{link}/{name}", "0") for name in ("accept_ra", "disable_ipv6")]


def gateway_address(pod: WiredPod) -> Address:
    """The host asks for the pod's MAC from this. One that the kernel made would wait for DAD."""
    return Address(pod.ifindex, POD_GATEWAY6, 64)


def pod_routes(pod: WiredPod) -> list[Route]:
    return [
        Route(MAIN_TABLE, only(address), pod.ifindex, None, USUAL_METRIC[address.version])
        for address in pod.allocation.addresses
    ]


def pod_rules(pod: WiredPod) -> list[Rule]:
    rules = []
    for address in pod.allocation.addresses:
        own, eni = only(address), pod.eni_of(address)
        rules.append(Rule.going_to(own, TO_POD, MAIN_TABLE))
        if eni and not eni.is_primary:
            # The VPC drops a packet that leaves by an ENI which does not hold its source.
            rules.append(Rule.coming_from(own, FROM_POD, table_of(eni)))
    return rules


def forwards(link: str) -> Sysctl:
    """IPv4 goes by the setting of the link on which a packet arrives."""
    return Sysctl(f"net/ipv4/conf/{link}/forwarding", "1")


def loose(link: str) -> Sysctl:
    """The link takes packets whose source has its route by another."""
    return Sysctl(f"net/ipv4/conf/{link}/rp_filter", "2")


def for_handing_over(pod: WiredPod) -> list[Sysctl | Address]:
    """An ipvlan pod sends up its veth the replies that the host must translate: see `steering`."""
    if pod.allocation.datapath != "ipvlan" or pod.allocation.address.version != 4:
        return []
    # On a link without an address, a loose rp_filter is as strict as a strict one.
    return [loose(pod.allocation.veth), HiddenAddress(pod.ifindex, POD_GATEWAY, 32)]


def for_pod(pod: WiredPod) -> list[Item]:
    items: list[Item] = [LinkUp(pod.ifindex, pod.allocation.mtu), forwards(pod.allocation.veth)]
    if 6 in pod.families:
        items += [*ipv6_on(pod.allocation.veth), gateway_address(pod)]
    return [*items, *for_handing_over(pod), *pod_routes(pod), *pod_rules(pod)]


def for_eni(eni: Eni, node: Node, found: Snapshot) -> Iterator[Item]:
    link, table = found.link_with_mac(eni.mac), table_of(eni)
    if not eni.is_primary:
        yield Rule.coming_from(only(eni.address), FROM_ENI, table)
    if link is None:
        return
    yield LinkUp(link.ifindex, node.settings.eni_mtu)
    yield forwards(link.name)
    # Marked traffic arrives on the primary ENI for pods whose own table leads out by another. An
    # ipvlan pod's arrives on any, while the route back to that pod is its veth.
    if node.has_ipvlan or (eni.is_primary and marks_connections(node.settings)):
        yield loose(link.name)
    if eni.is_primary:
        return
    yield Address(link.ifindex, eni.address, eni.subnet.cidr.prefixlen)
    yield Route(table, only(eni.subnet.gateway), link.ifindex)
    yield Route(table, ANYWHERE[4], link.ifindex, eni.subnet.gateway)
    # Whether or not it has a prefix yet, so that the first pod of one need not wait for this.
    if 6 in node.carried.native:
        # Until its link-local address has passed DAD, the link cannot ask for the router's MAC.
        yield Sysctl(f"net/ipv6/conf/{link.name}/accept_dad", "0")
        yield from ipv6_on(link.name)
        yield Route(table, ANYWHERE[6], link.ifindex, VPC_GATEWAY6, USUAL_METRIC[6])


def for_node(node: Node, found: Snapshot) -> Iterator[Item]:
    settings, families = node.settings, node.carried.families
    if 6 in families and (primary := found.link_with_mac(node.instance.mac)):
        # First, since forwarding makes a link with less drop the default route that it learnt.
        yield Sysctl(f"net/ipv6/conf/{primary.name}/accept_ra", "2")
    for family in families:
        yield Sysctl(FORWARDING[family], "1")
        if marks_connections(settings):
            yield Rule.for_all(family, MARKED, MAIN_TABLE, settings.connmark)
    yield forwards("default")
    for cidr in settings.external_service_cidrs:
        yield Rule.going_to(cidr, TO_EXTERNAL_SERVICE, MAIN_TABLE)


def everything(node: Node, found: Snapshot) -> dict[Item, str]:
    """Each item, with the name of what it serves. They can be made in this order, sysctls first."""
    items = dict.fromkeys(for_node(node, found), "the node")
    for eni in node.enis:
        items |= dict.fromkeys(for_eni(eni, node, found), eni.id)
    for pod in node.pods:
        items |= dict.fromkeys(for_pod(pod), str(pod.allocation))
    return items
