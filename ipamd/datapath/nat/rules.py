"""Firewall rules as typed data. Tables and chains have the names that iptables gives them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, NamedTuple

from ipamd.datapath.family import Ip, Network
from ipamd.datapath.marks import Mark


class Chain(NamedTuple):
    table: str
    name: str

    @property
    def is_ours(self) -> bool:
        """False for a built-in chain, which we share with kube-proxy, Docker and others."""
        return self.name.startswith(("AWS-", "ROUTED-ENI-"))

    def __str__(self) -> str:
        return f"{self.table} {self.name}"


@dataclass(frozen=True)
class Source:
    network: Network


@dataclass(frozen=True)
class Destination:
    network: Network


@dataclass(frozen=True)
class ArrivesOn:
    link: str  # a name, or a prefix followed by "+"


@dataclass(frozen=True)
class LeavesBy:
    link: str
    negated: bool = False


@dataclass(frozen=True)
class HasMark:
    mark: Mark


@dataclass(frozen=True)
class HasConnmark:
    mark: Mark


@dataclass(frozen=True)
class ReplyAs:
    """A reply that will get this source address, because the client connected to it before DNAT."""

    address: Ip


@dataclass(frozen=True)
class SentAs:
    """A client's packet that will get this source by SNAT."""

    address: Ip


class Is(Enum):
    NEW = auto()  # no reply has been seen yet
    FIRST_PACKET = auto()  # conntrack has seen no other packet of the connection
    INVALID = auto()  # conntrack cannot match it to a connection, so NAT does not apply to it
    TRANSLATED = auto()  # the connection has DNAT or SNAT
    FOR_THIS_LINK = auto()  # the destination is an address of the link that it arrives on
    NOT_FOR_NODE = auto()


class Verdict(Enum):
    ACCEPT = auto()
    DROP = auto()
    REJECT = auto()
    RETURN = auto()


@dataclass(frozen=True)
class Jump:
    chain: Chain


@dataclass(frozen=True)
class SetMark:
    mark: Mark


@dataclass(frozen=True)
class SetConnmark:
    mark: Mark


@dataclass(frozen=True)
class Snat:
    address: Ip
    ports: Literal["prng", "hashrandom", "none"]


Match = Source | Destination | ArrivesOn | LeavesBy | HasMark | HasConnmark | ReplyAs | SentAs | Is
Action = Verdict | Jump | SetMark | SetConnmark | Snat


class Rule(NamedTuple):
    comment: str
    matches: tuple[Match, ...]  # addresses first, then links, as iptables prints them
    action: Action | None


Rules = dict[Chain, list[Rule]]
RulesByFamily = Mapping[int, Rules]


class Change(NamedTuple):
    """Chains that differ from what is declared, and the function that corrects them."""

    place: str  # an iptables program such as ip6tables-nft, or an nftables table
    chains: Mapping[Chain, bool]  # True if the chain should have rules of ours
    apply: Callable[[], object]
    # It is for the mode of iptables that does not have our rules, so pods can start without it.
    can_wait: bool = False

    def __str__(self) -> str:
        return f"{self.place}: {', '.join(map(str, self.chains))}"
