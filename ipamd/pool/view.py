"""What the node holds and has under way, and each pool's share of that as the plan sees it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv4Network, IPv6Network
from typing import NamedTuple

from ipamd.errors import Problem
from ipamd.model import (
    NODE_POOL,
    PREFIX_SIZE,
    Address,
    Block,
    Eni,
    Limits,
    Place,
    PoolSpec,
    Subnet,
)
from ipamd.pool.address_table import AddressTable, EniAddresses
from ipamd.pool.backoff import Backoff, Failure, Topic
from ipamd.pool.eni_states import EniState, EniStates
from ipamd.pool.inventory import Inventory
from ipamd.pool.plan import Holding, Stock
from ipamd.pool.steps import (
    Assign,
    AssignPrefix6,
    Attach,
    Create,
    Describe,
    Reclaim,
    SetDeleteOnTermination,
    Step,
    Unassign,
)
from ipamd.pool.targets import Targets

# An ENI whose link has not shown by then stops counting as spare.
LINK_LATE_SECONDS = 10.0


class Trouble(NamedTuple):
    """Why a pool cannot serve, and when that was last known to be so."""

    problem: Problem
    at: float


@dataclass(eq=False)
class Holdings:
    """The state that `Pool` changes and that a `View` reads."""

    specs: dict[str, PoolSpec]
    limits: Limits
    targets: Targets
    table: AddressTable
    inventory: Inventory
    backoff: Backoff
    troubles: dict[str, Trouble] = field(default_factory=dict)
    running: dict[Step, float] = field(default_factory=dict)  # with the time at which each began
    cordoned: bool = False  # a node that is being drained gets no more ENIs
    states: EniStates = field(default_factory=EniStates)
    former_blocks: dict[Address, Block] = field(default_factory=dict)  # of stranded addresses
    former_subnets: dict[IPv6Network, Subnet] = field(default_factory=dict)  # of stranded /80s

    def state_of(self, eni_id: str) -> EniState:
        return self.states.of(eni_id)

    def pool_of(self, eni: Eni) -> str | None:
        if spec := self.specs.get(eni.pool):
            return eni.pool if spec.admits(eni) else None
        return eni.pool if eni.pool == NODE_POOL or eni.pool in self.troubles else None

    def managed(self) -> list[Eni]:
        """The attached ENIs that we wire, those that are leaving too."""
        return [eni for eni in self.inventory.enis.values() if eni.is_managed]

    def detached(self) -> list[Eni]:
        """Our ENIs that are attached to nothing, except those that are being removed."""
        states = (EniState.CREATED, EniState.DETACHED)
        return [eni for eni in self.inventory.enis.values() if self.state_of(eni.id) in states]

    def targets_of(self, name: str) -> Targets:
        targets = self.targets if name == NODE_POOL else self.targets.for_named_pool()
        return targets if 4 in self.specs[name].families else targets.without_ipv4()

    def create_refusals(self, name: str) -> dict[str, Failure]:
        """By subnet ID, the lasting refusals to create an ENI for the pool as it now is."""
        spec, refusals = self.specs[name], self.backoff.refusals
        found = {s.id: refusals.get((Create, (name, s.id, spec.groups))) for s in spec.subnets}
        return {
            id: failure for id, failure in found.items() if failure and not failure.error.transient
        }

    def futile(self, name: str, now: float) -> Failure | None:
        """Why taking another pool's ENI would be in vain: EC2 would not make this one its own."""
        standing = [s for s in self.create_refusals(name).values() if s.due(None) > now]
        return standing[0] if standing and len(standing) == len(self.specs[name].subnets) else None

    def busy(self) -> set[str]:
        idle = (Describe, Create, SetDeleteOnTermination, AssignPrefix6)
        return {step.eni_id for step in self.running if not isinstance(step, idle)}

    def on_first_card(self) -> list[Eni]:
        """The ENIs that count towards the instance's limit, whoever owns them."""
        enis = self.inventory.enis.values()
        return [eni for eni in enis if eni.attachment and eni.place.card == 0]

    def free_places(self) -> tuple[Place, ...]:
        taken = {eni.place for eni in self.on_first_card()}
        taken |= {step.place for step in self.running if isinstance(step, Create | Attach)}
        places = (Place(card=0, device=device) for device in range(1, self.limits.enis))
        free = [place for place in places if place not in taken]
        return tuple(free[: max(self.targets.eni_limit(self.limits) - len(taken), 0)])


