"""The frozen data types that all parts of the daemon share."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from typing import Literal, NamedTuple

NETWORK_NAME = "aws-cni"
PREFIX_SIZE = 16

INSTANCE_TAG = "node.k8s.amazonaws.com/instance_id"
CREATED_TAG = "node.k8s.amazonaws.com/createdAt"
NO_MANAGE_TAG = "node.k8s.amazonaws.com/no_manage"
CLUSTER_TAG = "cluster.k8s.amazonaws.com/name"
# EKS deletes a leaked ENI only if it has this tag, with this value.
OWNER_TAG, OWNER = "eks:eni:owner", "amazon-vpc-cni"
POOL_TAG = "routed-eni/pool"

# The resource by which a pod asks for a branch ENI, and the annotation that describes the branch.
POD_ENI = "vpc.amazonaws.com/pod-eni"
NIC_CONFIG, ALL_NICS = "k8s.amazonaws.com/nicConfig", "multi-nic-attachment"

# The name of the default pool. Any other pool has the name of its ENIConfig.
NODE_POOL = ""
_CARD_POOL = "card "  # no ENIConfig's name has a space
# In a pod that has an interface on each network card, the names of all but the first.
_EXTRA_NIC = "mNicIf"

# A branch ENI's route table is 100 + its VLAN ID, and the kernel's own tables start at 253.
VLANS = range(1, 153)

Datapath = Literal["veth", "ipvlan"]

Address = IPv4Address | IPv6Address
# A single-stack pod reaches the other family through SNAT, from these node-local ranges.
V4_EGRESS = IPv4Network("169.254.172.0/22")
V6_EGRESS = IPv6Network("fd00::ac:0/118")

# What one secondary slot of an ENI holds: a single address as a /32, or a /28 prefix.
Block = IPv4Network


def pool_of_card(card: int) -> str:
    return f"{_CARD_POOL}{card}" if card else NODE_POOL


def card_of_pool(pool: str) -> int:
    """The pools of ENIConfigs are on the first network card."""
    number = pool.removeprefix(_CARD_POOL)
    return int(number) if number != pool and number.isdecimal() else 0


def is_default_pool(pool: str) -> bool:
    """Each network card has one pool that exists even while no pod uses it."""
    return pool == NODE_POOL or card_of_pool(pool) > 0


def is_prefix(block: Block) -> bool:
    return block.prefixlen < 32


def block_size(prefixes: bool) -> int:
    return PREFIX_SIZE if prefixes else 1


def is_egress(address: Address) -> bool:
    return address in V4_EGRESS or address in V6_EGRESS


@dataclass(frozen=True)
class Subnet:
    id: str
    cidr: IPv4Network | None  # None if it is IPv6-only

    @property
    def gateway(self) -> IPv4Address:
        if self.cidr is None:
            raise ValueError(f"{self.id} has no IPv4")
        return self.cidr.network_address + 1

    @property
    def capacity(self) -> int:
        """AWS reserves the first four addresses and the last."""
        return self.cidr.num_addresses - 5 if self.cidr else 0

    def contains(self, block: Block) -> bool:
        return self.cidr is not None and block.subnet_of(self.cidr)

    def __str__(self) -> str:
        return f"{self.id} ({self.cidr or 'IPv6 only'})"


@dataclass(frozen=True)
class SubnetInfo:
    subnet: Subnet
    zone: str
    free: int
    tags: Mapping[str, str]
    ipv6: bool


@dataclass(frozen=True)
class Instance:
    """The node's EC2 instance, as instance metadata describes it."""

    id: str
    type: str
    region: str
    zone: str
    vpc_id: str
    vpc_cidrs: tuple[IPv4Network, ...]
    subnet: Subnet
    address: IPv4Address | None  # None on an IPv6-only node
    mac: str
    security_groups: tuple[str, ...]
    address6: IPv6Address | None = None
    # From EC2, and only if traffic to peered VPCs is excluded from SNAT.
    peered_cidrs: tuple[IPv4Network, ...] = ()


