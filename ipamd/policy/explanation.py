"""Which policies allow or deny a new connection, at each of its ends that is a pod."""

from collections.abc import Iterator
from typing import NamedTuple

from ipamd.model import Address
from ipamd.policy.api import Allowance, Direction, selects
from ipamd.policy.directory import Directory
from ipamd.policy.groups import can_be_peer


class Connection(NamedTuple):
    source: Address
    destination: Address
    protocol: int
    port: int


class Ruling(NamedTuple):
    direction: Direction
    pod: str
    local: bool
    allowed: bool
    isolated: bool
    policies: list[str]  # those that allow it, or else all that select the pod


def explain(directory: Directory, connection: Connection) -> Iterator[Ruling]:
    if connection.source == connection.destination:
        return
    ends: tuple[tuple[Direction, Address, Address], ...] = (
        ("egress", connection.source, connection.destination),
        ("ingress", connection.destination, connection.source),
    )
    for direction, own, other in ends:
        if (endpoint := directory.endpoints.get(own.packed)) is None:
            continue
        pod, ruling = endpoint.pod, directory.ruling(endpoint.pod, direction)
        allowing = [
            policy
            for policy in ruling or ()
            if any(
                _has_peer(directory, allowance, direction, other)
                and _has_port(directory, allowance, connection)
                for allowance in policy.allowances(direction) or ()
            )
        ]
        yield Ruling(
            direction,
            f"{pod.namespace}/{pod.name}" if pod.name else str(own),
            bool(endpoint.veths),
            ruling is None or bool(allowing),
            ruling is not None,
            list(map(str, allowing or ruling or ())),
        )


def _has_peer(
    directory: Directory, allowance: Allowance, direction: Direction, address: Address
) -> bool:
    if allowance.anyone or any(
        address in block.cidr and not any(address in hole for hole in block.exceptions)
        for block in allowance.blocks
    ):
        return True
    other = directory.endpoints.get(address.packed)
    return (
        other is not None
        and can_be_peer(other, direction)
        and any(
            peer.covers(other.namespace) and selects(peer.pods, other.pod.labels)
            for peer in allowance.peers
        )
    )


def _has_port(directory: Directory, allowance: Allowance, connection: Connection) -> bool:
    if allowance.ports is None:
        return True
    target = directory.endpoints.get(connection.destination.packed)
    for port in allowance.ports:
        if port.protocol != connection.protocol:
            continue
        if not port.name and port.first <= connection.port <= port.last:
            return True
        if target and can_be_peer(target, "egress") and connection.port in target.pod.numbers(port):
            return True
    return False
