"""The host's declared configuration for pods on branch ENIs. docs/branches.md explains it.

The names, tables and priorities are those of amazon-vpc-cni-k8s, so that either plugin can delete
the other's pods.
"""

import re
from collections.abc import Collection, Iterator
from socket import IPPROTO_ICMPV6

from ipamd.datapath.family import ANYWHERE, USUAL_METRIC, VPC_GATEWAY6, is_single, only
from ipamd.datapath.netlink.kernel import LOCAL_TABLE, Link, Route, Rule, Snapshot
from ipamd.datapath.routing import items
from ipamd.datapath.routing.items import Item, LinkUp, Sysctl, VlanLink
from ipamd.model import VLANS, Allocation, Branch

KERNELS_LOCAL = 0
BY_LINK = 10
LOCAL = 20
NO_OTHER_WAY = 21
PRIORITIES = (KERNELS_LOCAL, BY_LINK, LOCAL, NO_OTHER_WAY)
# How the names of VLAN links start, and those of the veths of pods in strict mode.
PREFIX = "vlan"
LINK_PREFIX = f"{PREFIX}.eth."

_FIRST_TABLE = 100
# The router's answers to neighbour discovery on a VLAN link are for the host, not for the pod.
_FROM_ROUTER = Rule.coming_from(only(VPC_GATEWAY6), KERNELS_LOCAL, LOCAL_TABLE)._replace(
    ip_protocol=IPPROTO_ICMPV6
)


def table_of(vlan: int) -> int:
    return _FIRST_TABLE + vlan


def is_branch_table(table: int) -> bool:
    return table - _FIRST_TABLE in VLANS


def link_name(vlan: int) -> str:
    return f"{LINK_PREFIX}{vlan}"


def vlan_of(name: str) -> int | None:
    match = re.fullmatch(re.escape(LINK_PREFIX) + "([1-9][0-9]*)", name)
    return int(match[1]) if match and int(match[1]) in VLANS else None


def is_strict(allocation: Allocation) -> bool:
    return allocation.branch is not None and allocation.branch.strict


def strict_rules(allocation: Allocation, branch: Branch) -> Iterator[Rule]:
    """If its table has lost its routes, the pod must not get out without its security groups."""
    for address in allocation.addresses:
        for link in (link_name(branch.vlan), allocation.veth):
            rule = Rule.for_all(address.version, BY_LINK, table_of(branch.vlan))
            yield rule._replace(arrives_on=link)
        rule = Rule.for_all(address.version, NO_OTHER_WAY, 0)
        yield rule._replace(arrives_on=allocation.veth, prohibits=True)


def vlan_link(allocation: Allocation, branch: Branch, trunk: Link) -> VlanLink:
    mtu = min(allocation.mtu or trunk.mtu, trunk.mtu)
    return VlanLink(link_name(branch.vlan), trunk.ifindex, branch.vlan, branch.mac, mtu)


def on_vlan_link(allocation: Allocation, branch: Branch, ifindex: int, mtu: int) -> Iterator[Item]:
    """The sysctls come first, because they must be set before the link is up."""
    name, table = link_name(branch.vlan), table_of(branch.vlan)
    has_ipv6 = any(address.version == 6 for address in allocation.vpc_addresses)
    yield items.forwards(name)
    if has_ipv6:
        yield from (items.without_dad(name), *items.ipv6_on(name))
    else:
        yield _no_advertisements(name)
    yield LinkUp(ifindex, mtu, mac=branch.mac)
    if branch.gateway:
        yield Route(table, only(branch.gateway), ifindex)
        yield Route(table, ANYWHERE[4], ifindex, branch.gateway)
    if has_ipv6:
        yield Route(table, ANYWHERE[6], ifindex, VPC_GATEWAY6, USUAL_METRIC[6])


def for_branch(allocation: Allocation, trunk: Link | None, found: Snapshot) -> Iterator[Item]:
    """A pod's VLAN link. What is on the link is known only once the link exists."""
    if branch := allocation.branch:
        wanted = vlan_link(allocation, branch, trunk) if trunk and trunk.up else None
        yield from filter(None, [wanted])
        if link := found.link_named(link_name(branch.vlan)):
            yield from on_vlan_link(allocation, branch, link.ifindex, wanted.mtu if wanted else 0)


def for_trunk(link: Link, mtu: int) -> list[Item]:
    return [_no_advertisements(link.name), LinkUp(link.ifindex, mtu)]


def for_node(strict_families: Collection[int], found: Snapshot) -> Iterator[Item]:
    """In strict mode, even a packet for the node itself leaves by the pod's VLAN link."""
    for family in strict_families:
        yield Rule.for_all(family, LOCAL, LOCAL_TABLE)
    if 6 in strict_families:
        yield _FROM_ROUTER
    if strict_families:
        # Early demux would match a pod's reply to the node's socket, and then not forward it.
        yield from (Sysctl(f"net/ipv4/{kind}_early_demux", "0") for kind in ("tcp", "udp"))
    for family in {4, 6}.difference(strict_families):
        if Rule.for_all(family, LOCAL, LOCAL_TABLE) in found.rules:
            yield Rule.for_all(family, KERNELS_LOCAL, LOCAL_TABLE)


def is_stale(rule: Rule, strict_families: Collection[int], found: Snapshot) -> bool:
    """For a rule that is not declared: whether it is ours to remove."""
    at_0, at_20 = (Rule.for_all(rule.family, each, LOCAL_TABLE) for each in (KERNELS_LOCAL, LOCAL))
    # Without a rule for the local table the node gets no packets. So one of the two is removed
    # only after the other has been seen in the kernel.
    if rule == at_0:
        return rule.family in strict_families and at_20 in found.rules
    if rule in (at_20, _FROM_ROUTER):
        return at_0 in found.rules
    if not (rule.is_understood and rule.arrives_on.startswith(PREFIX)):
        return False
    by_link = rule.priority == BY_LINK and is_branch_table(rule.table)
    return by_link or (rule.priority == NO_OTHER_WAY and rule.prohibits)


def is_from_pod(rule: Rule) -> bool:
    """Whether it has the form of the rule that a pod in standard mode has."""
    return is_single(rule.source) and is_branch_table(rule.table)


def _no_advertisements(link: str) -> Sysctl:
    return Sysctl(f"net/ipv6/conf/{link}/accept_ra", "0")
