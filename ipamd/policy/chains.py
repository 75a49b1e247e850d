"""Compiles a pod's tiers to nftables chains: tier -> policy -> ports, joined by jumps.

"pass" jumps to the chain of the next tier. That chain always accepts or drops, so the packet never
returns to the tier that it left. The kernel allows 16 nested chains, and a tier uses up to three.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

from ipamd.policy.api import LAST_PORT, Direction, Policy, PolicyRule, Port, Tier
from ipamd.policy.groups import Blocks, Domain, Group, NamedPort, OwnerAddresses, OwnerPorts, Peers
from ipamd.policy.ruleset import HAIRPINS, Chain, Decision, Rule, View, content_name

Logged = Literal["off", "denied", "all"]

_BEFORE_DNAT: tuple[View, ...] = ("dialled", "untracked")


class CompiledChain(NamedTuple):
    """A chain, with the chains and groups that its rules refer to."""

    chain: Chain
    targets: tuple["CompiledChain", ...]
    groups: tuple[Group, ...]
    domains: Mapping[str, Domain]  # by pattern, with those of its targets


class _Verdict(NamedTuple):
    """A rule without conditions, and the chain that it jumps to."""

    rule: Rule
    target: CompiledChain | None = None


class ChainBuilder:
    def __init__(self, logged: Logged) -> None:
        self._logged = logged
        # Weak, so that the old revisions of an edited policy are freed.
        self._cache = WeakKeyDictionary[Policy, dict[Direction, CompiledChain]]()

    def for_tiers(self, direction: Direction, tiers: Sequence[Tier]) -> CompiledChain:
        if not tiers:
            return _chain(direction, self._ending(Decision(direction, True, "default")), (), ())
        tier, *later = tiers
        passed = self.for_tiers(direction, later)
        targets = [self._cached(direction, policy, passed) for policy in tier.policies]
        rules = [
            Rule(jump=target.chain.name, comment=str(policy))
            for policy, target in zip(tier.policies, targets, strict=True)
        ]
        if tier.default == "pass":
            rules.append(Rule(jump=passed.chain.name))
        else:  # isolation does not keep a pod from reaching itself through a Service
            rules += [Rule(within=each) for each in HAIRPINS.values()]
            names = tuple(map(str, tier.policies))
            rules += self._ending(Decision(direction, False, tier.name, names))
        return _chain(direction, rules, [*targets, passed], ())

    def _ending(self, decision: Decision) -> list[Rule]:
        last = Rule() if decision.allowed else Rule(drop=decision.direction)
        is_logged = self._logged == "all" or (self._logged == "denied" and not decision.allowed)
        return [Rule(log=decision), last] if is_logged else [last]

    def _cached(self, direction: Direction, policy: Policy, passed: CompiledChain) -> CompiledChain:
        if any(rule.action == "pass" for rule in policy.rules(direction) or ()):
            return self._for_policy(direction, policy, passed)  # it differs from pod to pod
        cached = self._cache.setdefault(policy, {})
        if direction not in cached:
            cached[direction] = self._for_policy(direction, policy, passed)
        return cached[direction]

    def _for_policy(
        self, direction: Direction, policy: Policy, passed: CompiledChain
    ) -> CompiledChain:
        rules: list[Rule] = []
        targets: list[CompiledChain | None] = []
        groups: list[Group] = []
        # Rules may be merged and reordered only among neighbours that have the same verdict.
        written = policy.rules(direction) or ()
        for (action, name), neighbours in groupby(written, lambda rule: (rule.action, rule.name)):
            verdict = _Verdict(Rule(jump=passed.chain.name), passed)
            if action != "pass":
                decision = Decision(
                    direction, action == "accept", policy.tier, (str(policy),), name
                )
                verdict = self._verdict(decision)
            for ports, merged in _by_ports(neighbours).items():
                for group, then in _matches(direction, ports, merged, verdict):
                    sets = group.sets.values() if group else [None]
                    rules += [then.rule._replace(within=each) for each in sets]
                    groups += [group] if group else []
                    targets.append(then.target)
        return _chain("policy", rules, targets, groups)

    def _verdict(self, decision: Decision) -> _Verdict:
        if len(rules := self._ending(decision)) == 1:
            return _Verdict(rules[0])
        target = _chain("verdict", rules, (), ())
        return _Verdict(Rule(jump=target.chain.name), target)


def _by_ports(rules: Iterable[PolicyRule]) -> dict[tuple[Port, ...] | None, list[PolicyRule]]:
    found: dict[tuple[Port, ...] | None, list[PolicyRule]] = {}
    for rule in rules:
        found.setdefault(rule.ports and tuple(sorted(set(rule.ports))), []).append(rule)
    return found


def _matches(
    direction: Direction,
    ports: tuple[Port, ...] | None,
    rules: Sequence[PolicyRule],
    verdict: _Verdict,
) -> Iterator[tuple[Group | None, _Verdict]]:
    """Each group of peers in rules that have these ports, and what follows if a packet is in it.

    CIDRs share a set. Pods do not: other policies may use the same set.
    """
    then = _on_ports(direction, ports, verdict, "translated")
    if any(rule.anyone for rule in rules):
        yield None, then
    else:
        yield from ((group, then) for group in _translated_groups(direction, rules))

    dialled: list[Group] = [Domain(pattern) for rule in rules for pattern in rule.domains]
    if blocks := tuple(block for rule in rules for block in rule.dialled_blocks):
        dialled.append(Blocks(direction, blocks))
    for view in _BEFORE_DNAT if dialled else ():
        then = _on_ports(direction, ports, verdict, view)
        yield from ((group, then) for group in dialled)

    # These sets hold ports too.
    named = tuple(port for port in ports or () if port.name)
    for rule in rules:
        if rule.services:
            services = OwnerPorts("services", rule.peers, ports)
            yield from ((services, _on_ports(direction, None, verdict, v)) for v in _BEFORE_DNAT)
        if rule.host_network and named and direction == "egress":
            yield OwnerPorts("pods", rule.peers, named), verdict


def _translated_groups(direction: Direction, rules: Sequence[PolicyRule]) -> Iterator[Group]:
    for rule in rules:
        if rule.peers:
            yield Peers(direction, rule.peers)
        if rule.host_network:
            yield OwnerAddresses(direction, "pods", rule.peers)
        if rule.nodes:
            yield OwnerAddresses(direction, "nodes", rule.nodes)
    if blocks := tuple(block for rule in rules for block in rule.blocks):
        yield Blocks(direction, blocks)


def _on_ports(
    direction: Direction, ports: tuple[Port, ...] | None, verdict: _Verdict, view: View
) -> _Verdict:
    """The verdict, but only for a packet to one of these ports."""
    if ports is None:
        return verdict._replace(rule=verdict.rule._replace(view=view))
    rules: list[Rule] = []
    groups: list[Group] = []
    for port in ports:
        rule = verdict.rule._replace(protocol=port.protocol, view=view)
        if port.name:
            groups.append(NamedPort(direction, port))
            rules += [rule._replace(within=each) for each in groups[-1].sets.values()]
        else:
            numbers = port.first, port.last
            rules.append(rule if numbers == (0, LAST_PORT) else rule._replace(ports=numbers))
    target = _chain("ports", rules, [verdict.target], groups)
    return _Verdict(Rule(jump=target.chain.name, view=view), target)


def _chain(
    prefix: str, rules: list[Rule], targets: Iterable[CompiledChain | None], groups: Iterable[Group]
) -> CompiledChain:
    """Keeps only the targets that a rule jumps to, so that no unused chain reaches the kernel."""
    jumps = {rule.jump for rule in rules}
    used = {each.chain.name: each for each in targets if each and each.chain.name in jumps}
    own = {group.name: group for group in groups}
    domains = {group.pattern: group for group in own.values() if isinstance(group, Domain)}
    for target in used.values():
        domains |= target.domains
    chain = Chain(content_name(prefix, rules), tuple(rules))
    return CompiledChain(chain, tuple(used.values()), tuple(own.values()), domains)
