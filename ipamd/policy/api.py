"""Policies, pods and namespaces, reduced to what decides a packet's fate.

A node keeps one of these for every such object in the cluster, so addresses are packed bytes.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import IPv4Network, IPv6Network
from typing import Literal, NamedTuple

Direction = Literal["ingress", "egress"]
Labels = Mapping[str, str]
Packed = bytes

DIRECTIONS: tuple[Direction, ...] = ("egress", "ingress")
PROTOCOLS = {"TCP": 6, "UDP": 17, "SCTP": 132}
LAST_PORT = 65535


class Term(NamedTuple):
    """Asks that an object has this label, or that it has not."""

    key: str
    values: tuple[str, ...] | None  # None for any
    wanted: bool


Selector = tuple[Term, ...]


def selects(selector: Selector, labels: Labels | None) -> bool:
    """Labels that are not known satisfy no term, not even one that asks for an absence."""
    if labels is None:
        return not selector
    for key, values, wanted in selector:
        value = labels.get(key)
        if (value is not None and (values is None or value in values)) != wanted:
            return False
    return True


@dataclass(frozen=True, slots=True, eq=False)
class Namespace:
    name: str
    labels: Labels | None


class Peer(NamedTuple):
    namespaces: str | Selector  # one by its name, or any by their labels
    pods: Selector

    def covers(self, namespace: Namespace) -> bool:
        if isinstance(self.namespaces, str):
            return self.namespaces == namespace.name
        return selects(self.namespaces, namespace.labels)


class Block(NamedTuple):
    cidr: IPv4Network | IPv6Network
    exceptions: tuple[IPv4Network | IPv6Network, ...]


class Port(NamedTuple):
    protocol: int
    first: int = 0
    last: int = LAST_PORT
    name: str = ""  # if given, the destination pod says which number it is


class Allowance(NamedTuple):
    """One entry of a policy's `ingress` or `egress`."""

    anyone: bool
    peers: tuple[Peer, ...]
    blocks: tuple[Block, ...]
    ports: tuple[Port, ...] | None  # None for every port of every protocol


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Policy:
    """Hashed by its name alone, since it may list thousands of CIDRs."""

    namespace: str
    name: str
    pods: Selector = field(hash=False)
    # None if the policy says nothing of that direction.
    ingress: tuple[Allowance, ...] | None = field(hash=False)
    egress: tuple[Allowance, ...] | None = field(hash=False)

    def allowances(self, direction: Direction) -> tuple[Allowance, ...] | None:
        return self.ingress if direction == "ingress" else self.egress

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class Workload(NamedTuple):
    """A pod that has a network of its own, and has not finished."""

    namespace: str
    name: str
    uid: str
    labels: Labels | None  # None for a sandbox whose pod the API server does not show
    addresses: tuple[Packed, ...] = ()
    ports: tuple[Port, ...] = ()  # those with names
    local: bool = False
    # Its addresses are only those of its annotation, which its author could have written.
    announced: bool = False
    ending: bool = False
    created: str = ""  # RFC 3339 in UTC, which sorts
    static_uid: str = ""  # what the kubelet calls a static pod, of which this is the mirror

    def numbers(self, port: Port) -> list[int]:
        """What a named port stands for in this pod."""
        return [p.first for p in self.ports if (p.name, p.protocol) == (port.name, port.protocol)]


def family_of(address: Packed) -> int:
    return 4 if len(address) == 4 else 6
