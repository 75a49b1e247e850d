"""The compiler's output: nftables sets, maps and chains, and changes to them.

The sets and chains of a policy are named by a hash of their content. So a chain is never edited,
and two policies share what they have in common.
"""

import hashlib
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ipamd.policy.api import DIRECTIONS, Direction, Packed, TierName

Field = Literal["veth", "source", "destination", "protocol", "port"]
SetKind = Literal["keys", "ranges", "map", "expiring"]
# Which destination a rule sees. "translated" is the packet's own, after any DNAT. "dialled" is the
# one before DNAT, which only conntrack knows. "untracked" is for packets that conntrack lacks.
View = Literal["translated", "dialled", "untracked"]

FAMILIES = (4, 6)
# Which of a packet's addresses is the policy's own pod, and which the peer.
SUBJECT: dict[Direction, Field] = {"ingress": "destination", "egress": "source"}
PEER: dict[Direction, Field] = {"ingress": "source", "egress": "destination"}


class Set(NamedTuple):
    name: str
    family: int  # 0 if it has no address
    key: tuple[Field, ...]
    kind: SetKind = "keys"


class Decision(NamedTuple):
    """What the flow log says about each connection that reaches one verdict of the rules."""

    direction: Direction
    allowed: bool
    tier: TierName | Literal["source-check"]
    policies: tuple[str, ...] = ()
    rule: str = ""

    @property
    def name(self) -> str:
        return content_name("flow", self)


FORGED = Decision("egress", False, "source-check")


class Rule(NamedTuple):
    """Accepts a packet that meets all its conditions, unless `jump`, `drop` or `log` is set."""

    within: Set | None = None
    protocol: int = 0
    ports: tuple[int, int] | None = None
    jump: str = ""
    comment: str = ""
    drop: Direction | None = None  # names the counter of the drop
    log: Decision | None = None  # the packet goes on to the next rule
    view: View = "translated"


class Chain(NamedTuple):
    name: str
    rules: tuple[Rule, ...]


def content_name(prefix: str, content: object) -> str:
    """The hash is long enough that nobody can write a policy whose name collides with another."""
    return f"{prefix}-{hashlib.sha256(repr(content).encode()).hexdigest()[:32]}"


def sets(name: str, *key: Field, kind: SetKind = "keys") -> dict[int, Set]:
    return {family: Set(f"{name}-v{family}", family, key, kind) for family in FAMILIES}


VETHS = Set("veths", 0, ("veth",))
OWN_SOURCES = sets("own-sources", "veth", "source")
HAIRPINS = sets("hairpins", "source", "destination")
# CHAIN_OF maps a pod to its chain. A separate set, ISOLATED, drops what that chain did not accept:
# on some kernels a map lookup can miss during an update, and that must not let traffic through.
CHAIN_OF = {d: sets(f"{d}-chain", SUBJECT[d], kind="map") for d in DIRECTIONS}
ISOLATED = {d: sets(f"{d}-isolated", SUBJECT[d]) for d in DIRECTIONS}
# The daemon reads the DNS answers that RESOLVERS send to DNS_CLIENTS.
DNS_CLIENTS = sets("dns-clients", "destination")
RESOLVERS = sets("resolvers", "destination")
_PAIRS = (OWN_SOURCES, HAIRPINS, DNS_CLIENTS, RESOLVERS, *CHAIN_OF.values(), *ISOLATED.values())
FIXED = (VETHS, *(each for pair in _PAIRS for each in pair.values()))


def veth_key(name: str) -> bytes:
    return name.encode().ljust(16, b"\0")


def port_key(port: int) -> bytes:
    return port.to_bytes(2, "big") + bytes(2)  # each part of a key fills whole registers


def protocol_key(protocol: int) -> bytes:
    return bytes([protocol, 0, 0, 0])


@dataclass
class Change:
    """One transaction. A key is its set's fields, one after the other."""

    new_sets: list[Set] = field(default_factory=list)
    new_chains: list[Chain] = field(default_factory=list)  # each after those that it jumps to
    removed: dict[Set, list[bytes]] = field(default_factory=lambda: defaultdict(list))
    added: dict[Set, list[bytes]] = field(default_factory=lambda: defaultdict(list))
    ranges: dict[Set, list[tuple[Packed, Packed]]] = field(default_factory=dict)  # first and last
    mapped: dict[Set, dict[Packed, str]] = field(default_factory=lambda: defaultdict(dict))
    # Keys of "expiring" sets, each with the seconds that it lasts from now.
    expiring: dict[Set, dict[bytes, float]] = field(default_factory=lambda: defaultdict(dict))
    old_chains: list[Chain] = field(default_factory=list)  # each before those that it jumps to
    old_sets: list[Set] = field(default_factory=list)

    @property
    def elements(self) -> int:
        kinds = self.removed, self.added, self.ranges, self.mapped, self.expiring
        return sum(len(keys) for kind in kinds for keys in kind.values())

    def __bool__(self) -> bool:
        return any(vars(self).values())
