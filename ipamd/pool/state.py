"""The data that `Pool` changes, and the queries that planning makes on it."""

from dataclasses import dataclass, field
from ipaddress import IPv6Network
from typing import NamedTuple

from ipamd.errors import Problem
from ipamd.model import (
    NODE_POOL,
    PRIMARY_PLACE,
    Address,
    Block,
    Eni,
    Limits,
    Place,
    PoolSpec,
    Subnet,
    card_of_pool,
)
from ipamd.pool.address_table import AddressTable
from ipamd.pool.backoff import Backoff, Failure
from ipamd.pool.eni_states import EniState, EniStates
from ipamd.pool.inventory import Inventory
from ipamd.pool.steps import AssignPrefix6, Attach, Create, Describe, SetDeleteOnTermination, Step
from ipamd.pool.targets import Targets


class Unavailable(NamedTuple):
    """Why a pool cannot serve pods, and when that was last confirmed."""

    problem: Problem
    at: float


@dataclass(eq=False)
class PoolState:
    specs: dict[str, PoolSpec]
    limits: Limits
    targets: Targets
    table: AddressTable
    inventory: Inventory
    backoff: Backoff
    unavailable: dict[str, Unavailable] = field(default_factory=dict)
    running: dict[Step, float] = field(default_factory=dict)  # with the time at which each began
    cordoned: bool = False  # a node that is being drained gets no more ENIs
    states: EniStates = field(default_factory=EniStates)
    former_blocks: dict[Address, Block] = field(default_factory=dict)  # of stranded addresses
    former_subnets: dict[IPv6Network, Subnet] = field(default_factory=dict)  # of stranded /80s
    # Places that EC2 says are in use although no Describe shows an ENI there, and until when.
    refused_places: dict[Place, float] = field(default_factory=dict)

    def state_of(self, eni_id: str) -> EniState:
        return self.states.of(eni_id)

    def pool_of(self, eni: Eni) -> str | None:
        if spec := self.specs.get(eni.pool):
            return eni.pool if spec.admits(eni) else None
        expected = eni.pool == NODE_POOL or (self.targets.all_cards and card_of_pool(eni.pool))
        return eni.pool if expected or eni.pool in self.unavailable else None

    def managed(self) -> list[Eni]:
        """Includes the ENIs that are being removed."""
        return [eni for eni in self.inventory.enis.values() if eni.is_managed]

    def detached(self) -> list[Eni]:
        """Our ENIs that are attached to nothing, except those that are being removed."""
        states = (EniState.CREATED, EniState.DETACHED)
        return [eni for eni in self.inventory.enis.values() if self.state_of(eni.id) in states]

    def targets_of(self, name: str) -> Targets:
        targets = self.targets
        if name != NODE_POOL:
            targets = targets.for_other_card() if card_of_pool(name) else targets.for_named_pool()
        return targets if 4 in self.specs[name].families else targets.without_ipv4()

    def create_refusals(self, name: str) -> dict[str, Failure]:
        """By subnet ID, the lasting refusals to create an ENI with the pool's current spec."""
        spec, refusals = self.specs[name], self.backoff.refusals
        found = {s.id: refusals.get((Create, (name, s.id, spec.groups))) for s in spec.subnets}
        return {
            id: failure for id, failure in found.items() if failure and not failure.error.transient
        }

    def create_refused(self, name: str, now: float) -> Failure | None:
        """A refusal, if EC2 refuses the pool an ENI in every subnet. A free place cannot help."""
        active = [each for each in self.create_refusals(name).values() if each.due(None) > now]
        return active[0] if active and len(active) == len(self.specs[name].subnets) else None

    def busy(self) -> set[str]:
        """The ENIs whose blocks or attachment a running step changes."""
        idle = (Describe, Create, SetDeleteOnTermination, AssignPrefix6)
        return {step.eni_id for step in self.running if not isinstance(step, idle)}

    def on_card(self, card: int) -> list[Eni]:
        """The ENIs that count towards the card's limit, whoever owns them."""
        enis = self.inventory.enis.values()
        return [eni for eni in enis if eni.attachment and eni.place.card == card]

    def cards(self) -> list[int]:
        """The network cards that have a pool. One with only efa-only ENIs is for MPI or NCCL."""
        if not self.targets.all_cards:
            return [0]
        known = {*range(len(self.limits.other_cards) + 1), *(e.place.card for e in self.managed())}
        return [c for c in sorted(known) if {eni.kind for eni in self.on_card(c)} != {"efa-only"}]

    def eni_limit(self, card: int) -> int:
        """It leaves out the place that is kept for a trunk."""
        wants_trunk = self.targets.trunk and self.limits.trunk and card == 0
        kept = wants_trunk and not any(eni.is_trunk for eni in self.on_card(0))
        return self.targets.eni_limit(self.limits, card) - kept

    def places_in_use(self, card: int) -> set[Place]:
        """Device 0 is always in use, also where the primary ENI is another and it is not listed."""
        return {eni.place for eni in self.on_card(card)} | (set() if card else {PRIMARY_PLACE})

    def free_places(self, card: int) -> tuple[Place, ...]:
        taken = self.places_in_use(card)
        claimed = (step.place for step in self.running if isinstance(step, Create | Attach))
        taken |= {place for place in claimed if place.card == card}
        # EC2 limits the number of ENIs, not their device indexes.
        devices = range(self.limits.enis_on(card) + len(self.refused_places))
        places = (Place(card, device) for device in devices)
        free = [place for place in places if not (place in taken or place in self.refused_places)]
        return tuple(free[: max(self.eni_limit(card) - len(taken), 0)])
