"""Computes the members of nftables sets: pods, Services, Nodes, named ports and CIDRs."""

from collections.abc import Iterable, Iterator, Sequence

from ipamd.policy.api import (
    AddressOwner,
    Block,
    Direction,
    Namespace,
    OwnerKind,
    Packed,
    Peer,
    Port,
    Selector,
    family_of,
    selects,
)
from ipamd.policy.index import Endpoint
from ipamd.policy.ruleset import (
    PEER,
    Field,
    Set,
    SetKind,
    content_name,
    port_key,
    protocol_key,
    sets,
)


class Group:
    """One nftables set for each address family."""

    def __init__(self, name: str, *key: Field, kind: SetKind = "keys") -> None:
        self.name = name
        self.sets = sets(name, *key, kind=kind)

    def selectors(self, namespace: Namespace) -> tuple[Selector, ...]:
        """A pod in that namespace can be a member only if one of these selects it."""
        return ()

    def keys(
        self, address: Packed, endpoint: Endpoint, selectors: Sequence[Selector]
    ) -> Sequence[bytes]:
        return ()


class Peers(Group):
    def __init__(self, direction: Direction, peers: tuple[Peer, ...]) -> None:
        super().__init__(content_name("pods", (direction, peers)), PEER[direction])
        self._direction = direction
        self._peers = peers

    def selectors(self, namespace: Namespace) -> tuple[Selector, ...]:
        return tuple([peer.pods for peer in self._peers if peer.covers(namespace)])

    def keys(
        self, address: Packed, endpoint: Endpoint, selectors: Sequence[Selector]
    ) -> Sequence[bytes]:
        for selector in selectors:
            if selects(selector, endpoint.pod.labels):
                return (address,) if can_be_peer(endpoint, self._direction) else ()
        return ()


class NamedPort(Group):
    """Each destination that has a port of this name, with its number."""

    def __init__(self, direction: Direction, port: Port) -> None:
        super().__init__(content_name("port", (direction, port)), "destination", "port")
        self._only_local = direction == "ingress"
        self._port = port

    def selectors(self, namespace: Namespace) -> tuple[Selector, ...]:
        return ((),)

    def keys(
        self, address: Packed, endpoint: Endpoint, selectors: Sequence[Selector]
    ) -> Sequence[bytes]:
        if not endpoint.veths and (self._only_local or endpoint.pod.from_annotation):
            return ()
        return [address + port_key(number) for number in endpoint.pod.numbers(self._port)]


class Blocks(Group):
    def __init__(self, direction: Direction, blocks: tuple[Block, ...]) -> None:
        super().__init__(content_name("cidrs", (direction, blocks)), PEER[direction], kind="ranges")
        # The kernel searches its list of sets linearly, so create no set for an unused family.
        used = {block.cidr.version for block in blocks}
        self.sets = {family: each for family, each in self.sets.items() if family in used}
        self._blocks = blocks

    def ranges(self, family: int) -> list[tuple[Packed, Packed]]:
        """In order, and neither overlapping nor touching, as the kernel needs them."""
        size = 4 if family == 4 else 16
        pieces = (p for b in self._blocks if b.cidr.version == family for p in _pieces(b))
        return [(a.to_bytes(size, "big"), z.to_bytes(size, "big")) for a, z in _merged(pieces)]


class Domain(Group):
    """Pairs of a pod and an address that DNS gave it. The compiler leaves these sets empty.

    Each pattern has sets of its own, so that they outlast the edits of a policy.
    """

    def __init__(self, pattern: str) -> None:
        super().__init__(content_name("domain", pattern), "source", "destination", kind="expiring")
        self.pattern = pattern


class OwnerGroup(Group):
    """Its members come from host-network pods, Services or Nodes."""

    def __init__(self, name: str, kind: OwnerKind, peers: tuple[Peer, ...], *key: Field) -> None:
        super().__init__(name, *key)
        self._kind = kind
        self._peers = peers

    def members(self, owner: AddressOwner, namespace: Namespace) -> list[tuple[Set, bytes]]:
        if owner.kind != self._kind or not owner.is_selected(self._peers, namespace):
            return []
        endings = self._endings(owner)
        return [(self.sets[family_of(a)], a + end) for a in owner.addresses for end in endings]

    def _endings(self, owner: AddressOwner) -> list[bytes]:
        """What follows an address in a key."""
        return [b""]


class OwnerAddresses(OwnerGroup):
    def __init__(self, direction: Direction, kind: OwnerKind, peers: tuple[Peer, ...]) -> None:
        super().__init__(
            content_name("hosts", (direction, kind, peers)), kind, peers, PEER[direction]
        )


class OwnerPorts(OwnerGroup):
    """The ports that lead to one of `ports`. None stands for all ports."""

    def __init__(
        self, kind: OwnerKind, peers: tuple[Peer, ...], ports: tuple[Port, ...] | None
    ) -> None:
        name = content_name(kind, (peers, ports, "ports"))
        super().__init__(name, kind, peers, "destination", "protocol", "port")
        self._ports = ports

    def _endings(self, owner: AddressOwner) -> list[bytes]:
        return [
            protocol_key(offered.protocol) + port_key(offered.number)
            for offered in owner.ports
            if self._ports is None or any(map(offered.fits, self._ports))
        ]


def can_be_peer(endpoint: Endpoint, direction: Direction) -> bool:
    """An address from an annotation counts as a source: its pod could relay that traffic anyway.

    It never counts as a destination, or an annotation could open egress to any address.
    """
    trusted = bool(endpoint.veths) or not endpoint.pod.from_annotation or direction == "ingress"
    return trusted and endpoint.pod.labels is not None


def _pieces(block: Block) -> Iterator[tuple[int, int]]:
    start, end = int(block.cidr[0]), int(block.cidr[-1])
    for first, last in _merged((int(hole[0]), int(hole[-1])) for hole in block.exceptions):
        if start <= min(first - 1, end):
            yield start, min(first - 1, end)
        start = max(start, last + 1)
    if start <= end:
        yield start, end


def _merged(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(last, merged[-1][1])
        else:
            merged.append((first, last))
    return merged
