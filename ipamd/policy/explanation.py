"""Explains which policies allow or deny a new connection, for `ipamctl trace`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ipamd.model import Address
from ipamd.policy.api import DIRECTIONS, Action, Direction, Policy, PolicyRule, Tier, selects
from ipamd.policy.groups import can_be_peer
from ipamd.policy.index import ClusterIndex


class Connection(NamedTuple):
    source: Address
    destination: Address
    protocol: int
    port: int


class Verdict(NamedTuple):
    direction: Direction
    pod: str
    local: bool
    allowed: bool
    isolated: bool
    policies: list[str]  # those whose rules decided; if none matched, all in the tier


def explain(index: ClusterIndex, connection: Connection) -> Iterator[Verdict]:
    if connection.source == connection.destination:
        return
    for direction in DIRECTIONS:
        own = connection.destination if direction == "ingress" else connection.source
        if (endpoint := index.endpoints.get(own.packed)) is None:
            continue
        pod, tiers = endpoint.pod, index.tiers(endpoint, direction)
        action, policies = _decide(index, tiers, direction, connection)
        name = f"{pod.namespace}/{pod.name}" if pod.name else str(own)
        allowed, isolated, names = action != "deny", action != "pass", list(map(str, policies))
        yield Verdict(direction, name, bool(endpoint.veths), allowed, isolated, names)


def _decide(
    index: ClusterIndex, tiers: list[Tier], direction: Direction, connection: Connection
) -> tuple[Action, Sequence[Policy]]:
    """The action of the first tier that does not pass, and the policies that it comes from."""
    peer = connection.source if direction == "ingress" else connection.destination
    for tier in tiers:
        matches = [
            (rule.action, policy)
            for policy in tier.policies
            for rule in policy.rules(direction) or ()
            if _has_peer(index, rule, direction, peer) and _has_port(index, rule, connection)
        ]
        action = matches[0][0] if matches else tier.default
        if action != "pass":
            agreeing = dict.fromkeys(policy for its, policy in matches if its == action)
            return action, list(agreeing) or tier.policies
    return "pass", ()


def _has_peer(
    index: ClusterIndex, rule: PolicyRule, direction: Direction, address: Address
) -> bool:
    if rule.anyone or any(
        address in block.cidr and not any(address in hole for hole in block.exceptions)
        for block in rule.blocks
    ):
        return True
    other = index.endpoints.get(address.packed)
    return (
        other is not None
        and can_be_peer(other, direction)
        and any(
            peer.covers(other.namespace) and selects(peer.pods, other.pod.labels)
            for peer in rule.peers
        )
    )


def _has_port(index: ClusterIndex, rule: PolicyRule, connection: Connection) -> bool:
    if rule.ports is None:
        return True
    target = index.endpoints.get(connection.destination.packed)
    for port in rule.ports:
        if port.protocol != connection.protocol:
            continue
        if not port.name and port.first <= connection.port <= port.last:
            return True
        if target and can_be_peer(target, "egress") and connection.port in target.pod.numbers(port):
            return True
    return False
