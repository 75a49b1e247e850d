"""The declared state inside an ipvlan pod, in addition to that of `veth_declared`."""

from collections.abc import Iterator
from ipaddress import IPv6Network
from typing import NamedTuple

from ipamd.datapath.family import ANYWHERE, POD_GATEWAY6, VPC_GATEWAY6, Ip, Network, only
from ipamd.datapath.marks import Mark
from ipamd.datapath.netlink.kernel import Address, Neighbour, Route, Rule
from ipamd.datapath.pods import naming, veth_declared
from ipamd.datapath.routing.declared import Uplink
from ipamd.datapath.routing.items import Sysctl, ipv6_on, loose, without_dad
from ipamd.model import Allocation

# The marks that `ipvlan_marks` sets. They are above the bits that service meshes use.
BY_HOST, BY_ENI = 0x1000000, 0x2000000
MARK_PRIORITY = 1024  # the priority of the routing rules that match these marks
# The daemon does not read the VPC's IPv6 CIDRs. It assumes a /56, the size that Amazon assigns.
_VPC_LENGTH6 = 56


class PodLinks(NamedTuple):
    """Link indexes in the pod. The veth's index gives each interface its own metric and tables."""

    veth: int
    ipvlan: int

    @property
    def metric(self) -> int:
        return 512 + self.veth

    def table(self, mark: int) -> int:
        return 1000 + 2 * self.veth + (mark == BY_ENI)


def sysctls(allocation: Allocation, uplink: Uplink) -> list[Sysctl]:
    name = naming.ipvlan_name(allocation, uplink.addresses[0])
    items = [loose(name), loose(naming.pod_end(allocation))]
    if all(address.version == 4 for address in allocation.vpc_addresses):
        # Disable IPv6, or a router advertisement from the VPC could divert the pod's IPv6 egress.
        return [*items, Sysctl(f"net/ipv6/conf/{name}/disable_ipv6", "1")]
    return [*items, without_dad(name), *ipv6_on(name)]


def inside_pod(
    allocation: Allocation, uplink: Uplink, links: PodLinks
) -> Iterator[Address | Neighbour | Route | Rule]:
    """Yields the items in an order in which the kernel accepts them."""
    eni = uplink.eni
    # Container runtimes expect all of a pod's addresses on the interface that they asked for.
    named = allocation.address in uplink.addresses
    for address in allocation.vpc_addresses if named else uplink.addresses:
        yield Address(links.ipvlan, address, address.max_prefixlen)
    yield from direct_routes(allocation, uplink, links)
    for address in uplink.addresses:
        family, anywhere = address.version, ANYWHERE[address.version]
        if family == 6:
            # ipvlan delivers a frame for the ENI's own MAC to a pod on that ENI, or to the host.
            yield Neighbour(links.ipvlan, POD_GATEWAY6, eni.mac)
        elif not veth_declared.is_first(allocation):
            # The kernel looks for a route's gateway in that route's table, and then in the main
            # table. An additional interface has no route to the subnet in the main table.
            yield Route(links.table(BY_ENI), only(eni.subnet.gateway), links.ipvlan)
        for mark, ifindex, gateway in (
            (BY_HOST, links.veth, veth_declared.GATEWAYS[family]),
            (BY_ENI, links.ipvlan, eni.subnet.gateway if family == 4 else VPC_GATEWAY6),
        ):
            yield Route(links.table(mark), anywhere, ifindex, gateway, links.metric)
            yield Rule(MARK_PRIORITY, links.table(mark), only(address), anywhere, Mark.bits(mark))


def direct_routes(allocation: Allocation, uplink: Uplink, links: PodLinks) -> Iterator[Route]:
    """The routes through the ipvlan link, and the more specific routes through the host.

    CIDRs that are excluded from SNAT get no route: 172.16.0.0/12, say, may contain the Services.
    """
    addresses, eni, _, instance, settings = uplink
    table = veth_declared.table_of(allocation, links.veth)
    for address in addresses:
        hops: dict[Network, tuple[int, Ip | None]] = {}
        to_host = links.veth, veth_declared.GATEWAYS[address.version]
        if address.version == 4:
            assert eni.subnet.cidr
            hops[eni.subnet.cidr] = links.ipvlan, None  # so that ARP finds pods on the same ENI
            of_host = (only(own) for own in (instance.address, eni.address) if own)
            for cidr in (*of_host, *settings.external_service_cidrs):
                hops.setdefault(cidr, to_host)
            for cidr in (*instance.vpc_cidrs, *instance.peered_cidrs):
                hops.setdefault(cidr, (links.ipvlan, eni.subnet.gateway))
        else:
            hops[IPv6Network((address, _VPC_LENGTH6), strict=False)] = links.ipvlan, VPC_GATEWAY6
            hops |= dict.fromkeys(eni.prefixes6, (links.ipvlan, POD_GATEWAY6))
            if instance.address6:
                hops[only(instance.address6)] = to_host
        for destination, (ifindex, gateway) in hops.items():
            yield Route(table, destination, ifindex, gateway, links.metric)
