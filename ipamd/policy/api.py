"""Policies, pods, Services and Nodes, reduced to the fields that decide a verdict.

A node may keep one of these for every pod in the cluster, so addresses are packed bytes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from ipaddress import IPv4Network, IPv6Network
from typing import Literal, NamedTuple

from ipamd.policy import kinds

Action = Literal["accept", "deny", "pass"]
Direction = Literal["ingress", "egress"]
Labels = Mapping[str, str]
Network = IPv4Network | IPv6Network
OwnerKind = Literal["pods", "services", "nodes"]
Packed = bytes
TierName = Literal["admin", "network-policy", "baseline", "default"]

DIRECTIONS: tuple[Direction, ...] = ("egress", "ingress")
PROTOCOLS = {"TCP": 6, "UDP": 17, "SCTP": 132}
LAST_PORT = 65535


class Term(NamedTuple):
    """One requirement of a label selector: the label must be present, or must be absent."""

    key: str
    values: tuple[str, ...] | None  # None matches any value
    wanted: bool


Selector = tuple[Term, ...]


def selects(selector: Selector, labels: Labels | None) -> bool:
    """Unknown labels (None) match only the empty selector."""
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
    namespaces: str | Selector  # a namespace's name, or a selector of namespaces
    pods: Selector

    def covers(self, namespace: Namespace) -> bool:
        if isinstance(self.namespaces, str):
            return self.namespaces == namespace.name
        return selects(self.namespaces, namespace.labels)


class Block(NamedTuple):
    cidr: Network
    exceptions: tuple[Network, ...] = ()


class Port(NamedTuple):
    protocol: int
    first: int = 0
    last: int = LAST_PORT
    name: str = ""  # a named port, whose number comes from the destination pod


class PolicyRule(NamedTuple):
    """One entry of a policy's `ingress` or `egress`."""

    anyone: bool
    peers: tuple[Peer, ...]
    blocks: tuple[Block, ...]
    ports: tuple[Port, ...] | None  # None for every port of every protocol
    action: Action = "accept"
    name: str = ""
    nodes: tuple[Peer, ...] = ()  # a Node's namespace is ""
    domains: tuple[str, ...] = ()  # in lower case, without a final dot
    # The dialect sets the rest. "Dialled" is the destination before a Service translates it.
    dialled_blocks: tuple[Block, ...] = ()
    host_network: bool = False  # `peers` also select host-network pods
    services: bool = False  # `peers` also select Services, by their selectors


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Policy:
    """Only the namespace and name are hashed, because a policy may list thousands of CIDRs."""

    namespace: str
    name: str
    pods: Selector = field(hash=False)
    # None if the policy does not cover that direction.
    ingress: tuple[PolicyRule, ...] | None = field(hash=False)
    egress: tuple[PolicyRule, ...] | None = field(hash=False)
    kind: kinds.Kind = field(default=kinds.NETWORK_POLICY, hash=False)
    uid: str = field(default="", hash=False)
    faults: tuple[str, ...] = field(default=(), hash=False)  # what cannot be enforced as written
    # For the kinds that have no namespace:
    namespaces: Selector = field(default=(), hash=False)
    tier: TierName = field(default="network-policy", hash=False)
    priority: int = field(default=0, hash=False)

    def rules(self, direction: Direction) -> tuple[PolicyRule, ...] | None:
        return self.ingress if direction == "ingress" else self.egress

    def __str__(self) -> str:
        if self.kind == kinds.NETWORK_POLICY:
            return f"{self.namespace}/{self.name}"
        group = f".{self.kind.group}" if self.kind == kinds.EKS_CLUSTER else ""
        return "/".join(filter(None, (self.kind.name + group, self.namespace, self.name)))


class Tier(NamedTuple):
    """Policies that apply to one pod in one direction. The first rule that matches decides.

    A pod's tiers are checked in order. "accept" and "deny" are final, and "pass" skips to the next
    tier. A connection that passes every tier is accepted.
    """

    policies: Sequence[Policy]
    default: Literal["deny", "pass"]  # if no rule matches
    name: TierName = "network-policy"


class Workload(NamedTuple):
    """A pod that is not on the host network and has not finished."""

    namespace: str
    name: str
    uid: str
    labels: Labels | None  # None for a sandbox whose pod is not in the API server
    addresses: tuple[Packed, ...] = ()
    ports: tuple[Port, ...] = ()  # the named ports only
    local: bool = False
    # The addresses come from the pod's annotation, which the pod's author could have forged.
    from_annotation: bool = False
    terminating: bool = False
    created: str = ""  # RFC 3339 in UTC, so it sorts as text
    static_uid: str = ""  # for a mirror pod, the kubelet's UID of the static pod

    def numbers(self, port: Port) -> list[int]:
        """The numbers of a named port in this pod."""
        return [p.first for p in self.ports if (p.name, p.protocol) == (port.name, port.protocol)]


class OfferedPort(NamedTuple):
    protocol: int
    number: int
    target: int | str  # a Service's targetPort, or the name of a container's port

    def fits(self, port: Port) -> bool:
        if port.protocol != self.protocol:
            return False
        if isinstance(self.target, str):
            return port.name == self.target or port == Port(self.protocol)
        return not port.name and port.first <= self.target <= port.last


class AddressOwner(NamedTuple):
    """A host-network pod, a Service or a Node. Several of them can have the same address."""

    kind: OwnerKind
    namespace: str
    name: str
    labels: Labels  # for a Service, its selector
    addresses: tuple[Packed, ...]
    ports: tuple[OfferedPort, ...] = ()
    is_resolver: bool = False  # the cluster's DNS Service

    def is_selected(self, peers: Sequence[Peer], namespace: Namespace) -> bool:
        return any(peer.covers(namespace) and selects(peer.pods, self.labels) for peer in peers)


def family_of(address: Packed) -> int:
    return 4 if len(address) == 4 else 6
