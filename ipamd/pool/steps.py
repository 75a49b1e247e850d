"""What the pool can ask of EC2."""

from dataclasses import dataclass
from ipaddress import IPv6Network

from ipamd.model import NODE_POOL, Block, Place, Subnet


@dataclass(frozen=True)
class Describe:
    """Describe the attached ENIs; if thorough, also those of ours that are attached to nothing."""

    thorough: bool


@dataclass(frozen=True)
class Assign:
    eni_id: str
    count: int
    prefixes: bool


@dataclass(frozen=True)
class AssignPrefix6:
    """Get any /80, or the one that was taken away while pods used it."""

    eni_id: str
    wanted: IPv6Network | None = None


@dataclass(frozen=True)
class Reclaim:
    """Get back a block that was taken away while pods used it."""

    eni_id: str
    block: Block


@dataclass(frozen=True)
class Unassign:
    eni_id: str
    blocks: frozenset[Block]


@dataclass(frozen=True)
class Create:
    """Create an ENI with its blocks. It has a claim on a place until it is attached."""

    place: Place
    count: int
    prefixes: bool
    subnet: Subnet
    pool: str = NODE_POOL
    groups: frozenset[str] = frozenset()  # if none, the primary ENI's


@dataclass(frozen=True)
class Attach:
    eni_id: str
    place: Place


@dataclass(frozen=True)
class SetDeleteOnTermination:
    """Have an ENI deleted when the instance is terminated."""

    eni_id: str


@dataclass(frozen=True)
class Remove:
    """Detach an ENI if it is attached, and delete it."""

    eni_id: str


Step = (
    Describe
    | Assign
    | AssignPrefix6
    | Reclaim
    | Unassign
    | Create
    | Attach
    | SetDeleteOnTermination
    | Remove
)
GROWTH = (Assign, AssignPrefix6, Create, Attach)
RELEASE = (Unassign, Remove)


def blocks_asked(step: Assign | Create) -> int:
    """The blocks that a subnet must have free. An ENI's own address is one more single."""
    return step.count + (isinstance(step, Create) and not step.prefixes)


def label(kind: type[Step]) -> str:
    """A step's name in metrics and in JSON. Programs rely on it, so it never changes."""
    return {Describe: "Look", SetDeleteOnTermination: "Bind"}.get(kind, kind.__name__)
