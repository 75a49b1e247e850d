"""Writes the declared rules to our own nftables table for each family. It runs no program."""

import zlib
from collections.abc import Iterator
from contextlib import closing
from functools import partial

from pyroute2.netlink import NETLINK_NETFILTER

from ipamd.datapath.family import BOTH
from ipamd.datapath.namespace import PodNamespace
from ipamd.datapath.nat import declared
from ipamd.datapath.nat.nft_expressions import chain_name, expressions
from ipamd.datapath.nat.rules import Chain, Change, Rule, Rules, RulesByFamily, Verdict
from ipamd.datapath.netlink import nftcode as nft
from ipamd.datapath.netlink.sockets import Netlink
from ipamd.errors import KernelError

NAME = "routed-eni-nat"
TABLES = {family: nft.Table(family, NAME) for family in BOTH}

# Marks are set just before iptables' mangle table, so that amazon-vpc-cni-k8s can override them
# after a rollback. A cleared mark is set again just before DNAT, which is at -100. SNAT comes just
# after the masquerading of kube-proxy and portmap, which is at 100.
_HOOKS = {
    declared.MANGLE_PREROUTING: nft.Hook(nft.PREROUTING, -151),
    declared.PREROUTING: nft.Hook(nft.PREROUTING, -101),
    declared.MANGLE_OUTPUT: nft.Hook(nft.OUTPUT, -151, "route"),
    declared.MANGLE_POSTROUTING: nft.Hook(nft.POSTROUTING, -151),
    declared.FORWARD: nft.Hook(nft.FORWARD, 0),
    declared.POSTROUTING: nft.Hook(nft.POSTROUTING, 110, "nat"),
}
_REMEDY = "run ipamd as root, on a kernel that has nf_tables with nat, ct, fib and reject"


def place(family: int) -> str:
    return f"nftables table {'ip' if family == 4 else 'ip6'} {NAME}"


def compare(netlink: Netlink, wanted: RulesByFamily, rewrite: bool = False) -> list[Change]:
    """Rules are compared by their comments. `rewrite` is for a table that may have been edited."""
    changes = []
    for family, all_rules in wanted.items():
        rules, found = _for_table(all_rules), _read(netlink, family)
        comments = {chain: [_comment(family, r) for r in each] for chain, each in rules.items()}
        chains = {
            chain: chain in rules
            for chain in declared.CHAINS
            if found.get(chain) != comments.get(chain) or (rewrite and chain in rules)
        }
        if chains or (not rules and TABLES[family].exists(netlink)):
            changes.append(Change(place(family), chains, partial(_write, netlink, family, rules)))
    return changes


def in_kernel(netlink: Netlink, family: int, wanted: Rules) -> Rules:
    """The wanted rules that are present in the table."""
    found = _read(netlink, family)
    return {
        chain: [rule for rule in rules if _comment(family, rule) in found[chain]]
        for chain, rules in wanted.items()
        if chain in found
    }


def try_out(namespace: PodNamespace, wanted: RulesByFamily) -> None:
    """Writes the rules in that namespace."""
    with namespace.entered():
        netlink = Netlink(NETLINK_NETFILTER)
    with closing(netlink):
        for family, rules in wanted.items():
            _write(netlink, family, _for_table(rules))


def _for_table(rules: Rules) -> Rules:
    """An accept in our table does not stop another table from dropping: see `iptables_nft`."""
    kept = {c: [r for r in each if r.action is not Verdict.ACCEPT] for c, each in rules.items()}
    return {chain: each for chain, each in kept.items() if each}


def _comment(family: int, rule: Rule) -> str:
    """The comment ends in a checksum, because the kernel does not return a rule as it was sent."""
    return f"{rule.comment} ({zlib.crc32(expressions(family, rule)):08x})"


def _read(netlink: Netlink, family: int) -> dict[Chain, list[str]]:
    """The comments of the rules in each active chain."""
    table = TABLES[family]
    if not table.is_active(netlink):
        return {}
    return {
        chain: [rule.comment for rule in table.rules(netlink, chain_name(chain))]
        for chain in declared.CHAINS
        if (found := table.find_chain(netlink, chain_name(chain)))
        if found.hook == _HOOKS.get(chain) and not found.drops
    }


def _write(netlink: Netlink, family: int, rules: Rules) -> None:
    """Uses one transaction. Keeps the hooks if possible: a packet could miss both old and new."""
    table, what = TABLES[family], f"write the {place(family)}"
    deletion = [table.create(exclusively=False), table.delete()]
    if not rules:
        nft.commit(netlink, deletion, what, _REMEDY)
        return
    content = [table.chain(chain_name(chain), _HOOKS.get(chain)) for chain in rules]
    content += [
        table.rule(chain_name(chain), _comment(family, rule), expressions(family, rule))
        for chain, each in rules.items()
        for rule in each
    ]
    try:
        nft.commit(netlink, [*_delete_contents(netlink, table, rules), *content], what, _REMEDY)
    except KernelError:  # somebody has changed a chain's hook
        nft.commit(netlink, [*deletion, table.create(), *content], what, _REMEDY)


def _delete_contents(netlink: Netlink, table: nft.Table, rules: Rules) -> Iterator[bytes]:
    yield table.create(exclusively=False)
    yield table.delete_all_rules()
    kept = set(map(chain_name, rules))
    for name in table.chain_names(netlink) if table.exists(netlink) else ():
        if name not in kept:
            yield table.delete_chain(name)