class View:
    def __init__(
        self,
        node: Holdings,
        now: float,
        barred: Mapping[Topic, Failure],
        ceilings: Mapping[tuple[str, bool], int],
    ) -> None:
        self._node, self._now, self._ceilings = node, now, ceilings
        self._lasting = {key for key, failure in barred.items() if not failure.error.transient}
        self._barred = barred

    def stock(self, name: str) -> Stock:
        node, enis, slots = self._node, self._node.inventory.enis, self._node.limits.slots
        spec, holdings = node.specs[name], self.holdings(name)
        arriving = [eni for eni in self._arriving() if node.pool_of(eni) == name]
        creates = [s for s in node.running if isinstance(s, Create) and s.pool == name]
        changes = [
            step
            for step in node.running
            if isinstance(step, Assign | AssignPrefix6) and enis[step.eni_id].pool == name
        ]
        ordered: list[Assign | Create] = [step for step in changes if isinstance(step, Assign)]
        ordered += creates
        subnets = {s.id for s in spec.subnets} | {h.eni.subnet.id for h in holdings}
        shortages = {key: s for key, s in node.backoff.shortages.items() if key[0] in subnets}
        stranded, stranded6 = self._stranded(name, arriving)
        unclaimed = len({eni.id for eni in self._arriving()} - node.busy())
        missing: list[Block | IPv6Network] = [*stranded, *stranded6]
        lost = {
            b
            for b in missing
            if (s := node.backoff.refusals.get((Reclaim, b))) and not s.error.transient
        }
        closed = node.cordoned and not (stranded or stranded6)
        # One ENI may stand in for another whose link is late. If it is late too, more would be.
        late = len(self._late_links())
        return Stock(
            name=name,
            spec=spec,
            holdings=tuple(holdings),
            places=() if closed else node.free_places()[unclaimed:],
            may_attach=(Attach, None) not in self._lasting and late < 2,
            loose=tuple(self.loose(name)),
            coming=sum(step.count * (PREFIX_SIZE if step.prefixes else 1) for step in ordered)
            + sum(block.num_addresses for eni in arriving for block in eni.blocks),
            coming_room=sum(slots - step.count for step in creates)
            + sum(slots - len(eni.blocks) for eni in arriving),
            growing=bool(creates or changes or arriving),
            coming6=any(isinstance(step, AssignPrefix6) for step in changes),
            stranded=stranded,
            lost=frozenset(lost),
            stranded6={prefix: self._home6(prefix, spec, holdings) for prefix in stranded6},
            ceilings=self._ceilings,
            refusing=frozenset(node.create_refusals(name)),
            lacks_prefixes=any(prefixes and not s.most for (_, prefixes), s in shortages.items()),
            can_refill=all(prefixes for _, prefixes in shortages)
            and not any(kind is Assign for kind, _ in node.backoff.refusals),
        )

    def holdings(self, name: str | None) -> list[Holding]:
        late, busy = self._late_links(), self._node.busy()
        return [
            self._holding(entry, entry.eni.id in busy)
            for entry in self._node.table.entries_of(name)
            if entry.eni.id not in late
        ]

    def others(self, name: str) -> list[Holding]:
        """Every other pool's ENIs; first of all those that are in none."""
        names = {entry.pool for entry in self._node.table.entries.values()} - {name, None}
        return [h for other in (None, *sorted(names, key=str)) for h in self.holdings(other)]

    def loose(self, name: str | None) -> list[Eni]:
        node, arriving = self._node, self._arriving()
        return [e for e in node.detached() if node.pool_of(e) == name and e not in arriving]

    def _arriving(self) -> list[Eni]:
        node, busy = self._node, self._node.busy()
        return [
            e for e in node.detached() if e.id in busy or node.state_of(e.id) is EniState.CREATED
        ]

    def _late_links(self) -> set[str]:
        unlinked = self._node.states.unlinked_since()
        return {id for id, since in unlinked.items() if since + LINK_LATE_SECONDS <= self._now}

    def _holding(self, entry: EniAddresses, busy: bool) -> Holding:
        node, eni = self._node, entry.eni
        withdrawn = len(eni.blocks & node.inventory.withdrawn)
        filling = sum(
            step.count if isinstance(step, Assign) else 1
            for step in node.running
            if isinstance(step, Assign | Reclaim) and step.eni_id == eni.id
        )
        side_calls = any(
            isinstance(s, SetDeleteOnTermination | AssignPrefix6) and s.eni_id == eni.id
            for s in node.running
        )
        keeps = (Unassign, eni.id) in self._lasting
        stuck = (Assign, eni.id) in self._lasting or (keeps and withdrawn)
        whole = entry.whole_prefixes()
        return Holding(
            eni=eni,
            taken=entry.used + entry.cooling,
            singles=tuple(entry.singles.values()),
            prefixes=whole,
            scraps=entry.free - len(entry.singles) - len(whole) * PREFIX_SIZE,
            room=0 if stuck else max(node.limits.slots - len(eni.blocks) + withdrawn - filling, 0),
            busy=busy or bool(withdrawn),
            keeps=keeps,
            throttled=(Assign, eni.id) in self._barred
            and node.backoff.favours_create(eni.id, self._now),
            pinned=bool(entry.used6)
            or side_calls
            or any(address in prefix for prefix in eni.prefixes6 for address in node.table.kept),
        )

    def _home6(self, prefix: IPv6Network, spec: PoolSpec, holdings: list[Holding]) -> Subnet:
        """A daemon that never saw the prefix on an ENI tries each subnet in turn."""
        if known := self._node.former_subnets.get(prefix):
            return known
        block = prefix.supernet(new_prefix=64)
        for eni in self._node.inventory.enis.values():
            if any(other.subnet_of(block) for other in eni.prefixes6):
                return eni.subnet
        subnets = list(dict.fromkeys(h.eni.subnet for h in holdings)) or spec.subnets
        refusal = self._node.backoff.refusals.get((Reclaim, prefix))
        return subnets[(refusal.failures if refusal else 0) % len(subnets)]

    def _stranded(
        self, name: str, arriving: list[Eni]
    ) -> tuple[tuple[Block, ...], tuple[IPv6Network, ...]]:
        """What to reclaim for the pool's pods, that is not on its way back or lost for now."""
        node, table = self._node, self._node.table
        if not table.stranded:
            return (), ()
        underway: list[IPv4Network | IPv6Network] = [
            *(step.block for step in node.running if isinstance(step, Reclaim)),
            *(block for eni in arriving for block in eni.blocks),
            *(prefix for eni in arriving for prefix in eni.prefixes6),
        ]
        # An ENI that was marked as not ours under its pods still carries their traffic.
        attached = [eni for eni in node.inventory.enis.values() if eni.attachment]
        blocks, prefixes6 = set(), set()
        for address in table.stranded:
            if table.allocations[table.holders[address]].pool != name:
                continue
            if any(address in block for block in underway) or any(
                e.holds(address) for e in attached
            ):
                continue
            if isinstance(address, IPv4Address):
                blocks.add(node.former_blocks.get(address) or IPv4Network(address))
            else:
                prefixes6.add(IPv6Network((address, 80), strict=False))
        return (
            tuple(sorted(b for b in blocks if (Reclaim, b) not in self._lasting)),
            tuple(sorted(p for p in prefixes6 if (Reclaim, p) not in self._lasting)),
        )