@dataclass(frozen=True)
class Limits:
    """What the instance type allows."""

    enis: int  # on its first network card
    addresses_per_eni: int
    prefixes: bool
    other_cards: tuple[int, ...] = ()  # the most ENIs on each further card
    trunk: bool = False
    ena_express: bool | None = None  # None in a stored record that lacks these last three

    def enis_on(self, card: int) -> int:
        enis = (self.enis, *self.other_cards)
        return enis[card] if card < len(enis) else 0

    @property
    def slots(self) -> int:
        """How many blocks an ENI can hold besides its primary address."""
        return self.addresses_per_eni - 1


class Ownership(Enum):
    """What the daemon may do with an ENI. The values are stored, so they must not change."""

    CREATED = "created"  # by us or by amazon-vpc-cni-k8s: it may be detached and deleted
    ADOPTED = "borrowed"  # we manage its addresses, but somebody else made it
    UNTAGGED = "stranger"  # nothing marks it as ours
    UNMANAGED = "forbidden"  # tagged no_manage, a trunk, without IPv4, or on an unused card


class Place(NamedTuple):
    """Where an ENI is attached: EC2's NetworkCardIndex and DeviceIndex."""

    card: int
    device: int


PRIMARY_PLACE = Place(card=0, device=0)


def may_manage(place: Place, all_cards: bool) -> bool:
    """For an ENI that is not the primary one. Device 0 of the first card is then the host's own."""
    return all_cards if place.card else place.device > 0


@dataclass(frozen=True)
class Attachment:
    id: str
    place: Place
    deleted_on_termination: bool = False


@dataclass(frozen=True)
class Eni:
    id: str
    mac: str
    subnet: Subnet
    address: IPv4Address | None  # None in an IPv6-only subnet
    blocks: frozenset[Block]
    ownership: Ownership
    attachment: Attachment | None
    groups: frozenset[str] = frozenset()
    pool: str = NODE_POOL  # the pool that it was created for
    prefixes6: frozenset[IPv6Network] = frozenset()  # /80s for pods; one is enough
    # Whether it has the instance's own MAC. If that is not known, device 0 is the primary ENI.
    primary: bool | None = None
    kind: str = "interface"  # EC2's InterfaceType, such as trunk or efa-only

    def holds(self, address: Address) -> bool:
        blocks = self.blocks if address.version == 4 else self.prefixes6
        return any(address in block for block in blocks)

    @property
    def place(self) -> Place:
        if self.attachment is None:
            raise ValueError(f"{self.id} is not attached")
        return self.attachment.place

    @property
    def device(self) -> int:
        return self.place.device

    @property
    def is_managed(self) -> bool:
        """Whether it is attached, and we configure its link and manage its addresses."""
        ours = self.ownership in (Ownership.CREATED, Ownership.ADOPTED)
        return ours and self.attachment is not None

    @property
    def is_trunk(self) -> bool:
        return self.kind == "trunk"

    @property
    def is_removable(self) -> bool:
        return self.ownership is Ownership.CREATED and not self.is_primary

    @property
    def is_primary(self) -> bool:
        if self.attachment is None:
            return False
        return self.attachment.place == PRIMARY_PLACE if self.primary is None else self.primary


@dataclass(frozen=True)
class PoolChoice:
    """A pool as the operator configured it, before its subnets are looked up in EC2."""

    origin: str  # for messages, such as "ENIConfig web"
    subnet_ids: tuple[str, ...] = ()
    # A subnet must have all of these; None stands for any value.
    subnet_tags: tuple[tuple[str, str | None], ...] = ()
    groups: frozenset[str] = frozenset()  # if none, the primary ENI's


@dataclass(frozen=True)
class PoolSpec:
    """A pool: the families that its pods get, the subnets for its ENIs, and their groups."""

    subnets: tuple[Subnet, ...]  # the emptiest first
    groups: frozenset[str] = frozenset()
    families: tuple[int, ...] = (4,)
    origin: str = ""
    remedy: str = "launch nodes in a subnet that has room"  # for when its subnets are full
    # Whether pods may still use ENIs that earlier settings created in other subnets.
    any_subnet: bool = True
    excluded: frozenset[str] = frozenset()  # IDs of subnets that pods must not use
    primary: bool = True  # whether pods may use the primary ENI

    def admits(self, eni: Eni) -> bool:
        return (
            (self.primary or not eni.is_primary)
            and (self.any_subnet or eni.subnet in self.subnets)
            and eni.subnet.id not in self.excluded
            and (eni.address is not None or 4 not in self.families)
            and self.groups in (frozenset(), eni.groups)
        )


