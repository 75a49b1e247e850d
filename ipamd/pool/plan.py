"""The policy: from what one pool holds and what its pods need, the next steps in EC2.

The daemon, the property tests and every simulation share this one function.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from ipaddress import IPv6Network
from typing import NamedTuple

from ipamd.model import (
    NODE_POOL,
    PREFIX_SIZE,
    Block,
    Eni,
    Limits,
    Place,
    PoolSpec,
    Subnet,
)
from ipamd.pool.steps import Assign, AssignPrefix6, Attach, Create, Reclaim, Remove, Step, Unassign
from ipamd.pool.targets import Demand, Sizing, Tally, Targets, by_demand, shortfall

# An ENI that is created while pods wait is made this many times as large as their number. That
# costs no more calls, and pods that are waiting are seldom the last of their burst.
_BURST_FACTOR = 4


class Holding(NamedTuple):
    """An attached ENI that serves pods, or will as soon as its link shows."""

    eni: Eni
    taken: int  # addresses that are used or cooling
    singles: tuple[Block, ...]  # free
    prefixes: tuple[Block, ...]  # wholly free
    scraps: int  # free addresses in its other prefixes
    room: int  # slots that are empty or being emptied, less those being filled
    busy: bool  # EC2 is changing its blocks
    keeps: bool = False  # EC2 refuses to unassign from it
    pinned: bool = False  # pods have IPv6 addresses of it, or another call is about it
    throttled: bool = False  # assigns are throttled, and creates may well not be

    @property
    def is_idle(self) -> bool:
        """Whether it could go back now."""
        return self.eni.is_removable and not (self.taken or self.pinned or self.busy)


@dataclass(frozen=True)
class Stock:
    """One pool's share of the node."""

    name: str
    spec: PoolSpec
    holdings: tuple[Holding, ...] = ()
    places: tuple[Place, ...] = ()  # where more ENIs can be attached
    may_attach: bool = True
    loose: tuple[Eni, ...] = ()  # ours, and attached to nothing
    coming: int = 0  # addresses on their way
    coming_room: int = 0  # empty slots of ENIs on their way
    growing: bool = False
    coming6: bool = False  # a /80 is on its way
    stranded: tuple[Block, ...] = ()  # what pods use, and no attached ENI holds
    stranded6: Mapping[IPv6Network, Subnet] = field(default_factory=dict)  # each with its subnet
    lost: frozenset[Block | IPv6Network] = frozenset()  # of both, what EC2 refused when last asked
    # The most blocks worth asking for, by subnet ID and by whether they are prefixes.
    ceilings: Mapping[tuple[str, bool], int] = field(default_factory=dict)
    refusing: frozenset[str] = frozenset()  # subnets where EC2 last refused this pool an ENI
    lacks_prefixes: bool = False  # single addresses stand in for prefixes
    can_refill: bool = True  # nothing suggests that EC2 would refuse more addresses


class Plan(NamedTuple):
    now: list[Step]
    # To be carried out only if the surplus lasts.
    release: list[Step]
    # Pods want more than the pool's ENIs can hold, and there is no place for another.
    starved: bool = False


def plan(stock: Stock, demand: Demand, limits: Limits, targets: Targets) -> Plan:
    if not targets.changes_ec2:
        return Plan([], [])
    draft = _Draft(stock, limits, targets)
    draft.rescue()
    draft.drop_wrong_kind()
    wanted = demand.wanted
    demand = demand if 4 in stock.spec.families else Demand()
    starved = not draft.places and draft.within_reach() < demand.wanted
    short = shortfall(draft.tally(), demand, limits, targets)
    draft.grow(short, demand)
    if not draft.rescue6() and 6 in stock.spec.families and (wanted or stock.name == NODE_POOL):
        starved |= not draft.anchor()
    quiet = not (draft.steps or stock.growing or wanted or short > 0)
    release = list(draft.shrink(demand)) if quiet else []
    # While EC2 refuses to attach, a loose ENI is kept for the next try.
    unneeded = [Remove(eni.id) for eni in draft.loose if stock.may_attach or not stock.places]
    starved = starved and stock.may_attach and draft.subnet_for_eni() is not None
    return Plan(draft.steps + unneeded, release, starved)


def retire(holdings: list[Holding]) -> Iterator[Step]:
    """For ENIs that suit no pool any longer: all that their pods do not use goes back."""
    for h in holdings:
        if h.busy:
            continue
        if h.is_idle:
            yield Remove(h.eni.id)
        elif (h.singles or h.prefixes) and not h.keeps:
            yield Unassign(h.eni.id, frozenset(h.singles + h.prefixes))


