"""What the lab's EC2 holds, as frozen data, so that an old state can be kept and shown later."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from ipaddress import IPv4Address, IPv4Network, IPv6Network
from typing import Any, Literal, Self

REGION = "us-east-1"
ZONE = "us-east-1a"
VPC_CIDR = IPv4Network("10.0.0.0/16")
PEER_CIDR = IPv4Network("10.1.0.0/16")
PEER_CIDR6 = IPv6Network("2001:db8:1::/56")
IMAGE = "ami-0123456789abcdef0"

# Parameters and results, in the form that boto3 takes and returns.
Document = dict[str, Any]

_STATUS = {
    "AuthFailure": 401,
    "UnauthorizedOperation": 403,
    "DryRunOperation": 412,
    "InsufficientAddressCapacity": 500,
    "InsufficientInstanceCapacity": 500,
    "InternalError": 500,
    "InternalFailure": 500,
    "ServerInternal": 500,
    "RequestLimitExceeded": 503,
    "ServiceUnavailable": 503,
    "Unavailable": 503,
}


class ApiError(Exception):
    """An error as EC2 would answer it."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(f"{code}: {message}")
        self.code = code
        self.message = message
        self.status = _STATUS.get(code, 400)

    @classmethod
    def invalid(cls, message: str) -> Self:
        return cls("InvalidParameterValue", message)


class DropConnection(Exception):
    """The client gets no answer: its connection is closed."""


def only_reads(action: str) -> bool:
    return action.startswith(("Describe", "Get", "List", "Search"))


def no_such_eni(eni_id: str) -> ApiError:
    return ApiError(
        "InvalidNetworkInterfaceID.NotFound", f"The networkInterface ID '{eni_id}' does not exist"
    )


@dataclass(frozen=True)
class Port:
    """An attached ENI whose link should exist in its node right now."""

    eni_id: str
    instance_id: str
    device: int
    mac: str
    primary_address: IPv4Address | None  # None in an IPv6-only subnet, as is `subnet`
    subnet: IPv4Network | None
    blocks: frozenset[IPv4Network]
    ipv6_blocks: frozenset[IPv6Network]
    security_groups: tuple[str, ...]
    source_dest_check: bool
    # A branch ENI has no link in its node. Its frames cross that trunk ENI's, with this tag.
    trunk_id: str = ""
    vlan: int = 0


@dataclass(frozen=True)
class Rule:
    """What a security group allows to or from a block, or the ENIs of the group with that ID.

    No protocol means all. `first` and `last` are ports, or ICMP's type and code with -1 for any.
    """

    egress: bool
    peer: IPv4Network | IPv6Network | str
    protocol: int | None
    first: int
    last: int

    @property
    def has_ports(self) -> bool:
        return self.protocol in (6, 17)


GroupRules = Mapping[str, tuple[Rule, ...]]


@dataclass(frozen=True)
class Subnet:
    id: str
    vpc_id: str
    zone: str
    cidr: IPv4Network | None  # None if it is IPv6-only
    ipv6_cidr: IPv6Network | None


@dataclass(frozen=True)
class VpcBlocks:
    ipv4: tuple[IPv4Network, ...]
    ipv6: tuple[IPv6Network, ...]


@dataclass(frozen=True)
class InstanceType:
    name: str
    enis_by_card: Mapping[int, int]
    ipv4_slots: int
    ipv6_slots: int
    takes_prefixes: bool
    branches: int = 0
    ena_express: bool = False


@dataclass(frozen=True)
class Instance:
    id: str
    type: InstanceType
    subnet: Subnet
    launched: float


@dataclass(frozen=True)
class Attachment:
    id: str
    instance_id: str
    device: int
    card: int = 0
    status: Literal["attaching", "attached", "detaching"] = "attached"
    has_link: bool = True
    delete_on_termination: bool = False
    time: datetime = field(default_factory=lambda: datetime.now(UTC))
    is_primary: bool = False
    names_instance: bool = True  # whether Describe shows the instance's ID
    ena_express: Document | None = None  # EnaSrdSpecification

    @property
    def link_number(self) -> int:
        """Names the link in the node. It is 0 for the primary ENI, and differs for each other."""
        return 0 if self.is_primary else 100 * self.card + self.device


@dataclass(frozen=True)
class Association:
    """Makes an ENI a branch of a trunk ENI."""

    id: str
    trunk_id: str
    vlan: int
    instance_id: str


@dataclass(frozen=True)
class Eni:
    id: str
    subnet: Subnet
    mac: str
    primary_address: IPv4Address | None
    created: float
    groups: tuple[str, ...]
    blocks: tuple[IPv4Network, ...] = ()
    ipv6_blocks: tuple[IPv6Network, ...] = ()
    description: str = ""
    interface_type: str = "interface"
    source_dest_check: bool = True
    tags: Mapping[str, str] = field(default_factory=dict)
    timeouts: Mapping[str, int] = field(default_factory=dict)  # of connection tracking
    attachment: Attachment | None = None
    association: Association | None = None

    @property
    def instance_id(self) -> str | None:
        return self.attachment.instance_id if self.attachment else None

    @property
    def status(self) -> str:
        return "in-use" if self.attachment or self.association else "available"

    @property
    def addresses(self) -> list[IPv4Address]:
        """The single addresses, the primary first."""
        singles = (block.network_address for block in self.blocks if block.prefixlen == 32)
        return [self.primary_address, *singles] if self.primary_address else []

    @property
    def prefixes(self) -> list[IPv4Network]:
        return [block for block in self.blocks if block.prefixlen < 32]

    @property
    def ipv6_addresses(self) -> list[str]:
        return [str(block.network_address) for block in self.ipv6_blocks if block.prefixlen == 128]

    @property
    def ipv6_prefixes(self) -> list[IPv6Network]:
        return [block for block in self.ipv6_blocks if block.prefixlen < 128]

    @cached_property
    def port(self) -> Port | None:
        attachment, association = self.attachment, self.association
        owner = association or (attachment if attachment and attachment.has_link else None)
        if owner is None or self.interface_type == "efa-only":  # which has no network link
            return None
        return Port(
            eni_id=self.id,
            instance_id=owner.instance_id,
            device=attachment.link_number if attachment else -1,
            mac=self.mac,
            primary_address=self.primary_address,
            subnet=self.subnet.cidr,
            blocks=frozenset(self.blocks),
            ipv6_blocks=frozenset(self.ipv6_blocks),
            security_groups=self.groups,
            source_dest_check=self.source_dest_check,
            trunk_id=association.trunk_id if association else "",
            vlan=association.vlan if association else 0,
        )


@dataclass(frozen=True)
class Snapshot:
    """The ENIs, and the blocks of the nodes' VPC, at one moment."""

    enis: Mapping[str, Eni]
    vpc: VpcBlocks


@dataclass(frozen=True)
class Call:
    """One EC2 request, with what latency and faults do to it. The defaults do nothing."""

    action: str
    params: Document
    attaching_for: float = 0
    link_after: float = 0
    detaching_for: float = 0
    visible: Mapping[str, Eni] | None = None
