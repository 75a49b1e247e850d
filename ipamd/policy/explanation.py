"""Explains which policies allow or deny a new connection, for `ipamctl trace`."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from ipamd.errors import some
from ipamd.model import Address
from ipamd.policy.api import (
    DIRECTIONS,
    AddressOwner,
    Block,
    Direction,
    OwnerKind,
    Packed,
    Peer,
    Policy,
    PolicyRule,
    Tier,
    TierName,
    selects,
)
from ipamd.policy.groups import can_be_peer
from ipamd.policy.index import ClusterIndex, Endpoint

_POLICIES_NAMED = 5


class Connection(NamedTuple):
    source: Address
    destination: Address
    protocol: int
    port: int
    dialled: tuple[Address, int] | None = None  # the address and port of a Service on the way


class Verdict(NamedTuple):
    direction: Direction
    pod: str
    local: bool
    allowed: bool
    isolated: bool  # False if no tier decided
    policies: list[str]  # those whose rules decided; if none matched, all in the tier
    tier: TierName
    rule: str  # the name of the rule that decided, if it has one
    passed: list[str]  # the policies whose Pass rules ended an earlier tier
    reason: str  # all this in words, to follow "egress from POD" or "ingress to POD"


def explain(
    index: ClusterIndex,
    connection: Connection,
    unwatched: Mapping[Packed, Endpoint] | None = None,
    learnt: Collection[str] = (),
    audit: bool = False,
) -> Iterator[Verdict]:
    """`unwatched` are pods that the index lacks.

    `learnt` are the domain patterns for which DNS gave the source the address that it dialled.
    """
    ends = [address.packed for address in (connection.source, connection.destination)]
    source, target = (index.endpoints.get(end) or (unwatched or {}).get(end) for end in ends)
    matcher = _Matcher(index, connection, source, target, learnt)
    for direction, endpoint, own in zip(DIRECTIONS, (source, target), connection, strict=False):
        if endpoint:
            pod = endpoint.pod
            name = f"{pod.namespace}/{pod.name}" if pod.name else str(own)
            blank = Verdict(
                direction, name, bool(endpoint.veths), True, False, [], "default", "", [], ""
            )
            found = _decide(matcher, index.tiers(endpoint, direction), blank)
            if audit and not found.allowed:
                reason = f"passes only because IPAMD_POLICY_AUDIT is on. It {found.reason}"
                found = found._replace(allowed=True, reason=reason)
            yield found


def _decide(matcher: "_Matcher", tiers: list[Tier], blank: Verdict) -> Verdict:
    direction, passed = blank.direction, list[str]()

    def verdict(reason: str, **fields: Any) -> Verdict:
        after = f", after a Pass by {' and '.join(passed)}" if passed else ""
        return blank._replace(passed=passed, reason=reason + after, **fields)

    if tiers and direction == "egress" and matcher.is_to_open_node:
        return verdict(
            "is open: in the eks dialect a pod always reaches its node's primary address"
        )
    for tier in tiers:
        matches = [
            (rule, policy)
            for policy in tier.policies
            for rule in policy.rules(direction) or ()
            if matcher.matches(rule, direction)
        ]
        if matches and matches[0][0].action == "pass":
            passed.append(str(matches[0][1]))
        elif matches:
            rule = matches[0][0]
            # NetworkPolicies add up. In the other tiers, the first match alone counts.
            agreeing = matches if tier.default == "deny" else matches[:1]
            names = list(dict.fromkeys(str(policy) for _, policy in agreeing))
            reason = _by_rule(tier, rule, matches[0][1], names, matcher.domain_of(rule))
            fields = {"policies": names, "tier": tier.name, "rule": rule.name}
            return verdict(reason, allowed=rule.action == "accept", isolated=True, **fields)
        elif tier.default == "deny":
            if matcher.is_hairpin:
                return verdict("is open: isolation does not keep a pod from itself")
            names = list(map(str, tier.policies))
            reason = _by_isolation(tier, direction, names)
            return verdict(reason, allowed=False, isolated=True, policies=names, tier=tier.name)
    return verdict(
        "is open: no rule decides this" if tiers else "is open: no policy selects the pod"
    )


def _by_rule(tier: Tier, rule: PolicyRule, policy: Policy, names: list[str], domain: str) -> str:
    text = f"is {'allowed' if rule.action == 'accept' else 'denied'} by "
    text += f"the rule {rule.name!r} of " if rule.name else ""
    text += some(names, _POLICIES_NAMED)
    if not policy.kind.namespaced:
        text += f", in the {tier.name} tier"
    if domain:
        text += f", since DNS gave the pod this address for {domain}"
    return text + (f" ({policy.faults[0]})" if policy.faults else "")


def _by_isolation(tier: Tier, direction: Direction, names: list[str]) -> str:
    if not names:
        return "is denied: no policy allows it, and the mode is strict or the pod unknown"
    listed = some(names, _POLICIES_NAMED)
    text = f"is denied: it is isolated by {listed}, and no rule there allows this"
    rules = (rule for policy in tier.policies for rule in policy.rules(direction) or ())
    if any(rule.domains for rule in rules):
        text += " (a domain name counts only from the pod's own DNS lookup until its TTL ends)"
    return text


class _Matcher:
    """Compares rules with one connection, as the kernel does with the compiled rules."""

    def __init__(
        self,
        index: ClusterIndex,
        connection: Connection,
        source: Endpoint | None,
        target: Endpoint | None,
        learnt: Collection[str],
    ) -> None:
        self._index, self._connection, self._learnt = index, connection, learnt
        self._source, self._target = source, target
        self._dialled = connection.dialled or (connection.destination, connection.port)
        self.is_hairpin = connection.source == connection.destination
        destinations = {connection.destination.packed, self._dialled[0].packed}
        self.is_to_open_node = not destinations.isdisjoint(
            index.policies.dialect.open_node_addresses
        )

    def matches(self, rule: PolicyRule, direction: Direction) -> bool:
        connection = self._connection
        if self._has_peer(rule, direction) and self._has_port(rule, connection.port, self._target):
            return True
        if direction == "ingress":
            return False
        address, port = self._dialled
        if self.domain_of(rule) or _is_within(address, rule.dialled_blocks):
            is_direct = address == connection.destination
            if self._has_port(rule, port, self._target if is_direct else None):
                return True
        return (rule.services and self._is_offered("services", rule, address, port)) or (
            rule.host_network
            and self._is_offered("pods", rule, connection.destination, connection.port)
        )

    def domain_of(self, rule: PolicyRule) -> str:
        return next((pattern for pattern in rule.domains if pattern in self._learnt), "")

    def _has_peer(self, rule: PolicyRule, direction: Direction) -> bool:
        address, other = self._connection.destination, self._target
        if direction == "ingress":
            address, other = self._connection.source, self._source
        if rule.anyone or _is_within(address, rule.blocks):
            return True
        if any(self._owners("nodes", rule.nodes, address)):
            return True
        if rule.host_network and any(self._owners("pods", rule.peers, address)):
            return True
        return (
            other is not None
            and can_be_peer(other, direction)
            and any(
                p.covers(other.namespace) and selects(p.pods, other.pod.labels) for p in rule.peers
            )
        )

    def _has_port(self, rule: PolicyRule, number: int, target: Endpoint | None) -> bool:
        if rule.ports is None:
            return True
        for port in rule.ports:
            if port.protocol != self._connection.protocol:
                continue
            if not port.name and port.first <= number <= port.last:
                return True
            if target and can_be_peer(target, "egress") and number in target.pod.numbers(port):
                return True
        return False

    def _is_offered(self, kind: OwnerKind, rule: PolicyRule, address: Address, number: int) -> bool:
        return any(
            (offered.protocol, offered.number) == (self._connection.protocol, number)
            and (rule.ports is None or any(map(offered.fits, rule.ports)))
            for owner in self._owners(kind, rule.peers, address)
            for offered in owner.ports
        )

    def _owners(
        self, kind: OwnerKind, peers: tuple[Peer, ...], address: Address
    ) -> Iterator[AddressOwner]:
        packed = address.packed
        for name, owners in self._index.owners.items() if peers else ():
            for owner in owners.values():
                is_there = owner.kind == kind and packed in owner.addresses
                if is_there and owner.is_selected(peers, self._index.namespace(name)):
                    yield owner


def _is_within(address: Address, blocks: tuple[Block, ...]) -> bool:
    return any(
        address in block.cidr and not any(address in hole for hole in block.exceptions)
        for block in blocks
    )