class _Draft:
    """A plan in the making, with what is left of the node's room as steps claim it."""

    def __init__(self, stock: Stock, limits: Limits, targets: Targets) -> None:
        self.stock, self.limits, self.targets = stock, limits, targets
        self.steps: list[Step] = []
        # In the order in which they fill; they empty in the opposite one.
        self.holdings = sorted(
            stock.holdings, key=lambda h: (not h.eni.is_primary, -h.taken, h.eni.place)
        )
        self.room = {h.eni.id: h.room for h in self.holdings}
        self.busy = {h.eni.id for h in self.holdings if h.busy}
        self.places = list(stock.places) if stock.may_attach else []
        self.loose = list(stock.loose)
        self.coming, self.coming_room = stock.coming, stock.coming_room
        self.singles_count = not targets.prefixes or stock.lacks_prefixes

    def spare_blocks(self, holding: Holding) -> tuple[Block, ...]:
        singles = holding.singles if self.singles_count else ()
        return singles + (holding.prefixes if self.targets.prefixes else ())

    def spare(self, holding: Holding) -> int:
        singles = len(holding.singles) if self.singles_count else 0
        in_prefixes = len(holding.prefixes) * PREFIX_SIZE + holding.scraps
        return singles + (in_prefixes if self.targets.prefixes else 0)

    def tally(self, less: int = 0) -> Tally:
        spare = self.coming + sum(map(self.spare, self.holdings)) - less
        scraps = sum(h.scraps for h in self.holdings) if self.targets.prefixes else 0
        return Tally(spare + sum(h.taken for h in self.holdings), spare, scraps)

    def within_reach(self) -> int:
        """The addresses that pods could get without another ENI."""
        size = PREFIX_SIZE if self.targets.prefixes else 1
        room = sum(
            n
            for h in self.holdings
            if (n := self.room[h.eni.id]) and self.offer(h.eni.subnet)[2] != 0
        )
        return self.tally().spare + (room + self.coming_room) * size

    def create(self, subnet: Subnet, count: int, prefixes: bool) -> None:
        name, groups = self.stock.name, self.stock.spec.groups
        self.steps.append(Create(self.places.pop(0), count, prefixes, subnet, name, groups))

    def change(self, step: Assign | Reclaim | Unassign, slots: int) -> None:
        """One change at a time for each ENI. A busy one's room is claimed for the next plan."""
        self.room[step.eni_id] -= slots
        if step.eni_id not in self.busy:
            self.busy.add(step.eni_id)
            self.steps.append(step)

    def attach(self, eni: Eni) -> None:
        self.loose.remove(eni)
        self.steps.append(Attach(eni.id, self.places.pop(0)))

    def rescue(self) -> None:
        """Gets back what was taken from running pods, ahead of everything else."""
        stranded = list(self.stock.stranded)
        for eni in self.stock.loose:
            on_it = [b for b in stranded if any(b.subnet_of(block) for block in eni.blocks)]
            stranded = [block for block in stranded if block not in on_it]
            if (on_it or not eni.prefixes6.isdisjoint(self.stock.stranded6)) and self.places:
                self.attach(eni)
                self.coming += sum(b.num_addresses for b in eni.blocks)
        for block in stranded:
            near = [h for h in self.holdings if block.subnet_of(h.eni.subnet.cidr)]
            home = [subnet for subnet in self.stock.spec.subnets if block.subnet_of(subnet.cidr)]
            if roomy := [h.eni.id for h in near if self.room[h.eni.id] > 0]:
                self.change(Reclaim(roomy[0], block), 1)
            elif block in self.stock.lost:
                pass  # not worth making room for, time after time
            elif self.coming_room > 0:
                self.coming_room -= 1
            elif self.places and home:
                self.create(home[0], 0, False)
                self.coming_room += self.limits.slots - 1
            elif idle := [h for h in near if (h.singles or h.prefixes) and not h.keeps]:
                making_room = frozenset((idle[0].singles + idle[0].prefixes)[:1])
                self.change(Unassign(idle[0].eni.id, making_room), 0)

    @property
    def arriving(self) -> bool:
        return self.stock.growing or any(isinstance(s, Create | Attach) for s in self.steps)

    def rescue6(self) -> bool:
        """Gets back a /80, which only an ENI in its own subnet can hold. True if it is in hand."""
        if self.stock.stranded6 and (self.arriving or self.stock.coming6):
            return True
        for prefix, home in self.stock.stranded6.items():
            if near := [h for h in self.holdings if h.eni.subnet == home]:
                self.steps.append(AssignPrefix6(near[0].eni.id, prefix))
                return True
            if self.places and home in self.stock.spec.subnets and prefix not in self.stock.lost:
                self.create(home, 0, False)
                return True
        return False

    def anchor(self) -> bool:
        """Sees that one of the pool's ENIs has a /80. False if there is no place for an ENI."""
        arriving = self.arriving
        if self.stock.coming6 or any(h.eni.prefixes6 for h in self.holdings):
            pass
        elif self.holdings:
            self.steps.append(AssignPrefix6(self.holdings[0].eni.id))
        elif not arriving and not self.places:
            return False
        elif not arriving and self.loose:
            self.attach(self.loose[0])
        elif not arriving and (subnet := self.subnet_for_eni()):
            self.create(subnet, 0, False)
        return True

    def subnet_for_eni(self) -> Subnet | None:
        """The emptiest that has room for an ENI and an address; with a prefix, if any has one."""
        ceilings = self.stock.ceilings
        roomy = [s for s in self.stock.spec.subnets if ceilings.get((s.id, False), 2) >= 2]
        whole = [s for s in roomy if self.offer(s)[0]]
        return min(roomy, key=lambda s: (s.id in self.stock.refusing, s not in whole), default=None)

    def drop_wrong_kind(self) -> None:
        """After prefix delegation is turned on or off, idle blocks make way for the other kind."""
        for h in self.holdings:
            wrong = h.prefixes if not self.targets.prefixes else ()
            wrong += () if self.singles_count else h.singles
            if wrong and not h.keeps:
                self.change(Unassign(h.eni.id, frozenset(wrong)), -len(wrong))

    def offer(self, subnet: Subnet) -> tuple[bool, int, int | None]:
        """Whether to ask a subnet for prefixes, the size of a block, and the most to ask for."""
        prefixes = self.targets.prefixes and self.stock.ceilings.get((subnet.id, True)) != 0
        return (
            prefixes,
            PREFIX_SIZE if prefixes else 1,
            self.stock.ceilings.get((subnet.id, prefixes)),
        )

    def grow(self, short: int, demand: Demand) -> None:
        adaptive = self.targets.sizing is Sizing.DEMAND
        # A call that is hard to come by, for pods that cannot do without, gets all that it can.
        pressed = adaptive and demand.congested and not self.targets.prefixes and short > 0
        pressed = pressed and sum(map(self.spare, self.holdings)) <= demand.wanted
        whole = pressed or self.targets.sizing is Sizing.ENIS
        if pressed:
            short = max(demand.wanted, 1) - self.tally().spare
        # Calls to a subnet that is running out go one at a time, each learning from the last.
        in_turn = self.stock.growing
        for h in self.holdings:
            # Each action has a rate of its own, so a new ENI may be had when an assign cannot.
            if pressed and (short <= 0 or (h.throttled and self.places)):
                continue
            prefixes, size, ceiling = self.offer(h.eni.subnet)
            count = self.room[h.eni.id] if whole else min(self.room[h.eni.id], -(-short // size))
            if ceiling is not None:
                count = min(count, ceiling)
            if count > 0:
                if ceiling is not None and in_turn:
                    self.busy.add(h.eni.id)
                self.change(Assign(h.eni.id, count, prefixes), count)
                short -= count * size
                in_turn = True

        if (subnet := self.subnet_for_eni()) is None:
            return
        prefixes, size, ceiling = self.offer(subnet)
        short -= self.coming_room * size
        while short > 0 and self.places:
            if self.loose:
                self.attach(self.loose[0])
            else:
                extra = _BURST_FACTOR * demand.wanted if adaptive else 0
                count = self.limits.slots if whole else -(-max(short, extra // size) // size)
                count = min(count, self.limits.slots)
                if ceiling is not None:
                    # The ENI's own address comes out of the subnet too.
                    count = 0 if in_turn else min(count, ceiling if prefixes else ceiling - 1)
                if count <= 0:
                    return
                self.create(subnet, count, prefixes)
                in_turn = True
            short -= self.limits.slots * size

    def shrink(self, demand: Demand) -> Iterator[Step]:
        surplus = -shortfall(self.tally(), demand, self.limits, self.targets)
        size = PREFIX_SIZE if self.targets.prefixes and not self.stock.lacks_prefixes else 1
        kept = list(self.holdings)
        removed = 0
        needs_prefix6 = 6 in self.stock.spec.families and self.stock.name == NODE_POOL
        anchor = next((h for h in kept if h.eni.prefixes6 and needs_prefix6), None)
        for h in reversed(self.holdings):
            if not h.is_idle or h is anchor:
                continue
            # It goes if the node can do without its addresses, or they fit on the other ENIs.
            without = self.tally(less=removed + self.spare(h))
            refill = shortfall(without, demand, self.limits, self.targets)
            if self.targets.sizing is Sizing.DEMAND:
                # Or the next pod or two would have the ENI attached again.
                aim = by_demand(demand, self.limits, self.targets)
                refill = max(refill, aim - 1 - without.spare)
            room = sum(self.room[other.eni.id] for other in kept if other is not h)
            if refill <= (room * size if self.stock.can_refill else 0):
                kept.remove(h)
                removed += self.spare(h)
                yield Remove(h.eni.id)
        if self.targets.sizing is Sizing.ENIS:
            return
        surplus -= removed
        for h in reversed(kept):
            blocks = []
            for block in () if h.busy or h.keeps or surplus <= 0 else self.spare_blocks(h):
                if block.num_addresses <= surplus:
                    blocks.append(block)
                    surplus -= block.num_addresses
            if blocks:
                yield Unassign(h.eni.id, frozenset(blocks))
