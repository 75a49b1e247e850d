"""Decides the next EC2 steps for one pool, from what it holds and what its pods need.

The daemon, the property tests and every simulation share this one function.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from ipaddress import IPv6Network
from typing import NamedTuple

from ipamd import model
from ipamd.model import Block, Eni, Limits, Place, PoolSpec, Subnet, block_size
from ipamd.pool.steps import Assign, AssignPrefix6, Attach, Create, Reclaim, Remove, Step, Unassign
from ipamd.pool.targets import Counts, Demand, Sizing, Targets, by_demand, headroom, shortfall

# An ENI that is created while pods wait gets this many addresses for each of them. That costs no
# more calls, and more pods usually follow.
_BURST_FACTOR = 4


class EniView(NamedTuple):
    """An attached ENI that serves pods, or will as soon as its link is up."""

    eni: Eni
    taken: int  # addresses that are used or cooling
    singles: tuple[Block, ...]  # free
    prefixes: tuple[Block, ...]  # wholly free
    fragments: int  # free addresses in its other prefixes
    room: int  # slots that are empty or being emptied, less those being filled
    busy: bool  # EC2 is changing its blocks
    unassign_refused: bool = False
    pinned: bool = False  # pods have IPv6 addresses on it, or another call on it is running
    throttled: bool = False  # assigns are throttled, so a Create is worth trying

    @property
    def is_idle(self) -> bool:
        """Whether it could be removed now."""
        return self.eni.is_removable and not (self.taken or self.pinned or self.busy)


@dataclass(frozen=True)
class PoolView:
    """One pool's share of the node."""

    name: str
    spec: PoolSpec
    attached: tuple[EniView, ...] = ()
    places: tuple[Place, ...] = ()  # where more ENIs can be attached
    may_attach: bool = True
    detached: tuple[Eni, ...] = ()
    cooling: int = 0  # addresses that will be spare when their cooldown ends
    pending: int = 0  # addresses that running steps will add
    pending_room: int = 0  # empty slots of ENIs that are being created or attached
    growing: bool = False  # addresses or ENIs are being added
    pending6: bool = False  # a /80 is being assigned
    stranded: tuple[Block, ...] = ()  # what pods use, and no attached ENI holds
    stranded6: Mapping[IPv6Network, Subnet] = field(default_factory=dict)  # each with its subnet
    lost: frozenset[Block | IPv6Network] = frozenset()  # stranded, and EC2 refused a Reclaim
    # The most blocks worth asking for, by subnet ID and by whether they are prefixes.
    ceilings: Mapping[tuple[str, bool], int] = field(default_factory=dict)
    refusing: frozenset[str] = frozenset()  # subnets where EC2 last refused this pool an ENI
    lacks_prefixes: bool = False  # the subnet has no free /28, so single addresses are used
    can_refill: bool = True  # nothing suggests that EC2 would refuse more addresses


class Plan(NamedTuple):
    now: list[Step]
    # These run only if the surplus lasts.
    release: list[Step]
    # Pods want more than the pool's ENIs can hold, and there is no place for another.
    needs_place: bool = False


def plan(pool: PoolView, demand: Demand, limits: Limits, targets: Targets) -> Plan:
    if not targets.changes_ec2:
        return Plan([], [])
    draft = _Draft(pool, limits, targets)
    draft.reclaim()
    draft.drop_wrong_kind()
    wanted = demand.wanted
    demand = demand if 4 in pool.spec.families else Demand()
    needs_place = not draft.places and draft.available_without_new_eni() < demand.wanted
    short = shortfall(draft.counts(), demand, limits, targets)
    draft.grow(short, demand)
    needs_prefix6 = 6 in pool.spec.families and (wanted or model.is_default_pool(pool.name))
    if not draft.reclaim_prefix6() and needs_prefix6:
        needs_place |= not draft.ensure_prefix6()
    quiet = not (draft.steps or pool.growing or wanted or short > 0)
    release = list(draft.shrink(demand)) if quiet else []
    # While EC2 refuses to attach, a detached ENI is kept for the next try.
    unneeded = [Remove(eni.id) for eni in draft.detached if pool.may_attach or not pool.places]
    needs_place = needs_place and pool.may_attach and draft.subnet_for_eni() is not None
    return Plan(draft.steps + unneeded, release, needs_place)


