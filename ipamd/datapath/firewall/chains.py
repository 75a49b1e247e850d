"""Walks a packet through the chains of one table, in iptables or nftables.

A rule can have several results: it may choose at random, or test something that is not known. The
walk follows all of them. If they all end the same way, that rule does not matter.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ipamd.datapath.family import Ip
from ipamd.datapath.firewall.packet import Action, Packet, Result, RuleName, Step

MOST_RESULTS = 512
_DEEPEST = 32  # the kernel allows fewer nested jumps


class Rule(NamedTuple):
    name: RuleName
    steps: Callable[[Packet], Iterable[Step]]


# The rules of the chain with that name. Those that cannot match the destination may be left out.
Chains = Callable[[str, Ip], Iterable[Rule]]


class BaseChain(NamedTuple):
    """A chain that the kernel calls at a hook."""

    priority: int
    is_nat: bool
    policy: RuleName
    drops: bool  # its policy is DROP
    chains: Chains

    def results(self, packet: Packet) -> list[Result]:
        by_policy = Action.DROP if self.drops else Action.ACCEPT
        return [
            Result(each.packet, by_policy, self.policy) if each.action is Action.RETURN else each
            for each in _walk(self.chains, self.policy.chain, packet, 0)
        ]


def distinct(results: list[Result]) -> list[Result]:
    """Of results that end the same way, keeps the one with the fewest assumed rules."""
    if len(results) == 1:
        return results
    kept: dict[object, Result] = {}
    for each in sorted(results, key=lambda result: len(result.packet.assumed)):
        stopped = each.action in (Action.DROP, Action.UNKNOWN)
        kept.setdefault((each.packet, each.action, each.rule if stopped else None), each)
    found = list(kept.values())
    if len(found) > MOST_RESULTS:
        return [*found[: MOST_RESULTS - 1], found[-1]._replace(action=Action.UNKNOWN)]
    return found


def _walk(chains: Chains, name: str, packet: Packet, depth: int) -> list[Result]:
    ended: list[Result] = []
    packets = [packet]
    for rule in chains(name, packet.header.destination):
        results = [
            result
            for each in packets
            for step in rule.steps(each)
            for result in _follow(chains, rule.name, step, depth)
        ]
        results = distinct(results)
        ended += (each for each in results if each.action is not Action.CONTINUE)
        if not (packets := [each.packet for each in results if each.action is Action.CONTINUE]):
            break
    return [*ended, *(Result(each, Action.RETURN) for each in packets)]


def _follow(chains: Chains, rule: RuleName, step: Step, depth: int) -> list[Result]:
    if step.action not in (Action.JUMP, Action.GOTO):
        return [Result(step.packet, step.action, rule)]
    if depth == _DEEPEST:
        return [Result(step.packet, Action.UNKNOWN, rule)]
    return [
        each._replace(action=Action.CONTINUE, rule=rule)
        if each.action is Action.RETURN and step.action is Action.JUMP
        else each
        for each in _walk(chains, step.chain, step.packet, depth + 1)
    ]
