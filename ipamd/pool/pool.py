"""A node's pools as one state machine: told of pods, time and EC2's replies, it says what is next.

Whoever drives it carries out each step that `next_steps` returns, and reports how it went.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from ipaddress import IPv6Network

from ipamd.errors import SHORTAGES, THROTTLED, Ec2Error
from ipamd.model import (
    NODE_POOL,
    V4_EGRESS,
    V6_EGRESS,
    Address,
    Attachment,
    Block,
    Confirmed,
    Eni,
    Limits,
    Ownership,
    Pod,
    PoolSpec,
    Subnet,
    is_prefix,
)
from ipamd.pool.address_table import AddressTable, fullest_first
from ipamd.pool.backoff import Backoff, Failure, Topic, topic
from ipamd.pool.eni_states import LEAVING, EniState, Event
from ipamd.pool.inventory import SETTLE_SECONDS, Inventory
from ipamd.pool.resync import Resync
from ipamd.pool.scheduler import Scheduler
from ipamd.pool.steps import (
    Assign,
    AssignPrefix6,
    Attach,
    Create,
    Describe,
    Reclaim,
    Remove,
    SetDeleteOnTermination,
    Step,
    Unassign,
    blocks_asked,
)
from ipamd.pool.targets import Targets
from ipamd.pool.view import Holdings, Trouble, View

NEVER = float("inf")
UNSENT = "Unsent"  # the code for a step that was given up before its call
# Refusals that say nothing against our picture of the node.
_NO_NEWS = (*SHORTAGES, UNSENT, THROTTLED, "UnauthorizedOperation")

Reply = frozenset[Block] | IPv6Network | Eni | Attachment | list[Eni] | None


class Pool(Holdings):
    def __init__(
        self,
        specs: Mapping[str, PoolSpec],
        limits: Limits,
        targets: Targets,
        table: AddressTable,
        confirmed: Confirmed,
        now: float,
    ) -> None:
        super().__init__(dict(specs), limits, targets, table, Inventory(confirmed), Backoff())
        self.wake_at = NEVER
        self._scheduler = Scheduler(self)
        self._doubt = Resync(now, confirmed.unsettled)
        # With this gist, and until that time, there was nothing to do.
        self._idle_for: object = None
        self._idle_until = now
        # Withdrawn blocks that EC2 may be unassigning. They are never used again.
        self._must_unassign = set(confirmed.withdrawn)
        for eni_id in confirmed.leaving:
            self.states.apply(eni_id, Event.REMOVE_UNCERTAIN, now)
        self._restock(now)

    @property
    def in_doubt(self) -> bool:
        return self._doubt.since is not None

    @property
    def at_rest(self) -> bool:
        """It has what it wants, as far as `next_steps` has been asked."""
        failing = self.backoff.refusals or self.backoff.shortages
        unsettled = self.running or self.in_doubt or self.states.unlinked_since()
        return NODE_POOL in self.specs and not (failing or unsettled)

    def configure(self, name: str, state: PoolSpec | Trouble | None, now: float) -> None:
        """A pool in trouble neither serves nor changes. The ENIs of one that is gone go back."""
        self._idle_for = None
        if isinstance(state, Trouble):
            self.troubles[name] = state
        else:
            self.troubles.pop(name, None)
        if isinstance(state, PoolSpec):
            self.specs[name] = state
        else:
            self.specs.pop(name, None)
        if any(entry.pool != self.pool_of(entry.eni) for entry in self.table.entries.values()):
            self._restock(now)

    def arrive(self, name: str, now: float) -> None:
        self._scheduler.arrivals[name].note(now)

    def pick(self, name: str = NODE_POOL, pod: Pod | None = None) -> tuple[Address, ...] | None:
        """All the addresses that a pod needs, or None. A sticky pod is named, to get its own."""
        if (spec := self.specs.get(name)) is None:
            return None
        table, state_of, ready = self.table, self.states.of, EniState.READY
        entries = [e for id, e in table.entries.items() if e.pool == name and state_of(id) is ready]
        kept = [a for a in table.kept_for(pod) if table.entry_of(a) in entries] if pod else []
        picked: list[Address | None] = []
        for family in spec.families:
            if own := [address for address in kept if address.version == family]:
                picked.append(own[0])
            elif family == 4:
                picked.append(fullest_first(entries, self.targets.prefixes))
            else:
                prefixes = [prefix for entry in entries for prefix in entry.eni.prefixes6]
                picked.append(table.next_in(min(prefixes)) if prefixes else None)
        if self.targets.egress:
            picked.append(table.next_in(V4_EGRESS if self.targets.egress == 4 else V6_EGRESS))
        addresses = tuple(address for address in picked if address is not None)
        return addresses if len(addresses) == len(picked) else None

    def confirmed(self) -> Confirmed:
        changing = any(not isinstance(step, Describe) for step in self.running)
        return self.inventory.confirmed(self.states.leaving(), changing or bool(self._doubt.looks))

    def set_linked(self, eni_ids: Iterable[str], now: float) -> None:
        """Says which ENIs are up and wired on the node."""
        linked = set(eni_ids)
        for eni_id in self.states:
            event = Event.LINK_UP if eni_id in linked else Event.LINK_DOWN
            if self.states.apply(eni_id, event, now):
                self._idle_for = None

    def suspect(self, at: float) -> None:
        """Something hints that EC2 differs from our picture, so look at that time."""
        self._doubt.suspect(at)
        self._idle_for = None

    def next_steps(
        self, now: float, wanted: Mapping[str, int] | None = None, last_waiter: float | None = None
    ) -> list[Step]:
        """Begins the steps that are due, and sets `wake_at`.

        `wanted` counts, by pool, the pods that need an address, and `last_waiter` is when the
        newest of those that wait in an ADD arrived. What a step releases is withdrawn here.
        """
        if last_waiter is None and self.backoff.refusals and self.pick() is None:
            last_waiter = -NEVER  # the next pod would wait, and a new node is not even ready
        begun = []
        # Most ADDs and DELs change nothing that a plan turns on.
        gist = None if wanted or self.running else self._scheduler.gist(now)
        if gist is None or gist != self._idle_for or now >= self._idle_until:
            self.backoff.forget(now)
            barred = self.backoff.barred(now, last_waiter)
            for step in self._due(now, wanted or {}, last_waiter, barred):
                if topic(step) not in barred:
                    self._begin(step, now)
                    begun.append(step)
            times = [*self._doubt.looks, *self._scheduler.times(), *self.backoff.times(last_waiter)]
            self._idle_until = min([time for time in times if time > now], default=NEVER)
            self._idle_for = None if begun else gist
        self.wake_at = min(self._idle_until, self._scheduler.demand_fades(now))
        return begun

    def succeeded(self, step: Step, reply: Reply, now: float) -> None:
        began = self.running.pop(step)
        self.backoff.refusals.pop(topic(step), None)
        inventory = self.inventory
        if isinstance(step, Assign | Create) and step.count:
            key = self.subnet_of(step).id, step.prefixes
            if (shortage := self.backoff.shortages.get(key)) and shortage.most < step.count:
                del self.backoff.shortages[key]
        match step, reply:
            case Describe() as look, list(described):
                self._observe(look, described, began, now)
            case Assign(eni_id) | Reclaim(eni_id), frozenset(blocks):
                inventory.assigned(eni_id, blocks, now)
            case AssignPrefix6(eni_id), IPv6Network() as prefix:
                inventory.assigned6(eni_id, prefix, now)
            case Unassign(eni_id, blocks), _:
                inventory.released(eni_id, blocks, now)
                self._must_unassign -= blocks
            case Create(), Eni() as eni:
                inventory.created(eni, now)
                self.states.apply(eni.id, Event.CREATE_SUCCEEDED, now)
            case Attach(eni_id), Attachment() as attachment:
                inventory.attached(eni_id, attachment, now)
            case SetDeleteOnTermination(eni_id), _ if (eni := inventory.enis[eni_id]).attachment:
                inventory.attached(
                    eni_id, replace(eni.attachment, deleted_on_termination=True), now
                )
            case Remove(eni_id), _:
                inventory.deleted(eni_id, now)
            case _:
                raise TypeError(f"{reply!r} is no reply to {step}")
        self._restock(now)

    def failed(
        self, step: Step, error: Ec2Error, now: float, jitter: float, subnet_free: int | None = None
    ) -> None:
        """After a shortage, `subnet_free` is the subnet's count of free addresses, if known."""
        del self.running[step]
        if isinstance(step, Assign | Create) and error.code in SHORTAGES:
            asked = blocks_asked(step)
            most = (
                asked // 2 if step.prefixes or subnet_free is None else min(subnet_free, asked - 1)
            )
            self.backoff.short(self.subnet_of(step).id, step.prefixes, most, error, now, jitter)
            if step.count:
                return
        self.backoff.refused(step, error, now, jitter)
        if isinstance(step, Describe):
            self._doubt.throttled(jitter)
            self.suspect(now)
            return
        unexpected = error.uncertain or error.code not in _NO_NEWS
        if unexpected:
            self._doubt.arise(now, thorough=isinstance(step, Create | Attach | Remove))
        if error.uncertain:
            self.suspect(now + SETTLE_SECONDS)
        if isinstance(step, Attach) and not error.transient:
            self.states.apply(step.eni_id, Event.ATTACH_REFUSED, now)
        elif isinstance(step, Reclaim) and not error.transient and is_prefix(step.block):
            # Part of the prefix has gone elsewhere. Its addresses may still be had one by one.
            self.former_blocks = {a: b for a, b in self.former_blocks.items() if b != step.block}
        elif isinstance(step, Remove):
            event = Event.REMOVE_UNCERTAIN if unexpected else Event.REMOVE_REFUSED
            self.states.apply(step.eni_id, event, now)
        elif isinstance(step, Unassign) and unexpected:
            self._must_unassign |= step.blocks
        elif isinstance(step, Unassign):  # EC2 certainly still holds them, so pods may have them
            self.inventory.withdrawn -= step.blocks - self._must_unassign
        self._restock(now)

    def retests(self, step: Assign | Create) -> Failure | None:
        """The shortage of single addresses that says that this step will fail, if there is one."""
        shortage = self.backoff.shortages.get((self.subnet_of(step).id, False))
        return (
            shortage
            if shortage and not step.prefixes and blocks_asked(step) > shortage.most
            else None
        )

    def subnet_of(self, step: Assign | Create) -> Subnet:
        return step.subnet if isinstance(step, Create) else self.inventory.enis[step.eni_id].subnet

    def _due(
        self,
        now: float,
        wanted: Mapping[str, int],
        last_waiter: float | None,
        barred: Mapping[Topic, Failure],
    ) -> Iterator[Step]:
        # A pod's address may be on an ENI that only a thorough look would find.
        sparing = self.backoff.throttles((Describe, None)) and not self.table.stranded
        look = self._doubt.due(now, sparing)
        if look and not any(isinstance(step, Describe) for step in self.running):
            yield look
        if self.targets.changes_ec2 and not self.in_doubt:
            view = View(self, now, barred, self.backoff.ceilings(now, last_waiter))
            yield from self._scheduler.due(view, wanted, now)

    def _begin(self, step: Step, now: float) -> None:
        self.running[step] = now
        self._scheduler.begun(step, now)
        if isinstance(step, Describe):
            self._doubt.looking(now)
        elif isinstance(step, Unassign):
            self.inventory.withdrawn |= step.blocks
            self._restock(now)
        elif isinstance(step, Remove):
            self.states.apply(step.eni_id, Event.REMOVE_BEGAN, now)
            self._restock(now)

    def _observe(self, look: Describe, described: list[Eni], asked: float, now: float) -> None:
        known = self.inventory.enis
        attached = {eni.id for eni in self.managed()}
        loose = {eni.id for eni in self.detached()}
        self.former_subnets |= {p: eni.subnet for eni in known.values() for p in eni.prefixes6}
        for address, sandbox in self.table.holders.items():
            if (block := self.table.block_of(address)) and is_prefix(block):
                self.former_blocks[address] = block
            # An allocation that was rebuilt from the kernel does not know its pool.
            allocation = self.table.allocations[sandbox]
            if (eni := self.table.eni_of(address)) and eni.pool != allocation.pool:
                self.table.allocations[sandbox] = replace(allocation, pool=eni.pool)
        # An ENI that a running Create has made is taken in when that Create is answered.
        creating = any(isinstance(step, Create) for step in self.running)
        seen = [
            self._with_ownership(eni)
            for eni in described
            if eni.attachment or eni.id in known or not creating
        ]
        busy = {step.eni_id for step in self.running if not isinstance(step, Describe | Create)}
        withdrawn = set(self.inventory.withdrawn)
        ignored = self.inventory.observe(seen, asked, look.thorough, busy)
        self._must_unassign |= self.inventory.withdrawn - withdrawn
        for eni_id in self.inventory.deleted_but_described():
            self.states.apply(eni_id, Event.REMOVE_UNCERTAIN, now)
        if ignored or len(seen) < len(described):
            self.suspect(now + SETTLE_SECONDS)
        left = self.inventory.enis.keys()
        self._doubt.looked(look, asked, now, bool(loose - left), bool(attached - left))

    def _with_ownership(self, eni: Eni) -> Eni:
        """A stranger's ENI is left alone, unless pods are on it or others provision for us."""
        known = self.inventory.enis.get(eni.id)
        if eni.ownership is Ownership.UNTAGGED and (
            not self.targets.changes_ec2
            or (known and known.ownership is Ownership.ADOPTED)
            or any(map(eni.holds, self.table.stranded))
        ):
            return replace(eni, ownership=Ownership.ADOPTED)
        return eni

    def _restock(self, now: float) -> None:
        inventory, self._idle_for = self.inventory, None
        for eni_id in {*self.states, *inventory.enis}:
            self.states.apply(eni_id, _found(inventory.enis.get(eni_id)), now)
        serving = [eni for eni in self.managed() if self.state_of(eni.id) not in LEAVING]
        self.table.stock(serving, inventory.withdrawn, self.pool_of)
        self._must_unassign &= inventory.withdrawn
        self.former_blocks = {
            a: b for a, b in self.former_blocks.items() if a in self.table.stranded
        }
        self.former_subnets = {
            prefix: subnet
            for prefix, subnet in self.former_subnets.items()
            if any(address in prefix for address in self.table.stranded)
        }
        self.backoff.refusals = {
            (kind, about): failure
            for (kind, about), failure in self.backoff.refusals.items()
            if not isinstance(about, str) or about in inventory.enis
        }


def _found(eni: Eni | None) -> Event:
    if eni is None:
        return Event.FOUND_GONE
    if eni.attachment is None:
        return Event.FOUND_DETACHED
    return Event.FOUND_ATTACHED if eni.is_managed else Event.FOUND_UNMANAGED