def release_unused(attached: list[EniView]) -> Iterator[Step]:
    """For ENIs that no longer match any pool: releases all that their pods do not use."""
    for v in attached:
        if v.busy:
            continue
        if v.is_idle:
            yield Remove(v.eni.id)
        elif (v.singles or v.prefixes) and not v.unassign_refused:
            yield Unassign(v.eni.id, frozenset(v.singles + v.prefixes))


class _Draft:
    """A plan being built. It tracks the slots and places that its steps have not yet taken."""

    def __init__(self, pool: PoolView, limits: Limits, targets: Targets) -> None:
        self.pool, self.limits, self.targets = pool, limits, targets
        self.steps: list[Step] = []
        # ENIs are filled in this order, and emptied in the reverse order.
        self.attached = sorted(
            pool.attached, key=lambda v: (not v.eni.is_primary, -v.taken, v.eni.place)
        )
        self.room = {v.eni.id: v.room for v in self.attached}
        self.busy = {v.eni.id for v in self.attached if v.busy}
        self.places = list(pool.places) if pool.may_attach else []
        self.detached = list(pool.detached)
        self.pending, self.pending_room = pool.pending, pool.pending_room
        self.singles_count = not targets.prefixes or pool.lacks_prefixes

    def spare_blocks(self, view: EniView) -> tuple[Block, ...]:
        singles = view.singles if self.singles_count else ()
        return singles + (view.prefixes if self.targets.prefixes else ())

    def spare(self, view: EniView) -> int:
        singles = len(view.singles) if self.singles_count else 0
        in_prefixes = len(view.prefixes) * model.PREFIX_SIZE + view.fragments
        return singles + (in_prefixes if self.targets.prefixes else 0)

    def counts(self, less: int = 0) -> Counts:
        spare = self.pending + sum(map(self.spare, self.attached)) - less
        fragments = sum(v.fragments for v in self.attached) if self.targets.prefixes else 0
        held = spare + sum(v.taken for v in self.attached)
        return Counts(held, spare, fragments, self.pool.cooling)

    def available_without_new_eni(self) -> int:
        size = block_size(self.targets.prefixes)
        room = sum(
            n
            for v in self.attached
            if (n := self.room[v.eni.id]) and self.request_for(v.eni.subnet)[2] != 0
        )
        return self.counts().spare + (room + self.pending_room) * size

    def create(self, subnet: Subnet, count: int, prefixes: bool) -> None:
        name, groups = self.pool.name, self.pool.spec.groups
        self.steps.append(Create(self.places.pop(0), count, prefixes, subnet, name, groups))

    def change(self, step: Assign | Reclaim | Unassign, slots: int) -> None:
        """An ENI gets one change at a time. If it is busy, the step waits for a later plan."""
        self.room[step.eni_id] -= slots
        if step.eni_id not in self.busy:
            self.busy.add(step.eni_id)
            self.steps.append(step)

    def attach(self, eni: Eni) -> None:
        self.detached.remove(eni)
        self.steps.append(Attach(eni.id, self.places.pop(0)))

    def reclaim(self) -> None:
        """Gets back what was taken from running pods, ahead of everything else."""
        stranded = list(self.pool.stranded)
        for eni in self.pool.detached:
            on_it = [b for b in stranded if any(b.subnet_of(block) for block in eni.blocks)]
            stranded = [block for block in stranded if block not in on_it]
            if (on_it or not eni.prefixes6.isdisjoint(self.pool.stranded6)) and self.places:
                self.attach(eni)
                self.pending += sum(b.num_addresses for b in eni.blocks)
        for block in stranded:
            near = [v for v in self.attached if v.eni.subnet.contains(block)]
            home = [subnet for subnet in self.pool.spec.subnets if subnet.contains(block)]
            if roomy := [v.eni.id for v in near if self.room[v.eni.id] > 0]:
                self.change(Reclaim(roomy[0], block), 1)
            elif block in self.pool.lost:
                pass  # EC2 would probably refuse again, so make no room for it
            elif self.pending_room > 0:
                self.pending_room -= 1
            elif self.places and home:
                self.create(home[0], 0, False)
                self.pending_room += self.limits.slots - 1
            elif idle := [v for v in near if (v.singles or v.prefixes) and not v.unassign_refused]:
                making_room = frozenset((idle[0].singles + idle[0].prefixes)[:1])
                self.change(Unassign(idle[0].eni.id, making_room), 0)

    @property
    def arriving(self) -> bool:
        return self.pool.growing or any(isinstance(s, Create | Attach) for s in self.steps)

    def reclaim_prefix6(self) -> bool:
        """Gets back a /80. Only an ENI in its subnet can hold it. True if in progress."""
        if self.pool.stranded6 and (self.arriving or self.pool.pending6):
            return True
        for prefix, home in self.pool.stranded6.items():
            if near := [v for v in self.attached if v.eni.subnet == home]:
                self.steps.append(AssignPrefix6(near[0].eni.id, prefix))
                return True
            if self.places and home in self.pool.spec.subnets and prefix not in self.pool.lost:
                self.create(home, 0, False)
                return True
        return False

    def ensure_prefix6(self) -> bool:
        """Gets a /80 for the pool if it has none. False if there is no place for an ENI."""
        arriving = self.arriving
        if self.pool.pending6 or any(v.eni.prefixes6 for v in self.attached):
            pass
        elif self.attached:
            self.steps.append(AssignPrefix6(self.attached[0].eni.id))
        elif not arriving and not self.places:
            return False
        elif not arriving and self.detached:
            self.attach(self.detached[0])
        elif not arriving and (subnet := self.subnet_for_eni()):
            self.create(subnet, 0, False)
        return True

    def subnet_for_eni(self) -> Subnet | None:
        """The emptiest subnet with room for an ENI and an address. Prefers one with a free /28."""
        ceilings = self.pool.ceilings
        roomy = [s for s in self.pool.spec.subnets if ceilings.get((s.id, False), 2) >= 2]
        whole = [s for s in roomy if self.request_for(s)[0]]
        return min(roomy, key=lambda s: (s.id in self.pool.refusing, s not in whole), default=None)

    def drop_wrong_kind(self) -> None:
        """After prefix delegation is turned on or off, releases idle blocks of the old kind."""
        for v in self.attached:
            wrong = v.prefixes if not self.targets.prefixes else ()
            wrong += () if self.singles_count else v.singles
            if wrong and not v.unassign_refused:
                self.change(Unassign(v.eni.id, frozenset(wrong)), -len(wrong))

    def request_for(self, subnet: Subnet) -> tuple[bool, int, int | None]:
        """Whether to ask a subnet for prefixes, the size of a block, and the most to ask for."""
        prefixes = self.targets.prefixes and self.pool.ceilings.get((subnet.id, True)) != 0
        return prefixes, block_size(prefixes), self.pool.ceilings.get((subnet.id, prefixes))

    def grow(self, short: int, demand: Demand) -> None:
        adaptive = self.targets.sizing is Sizing.DEMAND
        fills = adaptive and not self.targets.prefixes and short > 0
        # A new node's pods cannot ask before it has an address, so they are not in `wanted`.
        needed_now = demand.wanted > 0 or not any(v.taken for v in self.attached)
        # Under throttling, such a pool asks only for what it must, and gets all that a call can.
        urgent = fills and demand.throttled and needed_now
        urgent = urgent and sum(map(self.spare, self.attached)) <= demand.wanted
        if urgent:
            short = max(demand.wanted, 1) - self.counts().spare
        # A call that is needed anyway asks for more, so that the next one comes later or never.
        extra = headroom(demand, self.limits, self.targets)
        if urgent or (fills and demand.burst) or self.targets.sizing is Sizing.ENIS:
            extra = self.limits.slots
        added = self.assign(short, extra, urgent)
        short -= added
        if adaptive and not urgent:
            # An ENI takes three calls, so it is added only if the assigns leave the pool short.
            after = self.counts(less=-added)
            short = min(short, shortfall(after, demand, self.limits, self.targets))
        least = _BURST_FACTOR * demand.wanted if adaptive else 0
        self.add_enis(short, extra, least, growing=self.pool.growing or added > 0)

    def assign(self, short: int, extra: int, urgent: bool) -> int:
        """Asks for addresses on the attached ENIs, and returns how many."""
        added = 0
        for v in self.attached:
            if added >= short and self.targets.sizing is not Sizing.ENIS:
                break
            # EC2 throttles each action separately, so Create may work while Assign does not.
            if urgent and v.throttled and self.places:
                continue
            prefixes, size, ceiling = self.request_for(v.eni.subnet)
            count = min(self.room[v.eni.id], -(-(max(short - added, 0) + extra) // size))
            if ceiling is not None:
                count = min(count, ceiling)
            if count > 0:
                # Calls to a subnet that is running out go one at a time: each limits the next.
                if ceiling is not None and (self.pool.growing or added):
                    self.busy.add(v.eni.id)
                self.change(Assign(v.eni.id, count, prefixes), count)
                added += count * size
        return added

    def add_enis(self, short: int, extra: int, least: int, growing: bool) -> None:
        """Each new ENI gets `extra` addresses more than are short, and at least `least`."""
        if (subnet := self.subnet_for_eni()) is None:
            return
        prefixes, size, ceiling = self.request_for(subnet)
        short -= self.pending_room * size
        while short > 0 and self.places:
            if self.detached:
                self.attach(self.detached[0])
            else:
                count = min(-(-max(short + extra, least // size) // size), self.limits.slots)
                if ceiling is not None:
                    # The ENI's own address comes out of the subnet too.
                    count = 0 if growing else min(count, ceiling if prefixes else ceiling - 1)
                if count <= 0:
                    return
                self.create(subnet, count, prefixes)
                growing = True
            short -= self.limits.slots * size

    def shrink(self, demand: Demand) -> Iterator[Step]:
        surplus = -shortfall(self.counts(), demand, self.limits, self.targets)
        if surplus <= 0 and headroom(demand, self.limits, self.targets):
            return  # an idle ENI may soon be needed again
        size = block_size(self.targets.prefixes and not self.pool.lacks_prefixes)
        kept = list(self.attached)
        removed = 0
        needs_prefix6 = 6 in self.pool.spec.families and model.is_default_pool(self.pool.name)
        with_prefix6 = next((v for v in kept if v.eni.prefixes6 and needs_prefix6), None)
        for v in reversed(self.attached):
            if not v.is_idle or v is with_prefix6:
                continue
            # Remove it if its addresses are not needed, or would fit on the other ENIs.
            without = self.counts(less=removed + self.spare(v))
            refill = shortfall(without, demand, self.limits, self.targets)
            if self.targets.sizing is Sizing.DEMAND:
                # Keep a margin, or the next pod or two would need the ENI again.
                aim = by_demand(demand, self.limits, self.targets)
                refill = max(refill, aim - 1 - without.spare)
            room = sum(self.room[other.eni.id] for other in kept if other is not v)
            if refill <= (room * size if self.pool.can_refill else 0):
                kept.remove(v)
                removed += self.spare(v)
                yield Remove(v.eni.id)
        if self.targets.sizing is Sizing.ENIS:
            return
        surplus -= removed
        for v in reversed(kept):
            if v.busy or v.unassign_refused or surplus <= 0:
                continue
            blocks = []
            for block in self.spare_blocks(v):
                if block.num_addresses <= surplus:
                    blocks.append(block)
                    surplus -= block.num_addresses
            if blocks:
                yield Unassign(v.eni.id, frozenset(blocks))
