"""From policies to chains: a pod's jumps to its policies', and those to a chain of ports."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ipamd.policy.api import LAST_PORT, Allowance, Direction, Policy, Port
from ipamd.policy.groups import Blocks, Group, NamedPort, Peers, named_for
from ipamd.policy.ruleset import Chain, Rule


class Part(NamedTuple):
    """A chain, with what must exist for it."""

    chain: Chain
    parts: tuple["Part", ...]
    groups: tuple[Group, ...]


# Weak, so that a policy which is rewritten all day leaves none of its revisions behind.
_compiled: WeakKeyDictionary[Policy, dict[Direction, Part]] = WeakKeyDictionary()


def for_pod(direction: Direction, policies: Sequence[Policy]) -> Part:
    parts = [_remembered(direction, policy) for policy in policies]
    rules = [
        Rule(jump=part.chain.name, comment=str(policy))
        for policy, part in zip(policies, parts, strict=True)
    ]
    return _part(direction, rules, parts, ())


def _remembered(direction: Direction, policy: Policy) -> Part:
    parts = _compiled.setdefault(policy, {})
    if direction not in parts:
        parts[direction] = _for_policy(direction, policy)
    return parts[direction]


def _for_policy(direction: Direction, policy: Policy) -> Part:
    """CIDRs with the same ports share a set. Pods do not: other policies may use the same set."""
    rules: list[Rule] = []
    parts: list[Part] = []
    groups: list[Group] = []
    for ports, allowances in _by_ports(policy.allowances(direction) or ()).items():
        jump = ""
        if ports is not None:
            parts.append(_for_ports(direction, ports))
            jump = parts[-1].chain.name
        if any(allowance.anyone for allowance in allowances):
            rules.append(Rule(jump=jump))
            continue
        own: list[Group] = [Peers(direction, each.peers) for each in allowances if each.peers]
        if blocks := tuple(block for allowance in allowances for block in allowance.blocks):
            own.append(Blocks(direction, blocks))
        rules += [Rule(each, jump=jump) for group in own for each in group.sets.values()]
        groups += own
    return _part("policy", rules, parts, groups)


def _by_ports(allowances: Iterable[Allowance]) -> dict[frozenset[Port] | None, list[Allowance]]:
    found: dict[frozenset[Port] | None, list[Allowance]] = {}
    for each in allowances:
        found.setdefault(None if each.ports is None else frozenset(each.ports), []).append(each)
    return found


def _for_ports(direction: Direction, ports: frozenset[Port]) -> Part:
    rules: list[Rule] = []
    groups: list[Group] = []
    for port in sorted(ports):
        if port.name:
            groups.append(NamedPort(direction, port))
            rules += [Rule(each, port.protocol) for each in groups[-1].sets.values()]
        else:
            numbers = port.first, port.last
            rules.append(Rule(None, port.protocol, None if numbers == (0, LAST_PORT) else numbers))
    return _part("ports", rules, (), groups)


def _part(prefix: str, rules: list[Rule], parts: Iterable[Part], groups: Iterable[Group]) -> Part:
    return Part(Chain(named_for(prefix, rules), tuple(rules)), tuple(parts), tuple(groups))