@dataclass(frozen=True)
class Branch:
    """An ENI of one pod, whose frames cross the node's trunk ENI with a VLAN tag."""

    vlan: int
    mac: str
    gateway: IPv4Address | None  # None if the pod has no IPv4 address on it
    strict: bool  # whether all the pod's traffic uses it, even traffic with its own node
    eni_id: str = ""  # empty if only the kernel told us of the branch


@dataclass(frozen=True)
class Placement:
    """Where a pod's addresses come from, and how long they are reserved after it is deleted."""

    pool: str = NODE_POOL
    sticky_seconds: float = 0
    all_cards: bool = False  # the pod gets an interface on each network card
    # If the pod has a branch ENI, it gets that ENI's addresses and none of a pool.
    branch: Branch | None = None
    branch_addresses: tuple[Address, ...] = ()


@dataclass(frozen=True)
class Change:
    """When an ENI's attachment, or one of its blocks, last changed."""

    eni_id: str
    block: Block | None
    at: float


@dataclass(frozen=True)
class Confirmed:
    """What EC2 has confirmed and what is being released. A restarted daemon begins with this.

    Times are on the monotonic clock, which all processes share until a reboot.
    """

    enis: tuple[Eni, ...] = ()
    withdrawn: frozenset[Block] = frozenset()  # being unassigned
    leaving: frozenset[str] = frozenset()  # IDs of ENIs that are being removed
    changes: tuple[Change, ...] = ()
    in_flight: bool = False  # an EC2 call may still take effect
    releases: tuple[Change, ...] = ()  # what the daemon released in the last few minutes


@dataclass(frozen=True, order=True)
class Sandbox:
    container_id: str
    ifname: str

    @property
    def position(self) -> int:
        """Counts a pod's interfaces on several network cards. 0 for any other interface."""
        number = self.ifname.removeprefix(_EXTRA_NIC)
        return (
            int(number) if number != self.ifname and number.isdecimal() and len(number) < 3 else 0
        )

    def at_position(self, position: int) -> "Sandbox":
        """The container runtime knows only of the interface at position 0."""
        return Sandbox(self.container_id, f"{_EXTRA_NIC}{position}" if position else "eth0")

    def __str__(self) -> str:
        return f"{self.container_id[:12]}/{self.ifname}"


@dataclass(frozen=True, order=True)
class Pod:
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


@dataclass(frozen=True)
class Allocation:
    """A sandbox's addresses. It names no ENI, because an address can move to another one."""

    sandbox: Sandbox
    address: Address  # in dual stack, the IPv4 one
    veth: str
    pod: Pod | None = None
    network: str = NETWORK_NAME
    netns: str = ""
    # Tells the sandbox's namespace from a later one at the same path. 0 if unknown.
    netns_cookie: int = 0
    mtu: int = 0
    allocated_ns: int = 0
    # Of the other family: the pod's second address in dual stack, or else one for egress.
    second: Address | None = None
    sticky_seconds: float = 0
    pool: str = NODE_POOL
    datapath: Datapath = "veth"  # how it was wired, whatever the setting is now
    pod_uid: str = ""  # empty if the runtime gave none, or the pod was adopted
    branch: Branch | None = None

    @property
    def addresses(self) -> tuple[Address, ...]:
        return (self.address,) if self.second is None else (self.address, self.second)

    @property
    def vpc_addresses(self) -> tuple[Address, ...]:
        """The addresses in the CNI result: all but the node-local one for egress."""
        return tuple(address for address in self.addresses if not is_egress(address))

    def __str__(self) -> str:
        return str(self.pod or self.sandbox)
