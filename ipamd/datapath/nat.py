"""The iptables rules that a node should have, word for word as `iptables -S` prints them.

Chains and comments are those of amazon-vpc-cni-k8s, so that either can take over from the other.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

from ipamd.config import Settings
from ipamd.datapath import naming
from ipamd.datapath.declared import Carried, marks_connections
from ipamd.model import V4_EGRESS, V6_EGRESS, Allocation, Instance


class Chain(NamedTuple):
    table: str
    name: str

    @property
    def is_ours(self) -> bool:
        return self.name.startswith("AWS-")

    def __str__(self) -> str:
        return f"{self.table} {self.name}"


Rules = dict[Chain, list[str]]

SNAT = Chain("nat", "AWS-SNAT-CHAIN-0")
CONNMARK = Chain("nat", "AWS-CONNMARK-CHAIN-0")
POSTROUTING = Chain("nat", "POSTROUTING")
PREROUTING = Chain("nat", "PREROUTING")
MANGLE = Chain("mangle", "PREROUTING")
FORWARD = Chain("filter", "FORWARD")
CHAINS = (SNAT, CONNMARK, POSTROUTING, PREROUTING, MANGLE, FORWARD)

_RANDOMIZE = {"prng": " --random-fully", "hashrandom": " --random", "none": ""}
_OUR_COMMENT = re.compile(
    r'--comment "AWS(, (SNAT|CONNMARK|outbound connections|primary ENI|pod traffic)| SNAT CHAIN)"'
)


def is_ours(rule: str) -> bool:
    """For the built-in chains, which we share with kube-proxy, Docker and others."""
    return _OUR_COMMENT.search(rule) is not None


def _comment(text: str) -> str:
    return f'-m comment --comment "{text}"'


def declare(
    settings: Settings, instance: Instance, primary_link: str, allocations: Collection[Allocation]
) -> dict[int, Rules]:
    """By family. Pods that were wired under earlier settings still need their rules."""
    carried = Carried.of(settings, allocations)
    prefixes = {settings.veth_prefix, *(naming.prefix_of(a.veth) for a in allocations)}
    veths = [f"{prefix}+" for prefix in sorted(filter(None, prefixes))]
    declared: dict[int, Rules] = {family: {} for family in carried.families}
    for family in carried.native | carried.egress:
        rules = declared[family] = _forwarding(settings, primary_link, veths)
        if family in carried.egress and (snat := _snat(settings, instance, family)):
            # Ahead of all that is spared, since nothing beyond the node knows these addresses.
            rules[SNAT] = [f"-s {V4_EGRESS if family == 4 else V6_EGRESS} {snat}"]
        if family == 4 and family in carried.native and not settings.external_snat:
            for chain, lines in _leaving_vpc(settings, instance, veths).items():
                rules.setdefault(chain, []).extend(lines)
        if SNAT in rules:
            rules[POSTROUTING] = [f"{_comment('AWS SNAT CHAIN')} -j {SNAT.name}"]
    return declared


def _set_mark(settings: Settings) -> str:
    return f"-j CONNMARK --set-xmark {settings.connmark:#x}/{settings.connmark:#x}"


def _restore_mark(settings: Settings) -> str:
    mark = f"{settings.connmark:#x}"
    return f"-j CONNMARK --restore-mark --nfmask {mark} --ctmask {mark}"


def _snat(settings: Settings, instance: Instance, family: int) -> str | None:
    """None if the node has no address of that family."""
    address = instance.address if family == 4 else instance.address6
    if address is None:
        return None
    return (
        f"{_comment('AWS, SNAT')} -m addrtype ! --dst-type LOCAL "
        f"-j SNAT --to-source {address}{_RANDOMIZE[settings.randomize_snat]}"
    )


def _forwarding(settings: Settings, primary_link: str, veths: list[str]) -> Rules:
    # Appended, so that they stand in for a DROP policy and overrule nobody's rules.
    accept = f"{_comment('AWS, pod traffic')} -j ACCEPT"
    rules: Rules = {FORWARD: [f"{way} {veth} {accept}" for veth in veths for way in ("-i", "-o")]}
    primary = _comment("AWS, primary ENI")
    if marks_connections(settings):
        rules[MANGLE] = [f"-i {veth} {primary} {_restore_mark(settings)}" for veth in veths]
    if settings.node_port_support:
        local = "-m addrtype --dst-type LOCAL --limit-iface-in"
        rules[MANGLE].insert(0, f"-i {primary_link} {primary} {local} {_set_mark(settings)}")
    return rules


def _leaving_vpc(settings: Settings, instance: Instance, veths: list[str]) -> Rules:
    """For IPv4 alone: a pod's IPv6 address is good everywhere."""
    exclusions = dict.fromkeys((*settings.exclude_snat_cidrs, *instance.peered_cidrs))

    def spare(vpc: str, excluded: str) -> list[str]:
        return [
            *(f"-d {cidr} {_comment(vpc)} -j RETURN" for cidr in instance.vpc_cidrs),
            *(
                f"{f'-d {cidr} ' if cidr.prefixlen else ''}{_comment(excluded)} -j RETURN"
                for cidr in exclusions
            ),
        ]

    outbound = f"{_comment('AWS, outbound connections')} -j {CONNMARK.name}"
    return {
        SNAT: [
            *spare("AWS SNAT CHAIN", "AWS SNAT CHAIN EXCLUSION"),
            # Without this, the node's open connections would get new ports when conntrack first
            # meets them, and break.
            f"-s {instance.address}/32 {_comment('AWS SNAT CHAIN')} -j RETURN",
            f"! -o vlan+ {_snat(settings, instance, 4)}",
        ],
        CONNMARK: [
            *spare("AWS CONNMARK CHAIN, VPC CIDR", "AWS CONNMARK CHAIN, EXCLUDED CIDR"),
            # With IPVS a Service's address is the node's, and its backends are in the VPC.
            f"{_comment('AWS CONNMARK CHAIN')} -m addrtype --dst-type LOCAL -j RETURN",
            f"{_comment('AWS, CONNMARK')} {_set_mark(settings)}",
        ],
        PREROUTING: [
            *(f"-i {veth} {outbound}" for veth in veths),
            f"{_comment('AWS, CONNMARK')} {_restore_mark(settings)}",
        ],
    }
