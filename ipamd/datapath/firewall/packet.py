"""A packet as firewall rules see it, and what a rule can do to it."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from socket import IPPROTO_TCP
from typing import NamedTuple, Self

from ipamd.datapath.family import Ip
from ipamd.datapath.netlink.kernel import Link

SYN, ACK = 0x02, 0x10


class Flow(NamedTuple):
    """A port is None if the user gave none. A rule that tests it may then match or not."""

    source: Ip
    source_port: int | None
    destination: Ip
    port: int | None

    def reversed(self) -> "Flow":
        return Flow(self.destination, self.port, self.source, self.source_port)


class RuleName(NamedTuple):
    tool: str  # a mode of iptables, or "nftables"
    table: str  # in nftables with its family, such as "inet firewalld"
    chain: str
    text: str = ""  # iptables' line, or the comment of a rule of nftables
    handle: int = 0  # in nftables

    def __str__(self) -> str:
        if self.tool != "nftables":
            what = f"rule '{self.text}'" if self.text else f"the {self.chain} policy"
            return f"{what} ({self.tool}, table {self.table})"
        where = f"nftables table {self.table}, chain {self.chain}"
        if not self.handle:
            return f"the chain's policy ({where})"
        if self.text:
            return f"rule '{self.text}' ({where}, handle {self.handle})"
        return f"the rule with handle {self.handle} ({where})"


@dataclass(frozen=True)
class Packet:
    protocol: int
    header: Flow
    original: Flow  # the connection as its client opened it
    translated: Flow  # the same direction, after all NAT so far
    arrives_on: Link | None = None  # None for a packet that this namespace sends
    leaves_by: Link | None = None
    is_reply: bool = False
    is_first: bool = True
    is_open: bool = False  # TCP's handshake is over
    is_tracked: bool = False  # conntrack has seen it
    by_ipvs: bool = False
    mark: int = 0
    connmark: int = 0
    # Rules that could not be evaluated, and that this packet is assumed to match.
    assumed: tuple[RuleName, ...] = field(default=(), compare=False)

    @classmethod
    def opening(cls, protocol: int, flow: Flow, arrives_on: Link | None) -> Self:
        return cls(protocol, flow, flow, flow, arrives_on)

    def following(self, arrives_on: Link | None, is_reply: bool) -> Self:
        """A later packet of the same connection."""
        header = self.translated.reversed() if is_reply else self.original
        fresh = replace(self, is_first=False, is_tracked=False, leaves_by=None, mark=0)
        return replace(fresh, header=header, arrives_on=arrives_on, is_reply=is_reply)

    def later_reply(self, arrives_on: Link | None) -> Self:
        return replace(self.following(arrives_on, is_reply=True), is_open=True)

    def with_dnat(self, address: Ip, port: int | None) -> Self:
        flow = self.header._replace(destination=address, port=port or self.header.port)
        return replace(self, header=flow, translated=flow)

    def with_snat(self, address: Ip) -> Self:
        flow = self.header._replace(source=address)
        return replace(self, header=flow, translated=flow)

    def assuming(self, rule: RuleName) -> Self:
        return self if rule in self.assumed else replace(self, assumed=(*self.assumed, rule))

    @property
    def has_dnat(self) -> bool:
        """As conntrack's status says it. IPVS does not set that status."""
        return self.original[2:] != self.translated[2:] and not self.by_ipvs

    @property
    def has_snat(self) -> bool:
        return self.original.source != self.translated.source

    @property
    def tcp_flags(self) -> int | None:
        if self.protocol != IPPROTO_TCP:
            return None
        return SYN if self.is_first else SYN | ACK if self.is_reply and not self.is_open else ACK


class Action(Enum):
    CONTINUE = auto()
    JUMP = auto()
    GOTO = auto()
    RETURN = auto()
    ACCEPT = auto()
    TRANSLATE = auto()  # the packet has its new address, and no later rule of NAT applies
    DROP = auto()
    UNKNOWN = auto()  # for example, a program decides


class Step(NamedTuple):
    """One possible result of a rule."""

    packet: Packet
    action: Action = Action.CONTINUE
    chain: str = ""  # for JUMP and GOTO


class Result(NamedTuple):
    """One possible result of a chain or a hook."""

    packet: Packet
    action: Action
    rule: RuleName | None = None
