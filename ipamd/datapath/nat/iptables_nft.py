"""Changes the tables of iptables-nft for the nftables back end, without running iptables.

It removes the rules that the iptables back end or amazon-vpc-cni-k8s left there. And if the FORWARD
policy is DROP, it accepts pods' traffic in that chain, since no other table can overrule a drop.
"""

from contextlib import suppress
from functools import partial

from ipamd.datapath.family import BOTH
from ipamd.datapath.nat import declared, iptables
from ipamd.datapath.nat.nft_expressions import expressions
from ipamd.datapath.nat.rules import Chain, Change, Rules, RulesByFamily
from ipamd.datapath.netlink import nftcode as nft
from ipamd.datapath.netlink.sockets import Netlink
from ipamd.errors import KernelError

FILTER_TABLES = [nft.Table(family, declared.FORWARD.table) for family in BOTH]


def compare(netlink: Netlink, wanted: RulesByFamily) -> list[Change]:
    changes = (_compare(netlink, family, rules) for family, rules in wanted.items())
    return [change for change in changes if change.chains]


def _compare(netlink: Netlink, family: int, rules: Rules) -> Change:
    chains: dict[Chain, bool] = {}
    edits: list[bytes] = []
    deletions: list[bytes] = []
    for chain in declared.CHAINS:
        table = nft.Table(family, chain.table)
        if not (found := table.find_chain(netlink, chain.name)):
            continue
        if chain.is_ours:
            if any(table.rules(netlink, chain.name)):
                chains[chain] = False
                edits.append(table.delete_all_rules(chain.name))
            deletions.append(table.delete_chain(chain.name))
            continue
        present = list(filter(_is_ours, table.rules(netlink, chain.name)))
        accepts = declared.accepts(rules) if chain == declared.FORWARD and found.drops else []
        needed = [(rule.comment, expressions(family, rule)) for rule in accepts]
        if [rule.summary for rule in present] != [nft.summary(*rule) for rule in needed]:
            chains[chain] = bool(needed)
            edits += [table.delete_rule(chain.name, rule.handle) for rule in present]
            edits += [table.rule(chain.name, *rule) for rule in needed]
    place = iptables.PROGRAMS[family] + iptables.NFT
    return Change(place, chains, partial(_apply, netlink, place, edits, deletions))


def _apply(netlink: Netlink, place: str, edits: list[bytes], deletions: list[bytes]) -> None:
    nft.commit(netlink, edits, f"change the tables of {place}", "look at `nft list ruleset`")
    for deletion in deletions:
        with suppress(KernelError):  # the chain stays, empty, if other software jumps to it
            nft.commit(netlink, [deletion], "delete a chain")


def _is_ours(rule: nft.FoundRule) -> bool:
    branch_links = declared.BRANCH_LINKS.removesuffix("+").encode()
    return declared.is_ours(rule.comment, branch_links in rule.compared)
