"""Passes a packet through everything that is registered at a netfilter hook, in the kernel's order.

The kernel has no query for this, so the rules of iptables and nftables are read and evaluated.
"""

import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from enum import Enum
from fnmatch import fnmatchcase
from functools import cache, partial

from ipamd.datapath.firewall import nft_listing, nft_rules
from ipamd.datapath.firewall.chains import BaseChain, distinct
from ipamd.datapath.firewall.host import Host
from ipamd.datapath.firewall.ipsets import Ipsets
from ipamd.datapath.firewall.iptables_rules import Iptables
from ipamd.datapath.firewall.nft_listing import HookedChain
from ipamd.datapath.firewall.packet import Action, Packet, Result, RuleName
from ipamd.datapath.nat import iptables
from ipamd.datapath.nat.listing import Ruleset
from ipamd.datapath.nat.rules import Chain
from ipamd.datapath.netlink.kernel import Link
from ipamd.datapath.netlink.sockets import Netlink

_CONNTRACK, _DNAT, _SNAT = -200, -100, 100  # their priorities
_NETDEV_HOOKS = {0: 5, 1: 6}

_Stage = Callable[[Packet], Iterable[Result]]


class Hook(Enum):
    PREROUTING, INPUT, FORWARD, OUTPUT, POSTROUTING, INGRESS, EGRESS = range(7)


class Firewall:
    """All rules of one namespace, for one family."""

    def __init__(
        self,
        family: int,
        netfilter: Netlink,
        host: Host,
        rulesets: Iterable[Ruleset],
        ignores: Callable[[str], bool],
    ) -> None:
        """`ignores` takes the name of an nftables table, and says whether to leave it out."""
        self._host, self._name = host, "ip" if family == 4 else "ip6"
        self._rulesets = list(rulesets)
        self._iptables = [Iptables(each, host, Ipsets(netfilter)) for each in self._rulesets]
        self._hooked = list(nft_listing.hooked_chains(netfilter))
        self._nftables = [
            (chain, nft_rules.base_chain(chain, host))
            for chain in self._hooked
            if chain.table.family in (self._name, "inet", "netdev")
            if not (ignores(chain.table.name) or self._of_iptables(str(chain.table), chain.name))
        ]
        self._stages = cache(
            lambda hook, link: sorted(self._find_stages(hook, link), key=lambda each: each[0])
        )

    def follow(self, packet: Packet, *hooks: Hook, before: int = 1 << 32) -> list[Result]:
        """Each result is ACCEPT, DROP or UNKNOWN. It leaves out priorities from `before` on."""
        results = [Result(packet, Action.ACCEPT)]
        for hook in hooks:
            link = {Hook.INGRESS: packet.arrives_on, Hook.EGRESS: packet.leaves_by}.get(hook)
            for priority, stage in self._stages(hook, link):
                if priority < before:
                    results = _then(results, stage)
        return results

    def filters_arp(self) -> str | None:
        """A table that could keep the node from finding its neighbours. It is not evaluated."""
        arp = (chain for chain in self._hooked if chain.table.family == "arp")
        return next((str(c.table) for c in arp if c.drops or c.table.rules(c.name)), None)

    def named(self, rule: RuleName) -> RuleName:
        """Adds the text of a rule that is known by its handle, if a program can give that."""
        if not (ruleset := self._of_iptables(rule.table, rule.chain)):
            return rule._replace(text=_as_nft_lists_it(rule) or rule.text) if rule.handle else rule
        table = next(chain.table for chain in self._hooked if str(chain.table) == rule.table)
        handles = (each.handle for each in table.rules(rule.chain))
        lines = dict(zip(handles, ruleset.rules[Chain(table.name, rule.chain)], strict=False))
        if rule.handle and rule.handle not in lines:
            return rule
        return RuleName(ruleset.mode, table.name, rule.chain, lines.get(rule.handle, ""))

    def _of_iptables(self, table: str, chain: str) -> Ruleset | None:
        """The iptables-nft listing that has this nftables chain, if iptables can read it."""
        family, _, name = table.partition(" ")
        modes = (each for each in self._rulesets if not each.mode.endswith(iptables.LEGACY))
        found = next((each for each in modes if Chain(name, chain) in each.rules), None)
        return found if family == self._name else None

    def _find_stages(self, hook: Hook, link: Link | None) -> Iterator[tuple[int, _Stage]]:
        """`link` is for the hooks that belong to one link."""
        chains = [chain for each in self._iptables for chain in each.base_chains(hook.name)]
        chains += [base for chain, base in self._nftables if _is_at(chain, hook, link)]
        yield from ((chain.priority, chain.results) for chain in chains if not chain.is_nat)
        # The kernel calls all NAT chains at one priority. Their priorities only order them there.
        nat = [chain for chain in chains if chain.is_nat]
        if hook in (Hook.PREROUTING, Hook.OUTPUT):
            yield _CONNTRACK, lambda each: [Result(replace(each, is_tracked=True), Action.ACCEPT)]
            yield _DNAT, partial(_nat, nat, _DNAT)
        elif hook in (Hook.INPUT, Hook.POSTROUTING):
            yield _SNAT, partial(_nat, nat, _SNAT)


def _is_at(chain: HookedChain, hook: Hook, link: Link | None) -> bool:
    number = _NETDEV_HOOKS.get(chain.hook) if chain.table.family == "netdev" else chain.hook
    if number != hook.value or hook not in (Hook.INGRESS, Hook.EGRESS):
        return number == hook.value
    return link is not None and any(fnmatchcase(link.name, name) for name in chain.links)


def _then(results: list[Result], stage: _Stage) -> list[Result]:
    return distinct(
        [
            after
            for each in results
            for after in (stage(each.packet) if each.action is Action.ACCEPT else [each])
        ]
    )


def _nat(chains: list[BaseChain], side: int, packet: Packet) -> Iterable[Result]:
    """Only a connection's first packet meets the rules. conntrack translates the others."""
    if not packet.is_first:
        to = packet.original.reversed() if packet.is_reply else packet.translated
        if side == _DNAT and packet.by_ipvs and not packet.is_reply:
            header = packet.header  # IPVS does that
        elif side == _DNAT:
            header = packet.header._replace(destination=to.destination, port=to.port)
        else:
            header = packet.header._replace(source=to.source, source_port=to.source_port)
        return [Result(replace(packet, header=header), Action.ACCEPT)]
    results = [Result(packet, Action.ACCEPT)]
    if side == _SNAT or not packet.by_ipvs:
        for chain in sorted(
            chains, key=lambda c: c.priority if c.policy.tool == "nftables" else side
        ):
            results = _then(results, chain.results)
    return [
        r._replace(action=Action.ACCEPT) if r.action is Action.TRANSLATE else r for r in results
    ]


def _as_nft_lists_it(rule: RuleName) -> str | None:
    ending = f" # handle {rule.handle}"
    lines = _nft_lines(*rule.table.split(" ", 1), rule.chain)
    return next(
        (line.removesuffix(ending).strip() for line in lines if line.endswith(ending)), None
    )


@cache
def _nft_lines(*names: str) -> list[str]:
    """nft reads its arguments as one command, so only plain names may go there."""
    if not (shutil.which("nft") and all(re.fullmatch(r"\w[\w./-]*", name) for name in names)):
        return []
    return iptables.run(["nft", "--handle", "list", "chain", *names]).stdout.splitlines()
