"""Writes into a policy's rules what they mean in the node's dialect: Kubernetes's or EKS's.

The compiler and the explanation then need to know no dialect. docs/policy.md compares the two.
"""

from collections.abc import Iterable
from dataclasses import replace
from ipaddress import ip_address, ip_network
from typing import NamedTuple

from ipamd.policy import kinds
from ipamd.policy.api import Block, Network, Packed, Policy, PolicyRule

# Before there were ServiceCIDR objects, a Service range had at most this many host bits.
SERVICE_RANGE_BITS = 20

_EVERYWHERE = (Block(ip_network("0.0.0.0/0")), Block(ip_network("::/0")))


class Dialect(NamedTuple):
    """Which dialect applies, and the cluster's addresses that policies treat specially."""

    eks: bool = False
    service_ranges: tuple[Network, ...] = ()
    open_node_addresses: tuple[Packed, ...] = ()  # no policy keeps a pod from these
    resolvers: tuple[Packed, ...] = ()  # beside those of the cluster's DNS Service


def translate(policy: Policy, dialect: Dialect) -> Policy:
    """The community's cluster-wide kinds never ran on EKS's agent, so they have one meaning."""
    if policy.kind in kinds.COMMUNITY:
        return policy
    ingress, egress = policy.ingress, policy.egress
    if dialect.eks:
        ingress = ingress and tuple(r._replace(host_network=bool(r.peers)) for r in ingress)
        egress = egress and tuple(map(_eks_egress, egress))
    elif egress:
        egress = tuple(_with_service_blocks(rule, dialect.service_ranges) for rule in egress)
    if (ingress, egress) == (policy.ingress, policy.egress):
        return policy
    return replace(policy, ingress=ingress, egress=egress)


def widened(ranges: Iterable[Network], cluster_ip: Packed) -> tuple[Network, ...]:
    """The smallest range of each family that holds `ranges` and this address.

    It estimates the Service range from cluster IPs, and is never wider than the real one.
    """
    address = ip_address(cluster_ip)
    by_family = {each.version: each for each in ranges}
    found = by_family.get(address.version) or ip_network(address)
    while address not in found:
        found = found.supernet()
    if could_be_service_range(found):
        by_family[address.version] = found
    return tuple(each for _, each in sorted(by_family.items()))


def could_be_service_range(cidr: Network) -> bool:
    return cidr.max_prefixlen - cidr.prefixlen <= SERVICE_RANGE_BITS


def _eks_egress(rule: PolicyRule) -> PolicyRule:
    """EKS's agent sees a packet as it leaves the pod, before a Service translates it."""
    return rule._replace(
        blocks=(),
        dialled_blocks=_EVERYWHERE if rule.anyone and rule.ports is not None else rule.blocks,
        host_network=bool(rule.peers),
        services=bool(rule.peers),
    )


def _with_service_blocks(rule: PolicyRule, ranges: tuple[Network, ...]) -> PolicyRule:
    inside = tuple(
        block
        for block in rule.blocks
        if any(block.cidr[0] in each and block.cidr[-1] in each for each in ranges)
    )
    return rule._replace(dialled_blocks=inside) if inside else rule
