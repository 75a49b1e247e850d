"""The declared state of a veth inside a pod. `ipvlan_declared` adds that of ipvlan links.

A pod's first interface is eth0. Each additional interface has its own route table, which a rule
selects by source address. So its replies leave through it, and all other traffic uses eth0.
For the interfaces on further network cards, the numbers are those of amazon-vpc-cni-k8s.
"""

from collections.abc import Iterator

from ipamd.datapath.family import (
    ANYWHERE,
    POD_GATEWAY,
    POD_GATEWAY6,
    USUAL_METRIC,
    Ip,
    only,
    pod_gateway,
)
from ipamd.datapath.netlink.kernel import MAIN_TABLE, Address, Neighbour, Route, Rule
from ipamd.datapath.routing.declared import FROM_POD
from ipamd.model import Allocation

GATEWAYS: dict[int, Ip] = {4: POD_GATEWAY, 6: POD_GATEWAY6}
# Above the metrics that other plugins give to eth0's default route.
_ADDITIONAL_METRIC = 32000
_FIRST_TABLE = 32000
_FROM_OTHER_CARD = 1


def is_first(allocation: Allocation) -> bool:
    return allocation.sandbox.ifname == "eth0"


def table_of(allocation: Allocation, veth_index: int) -> int:
    if is_first(allocation):
        return MAIN_TABLE
    return allocation.sandbox.position or _FIRST_TABLE + veth_index


def source_rule(address: Ip, table: int, position: int = 0) -> Rule:
    return Rule.coming_from(only(address), _FROM_OTHER_CARD if position else FROM_POD, table)


def items(
    allocation: Allocation, ifindex: int, host_mac: str
) -> Iterator[Address | Neighbour | Route | Rule]:
    """Yields the items in an order in which the kernel accepts them."""
    position = allocation.sandbox.position
    for address in allocation.addresses:
        family, table = address.version, table_of(allocation, ifindex)
        gateway = pod_gateway(family, position)
        yield Address(ifindex, address, address.max_prefixlen)
        yield Neighbour(ifindex, gateway, host_mac)
        if is_first(allocation):
            # With equal metrics, IPv6 would balance traffic over this and another plugin's route.
            metric = 0 if family == 4 else USUAL_METRIC[6] + ifindex
            yield from _default_route(gateway, MAIN_TABLE, ifindex, metric)
        elif position:
            yield from _default_route(gateway, table, ifindex, USUAL_METRIC[family])
            yield source_rule(address, table, position)
        else:
            # The default route in the main table is for sockets that are bound to this link, and
            # for a pod that has no other default route.
            yield from _default_route(gateway, MAIN_TABLE, ifindex, _ADDITIONAL_METRIC + ifindex)
            yield from _default_route(gateway, table, ifindex, _ADDITIONAL_METRIC)
            yield source_rule(address, table)


def _default_route(gateway: Ip, table: int, ifindex: int, metric: int) -> Iterator[Route]:
    if gateway.version == 4:
        yield Route(table, only(gateway), ifindex, None, metric)
    yield Route(table, ANYWHERE[gateway.version], ifindex, gateway, metric)
