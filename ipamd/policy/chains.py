"""From policies to chains: a pod's jumps to its policies', and those to a chain of ports."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from ipamd.policy.api import LAST_PORT, Direction, Policy, Port
from ipamd.policy.groups import Blocks, Group, NamedPort, Peers, named_for
from ipamd.policy.ruleset import Chain, Rule


class Part(NamedTuple):
    """A chain, with what must exist for it."""

    chain: Chain
    parts: tuple["Part", ...]
    groups: tuple[Group, ...]


def for_pod(direction: Direction, policies: Sequence[Policy]) -> Part:
    parts = [_for_policy(direction, policy) for policy in policies]
    rules = [
        Rule(jump=part.chain.name, comment=str(policy))
        for policy, part in zip(policies, parts, strict=True)
    ]
    return _part(direction, rules, parts, ())


@lru_cache(maxsize=512)
def _for_policy(direction: Direction, policy: Policy) -> Part:
    rules: list[Rule] = []
    parts: list[Part] = []
    groups: list[Group] = []
    for allowance in policy.allowances(direction) or ():
        jump = ""
        if allowance.ports is not None:
            parts.append(_for_ports(direction, allowance.ports))
            jump = parts[-1].chain.name
        if allowance.anyone:
            rules.append(Rule(jump=jump))
        own: list[Group] = [Peers(direction, allowance.peers)] if allowance.peers else []
        own += [Blocks(direction, allowance.blocks)] if allowance.blocks else []
        rules += [Rule(each, jump=jump) for group in own for each in group.sets.values()]
        groups += own
    return _part("policy", rules, parts, groups)


def _for_ports(direction: Direction, ports: Iterable[Port]) -> Part:
    rules: list[Rule] = []
    groups: list[Group] = []
    for port in sorted(set(ports)):
        if port.name:
            groups.append(NamedPort(direction, port))
            rules += [Rule(each, port.protocol) for each in groups[-1].sets.values()]
        else:
            numbers = port.first, port.last
            rules.append(Rule(None, port.protocol, None if numbers == (0, LAST_PORT) else numbers))
    return _part("ports", rules, (), groups)


def _part(prefix: str, rules: list[Rule], parts: Iterable[Part], groups: Iterable[Group]) -> Part:
    return Part(Chain(named_for(prefix, rules), tuple(rules)), tuple(parts), tuple(groups))
