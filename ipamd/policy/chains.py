"""Compiles a pod's tiers to nftables chains: tier -> policy -> ports, joined by jumps.

"pass" jumps to the chain of the next tier. That chain always accepts or drops, so the packet never
returns to the tier that it left. The kernel allows 16 nested chains, and a tier uses up to three.
"""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ipamd.policy.api import LAST_PORT, Action, Direction, Policy, PolicyRule, Port, Tier
from ipamd.policy.groups import Blocks, Group, NamedPort, Peers, content_name
from ipamd.policy.ruleset import Chain, Rule


class CompiledChain(NamedTuple):
    """A chain, with the chains and groups that its rules refer to."""

    chain: Chain
    targets: tuple["CompiledChain", ...]
    groups: tuple[Group, ...]


# Weak, so that the old revisions of an edited policy are freed.
_cache: WeakKeyDictionary[Policy, dict[Direction, CompiledChain]] = WeakKeyDictionary()


def for_tiers(direction: Direction, tiers: Sequence[Tier], first: bool = True) -> CompiledChain:
    tier, *later = tiers
    next_tier = for_tiers(direction, later, first=False) if later else None
    targets = [_cached(direction, policy, next_tier) for policy in tier.policies]
    rules = [
        Rule(jump=target.chain.name, comment=str(policy))
        for policy, target in zip(tier.policies, targets, strict=True)
    ]
    # The first tier needs no rule to deny: the hook drops a packet that returns to it.
    if tier.default == "pass" or not first:
        rules.append(_verdict(direction, tier.default, next_tier))
    return _chain(direction, rules, [*targets, next_tier], ())


def _verdict(direction: Direction, action: Action, next_tier: CompiledChain | None) -> Rule:
    """A rule without conditions that carries out the action."""
    if action == "deny":
        return Rule(drop=direction)
    return Rule(jump=next_tier.chain.name) if action == "pass" and next_tier else Rule()


def _cached(direction: Direction, policy: Policy, next_tier: CompiledChain | None) -> CompiledChain:
    if any(rule.action == "pass" for rule in policy.rules(direction) or ()):
        return _for_policy(direction, policy, next_tier)  # it differs from pod to pod
    cached = _cache.setdefault(policy, {})
    if direction not in cached:
        cached[direction] = _for_policy(direction, policy, None)
    return cached[direction]


def _for_policy(
    direction: Direction, policy: Policy, next_tier: CompiledChain | None
) -> CompiledChain:
    """CIDRs with the same ports share a set. Pods do not: other policies may use the same set."""
    rules: list[Rule] = []
    targets = [next_tier]
    groups: list[Group] = []
    # Rules may be merged and reordered only among neighbours that have the same action.
    for action, neighbours in groupby(policy.rules(direction) or (), lambda rule: rule.action):
        for ports, merged in _by_ports(neighbours).items():
            then = _verdict(direction, action, next_tier)
            if ports is not None:
                targets.append(target := _for_ports(direction, ports, then, next_tier))
                then = Rule(jump=target.chain.name)
            if any(rule.anyone for rule in merged):
                rules.append(then)
                continue
            own: list[Group] = [Peers(direction, rule.peers) for rule in merged if rule.peers]
            if blocks := tuple(block for rule in merged for block in rule.blocks):
                own.append(Blocks(direction, blocks))
            rules += [then._replace(within=each) for group in own for each in group.sets.values()]
            groups += own
    return _chain("policy", rules, targets, groups)


def _by_ports(rules: Iterable[PolicyRule]) -> dict[frozenset[Port] | None, list[PolicyRule]]:
    found: dict[frozenset[Port] | None, list[PolicyRule]] = {}
    for rule in rules:
        found.setdefault(None if rule.ports is None else frozenset(rule.ports), []).append(rule)
    return found


def _for_ports(
    direction: Direction, ports: frozenset[Port], verdict: Rule, next_tier: CompiledChain | None
) -> CompiledChain:
    rules: list[Rule] = []
    groups: list[Group] = []
    for port in sorted(ports):
        rule = verdict._replace(protocol=port.protocol)
        if port.name:
            groups.append(NamedPort(direction, port))
            rules += [rule._replace(within=each) for each in groups[-1].sets.values()]
        else:
            numbers = port.first, port.last
            rules.append(rule if numbers == (0, LAST_PORT) else rule._replace(ports=numbers))
    return _chain("ports", rules, [next_tier], groups)


def _chain(
    prefix: str, rules: list[Rule], targets: Iterable[CompiledChain | None], groups: Iterable[Group]
) -> CompiledChain:
    """Keeps only the targets that a rule jumps to, so that no unused chain reaches the kernel."""
    jumps = {rule.jump for rule in rules}
    used = tuple(target for target in targets if target and target.chain.name in jumps)
    return CompiledChain(Chain(content_name(prefix, rules), tuple(rules)), used, tuple(groups))
