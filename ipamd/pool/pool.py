"""The state machine for all pools of a node. Its inputs are pods, time, links and EC2's replies.

The caller runs each step that `next_steps` returns, and then calls `succeeded` or `failed`.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from ipaddress import IPv6Network

from ipamd import model
from ipamd.errors import DENIED, DEVICE_IN_USE, SHORTAGES, THROTTLED, Ec2Error
from ipamd.model import NODE_POOL, Address, Attachment, Block, Confirmed, Eni, PoolSpec, Subnet
from ipamd.pool.address_table import AddressTable, fullest_first
from ipamd.pool.backoff import Backoff, BackoffKey, Failure, backoff_key
from ipamd.pool.eni_states import LEAVING, EniState, Event
from ipamd.pool.inventory import SETTLE_SECONDS, Inventory
from ipamd.pool.resync import Resync
from ipamd.pool.scheduler import Scheduler
from ipamd.pool.state import PoolState, Unavailable
from ipamd.pool.steps import (
    RELEASE,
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
from ipamd.pool.view import NodeView

NEVER = float("inf")
UNSENT = "Unsent"  # the error code of a step that failed before it called EC2
# These errors do not suggest that the inventory is wrong, so they need no resync.
_EXPECTED_ERRORS = (*SHORTAGES, UNSENT, THROTTLED, DENIED)
# If a request for prefixes keeps failing with one of these, single addresses may still work.
_MAY_MEAN_NO_PREFIXES = (
    "InvalidParameterCombination",
    "InvalidParameterValue",
    "UnsupportedOperation",
)
_REFUSED_PLACE_SECONDS = 300.0
_MOST_REFUSED_PLACES = 4
_RETEST_EVERY = 16

Reply = frozenset[Block] | IPv6Network | Eni | Attachment | list[Eni] | None


class Pool(PoolState):
    def __init__(
        self,
        specs: Mapping[str, PoolSpec],
        limits: model.Limits,
        targets: Targets,
        table: AddressTable,
        confirmed: Confirmed,
        now: float,
    ) -> None:
        super().__init__(dict(specs), limits, targets, table, Inventory(confirmed), Backoff())
        self.wake_at = NEVER
        self._scheduler = Scheduler(self)
        self._resync = Resync(now, confirmed.in_flight)
        # The last plan was empty. Skip planning until its inputs change or this time passes.
        self._idle_inputs: object = None
        self._idle_until = now
        # Withdrawn blocks that EC2 may be unassigning. They are never used again.
        self._must_unassign = set(confirmed.withdrawn)
        for eni_id in confirmed.leaving:
            self.states.apply(eni_id, Event.REMOVE_UNCERTAIN, now)
        self._refresh(now)

    @property
    def needs_resync(self) -> bool:
        return self._resync.required_since is not None

    @property
    def at_rest(self) -> bool:
        """Whether the last `next_steps` left nothing running, failing or waiting for a link."""
        failing = self.backoff.refusals or self.backoff.shortages
        changing = self.running or self.needs_resync or self.states.unlinked_since()
        return NODE_POOL in self.specs and not (failing or changing)

    def configure(self, name: str, state: PoolSpec | Unavailable | None, now: float) -> None:
        """An unavailable pool keeps its ENIs but serves no pod. None releases the pool's ENIs."""
        self._idle_inputs = None
        self._declare(name, state)
        self._declare_cards()
        if any(entry.pool != self.pool_of(entry.eni) for entry in self.table.entries.values()):
            self._refresh(now)

    def arrive(self, name: str, now: float) -> None:
        self._scheduler.activity[name].arrive(now)

    def refuse(self, name: str) -> None:
        self._scheduler.activity[name].refuse()

    def depart(self, name: str, now: float) -> None:
        self._scheduler.activity[name].depart(now)

    def pick(
        self, name: str = NODE_POOL, pod: model.Pod | None = None
    ) -> tuple[Address, ...] | None:
        """All the addresses that a pod needs, or None. Pass `pod` for a sticky pod."""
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
        if self.targets.egress and not model.card_of_pool(name):
            picked.append(self.pick_egress())
        addresses = tuple(address for address in picked if address is not None)
        return addresses if len(addresses) == len(picked) else None

    def pick_egress(self) -> Address | None:
        return self.table.next_in(model.V4_EGRESS if self.targets.egress == 4 else model.V6_EGRESS)

    def confirmed(self) -> Confirmed:
        in_flight = self._resync.scheduled or any(not isinstance(s, Describe) for s in self.running)
        return self.inventory.confirmed(self.states.leaving(), bool(in_flight))

    def set_linked(self, eni_ids: Iterable[str], now: float) -> None:
        """Reports all ENIs whose links are up and configured on the node."""
        linked = set(eni_ids)
        for eni_id in self.states:
            event = Event.LINK_UP if eni_id in linked else Event.LINK_DOWN
            if self.states.apply(eni_id, event, now):
                self._idle_inputs = None

    def resync_at(self, at: float) -> None:
        """Schedules a Describe, because EC2 may differ from the inventory."""
        self._resync.schedule(at)
        self._idle_inputs = None

    def next_steps(
        self, now: float, wanted: Mapping[str, int] | None = None, last_waiter: float | None = None
    ) -> list[Step]:
        """Begins the steps that are due, and sets `wake_at`.

        `wanted` counts, by pool, the pods that need an address, and `last_waiter` is when the
        newest waiting ADD arrived. From here on, no pod gets what a returned step releases.
        """
        if last_waiter is None and self.backoff.refusals and self._is_urgent(bool(wanted)):
            last_waiter = -NEVER  # retry as if a pod waited
        begun = []
        # Most ADDs and DELs change nothing that a plan depends on.
        inputs = None if wanted or self.running else self._scheduler.plan_inputs(now)
        if inputs is None or inputs != self._idle_inputs or now >= self._idle_until:
            self.backoff.forget(now)
            self.refused_places = {p: end for p, end in self.refused_places.items() if end > now}
            in_backoff = self.backoff.in_backoff(now, last_waiter)
            for step in self._due(now, wanted or {}, last_waiter, in_backoff):
                if backoff_key(step) not in in_backoff:
                    self._begin(step, now)
                    begun.append(step)
            times = [*self._resync.scheduled, *self._scheduler.times()]
            times += self.backoff.times(last_waiter)
            self._idle_until = min([time for time in times if time > now], default=NEVER)
            self._idle_inputs = None if begun else inputs
        self.wake_at = min(self._idle_until, self._scheduler.demand_ends(now))
        return begun

    def succeeded(self, step: Step, reply: Reply, now: float) -> None:
        began = self.running.pop(step)
        self.backoff.refusals.pop(backoff_key(step), None)
        inventory = self.inventory
        if isinstance(step, Assign | Create) and step.count:
            key = self.subnet_of(step).id, step.prefixes
            if (shortage := self.backoff.shortages.get(key)) and shortage.most < step.count:
                del self.backoff.shortages[key]
        match step, reply:
            case Describe() as describe, list(described):
                self._observe(describe, described, began, now)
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
                attachment = replace(eni.attachment, deleted_on_termination=True)
                inventory.attached(eni_id, attachment, now)
            case Remove(eni_id), _:
                inventory.deleted(eni_id, now)
            case _:
                raise TypeError(f"{reply!r} is no reply to {step}")
        self._refresh(now)

    def judged(self, step: Step, error: Ec2Error) -> Ec2Error:
        """The error as it counts after this step's earlier failures. It may now be lasting."""
        earlier = [self.backoff.refusals.get(backoff_key(step))]
        if isinstance(step, Assign | Create) and step.prefixes:
            earlier.append(self.backoff.shortages.get((self.subnet_of(step).id, True)))
        same = [each for each in earlier if each and each.error.code == error.code]
        if any(not each.error.transient for each in same):
            return error.repeated(NEVER)
        return error.repeated(1 + max((each.repeats for each in same), default=0))

    def is_shortage(self, step: Step, error: Ec2Error) -> bool:
        """Whether the remedy is to ask for less, or for single addresses instead of prefixes."""
        return isinstance(step, Assign | Create) and (
            error.code in SHORTAGES
            or (step.prefixes and not error.transient and error.code in _MAY_MEAN_NO_PREFIXES)
        )

    def failed(
        self, step: Step, error: Ec2Error, now: float, jitter: float, subnet_free: int | None = None
    ) -> None:
        """After a shortage, `subnet_free` is the subnet's count of free addresses, if known."""
        del self.running[step]
        error = self.judged(step, error)
        if isinstance(step, Assign | Create) and self.is_shortage(step, error):
            asked = blocks_asked(step)
            most = asked // 2
            if error.code not in SHORTAGES:
                most = 0
                self.backoff.refusals.pop(backoff_key(step), None)
            elif not step.prefixes and subnet_free is not None and subnet_free < asked:
                most = subnet_free  # a larger count includes addresses in CIDR reservations
            self.backoff.ran_out(self.subnet_of(step).id, step.prefixes, most, error, now, jitter)
            if step.count:
                return
        self.backoff.refused(step, error, now, jitter)
        if isinstance(step, RELEASE) and error.code == THROTTLED:
            self._scheduler.release_throttled(step, now)
        if isinstance(step, Describe):
            self._resync.failed(jitter)
            self.resync_at(now)
            return
        unexpected = error.uncertain or error.code not in _EXPECTED_ERRORS
        if unexpected:
            self._resync.require(now, with_detached=isinstance(step, Create | Attach | Remove))
        if error.uncertain:
            self.resync_at(now + SETTLE_SECONDS)
        may_skip = len(self.refused_places) < _MOST_REFUSED_PLACES
        if isinstance(step, Attach) and error.code == DEVICE_IN_USE and may_skip:
            self.refused_places[step.place] = now + _REFUSED_PLACE_SECONDS
        if isinstance(step, Attach) and not error.transient:
            self.states.apply(step.eni_id, Event.ATTACH_REFUSED, now)
        elif isinstance(step, Reclaim) and not error.transient and model.is_prefix(step.block):
            # Somebody else has part of the prefix. Try to reclaim its addresses one by one.
            self.former_blocks = {a: b for a, b in self.former_blocks.items() if b != step.block}
        elif isinstance(step, Remove):
            event = Event.REMOVE_UNCERTAIN if unexpected else Event.REMOVE_REFUSED
            self.states.apply(step.eni_id, event, now)
        elif isinstance(step, Unassign) and unexpected:
            self._must_unassign |= step.blocks
        elif isinstance(step, Unassign):  # EC2 certainly still holds them, so pods may have them
            self.inventory.withdrawn -= step.blocks - self._must_unassign
        self._refresh(now)

    def known_shortage(self, step: Assign | Create) -> Failure | None:
        """An earlier shortage of single addresses that is likely to fail this step too."""
        shortage = self.backoff.shortages.get((self.subnet_of(step).id, False))
        if not shortage or step.prefixes or blocks_asked(step) <= shortage.most:
            return None
        # Make the call now and then, in case the subnet's count leaves out addresses we can have.
        return shortage if shortage.failures % _RETEST_EVERY else None

    def set_groups(self, eni_id: str, groups: frozenset[str], now: float) -> None:
        """Reports that EC2 has confirmed a change of an ENI's security groups."""
        if eni_id in self.inventory.enis:
            self.inventory.regrouped(eni_id, groups, now)
            self._refresh(now)

    def subnet_of(self, step: Assign | Create) -> Subnet:
        return step.subnet if isinstance(step, Create) else self.inventory.enis[step.eni_id].subnet

    def _is_urgent(self, pods_expected: bool) -> bool:
        """Whether pods need EC2 although no ADD waits. A new node gets no ADD until it is ready."""
        table = self.table
        is_new = not (table.allocations and table.entries)
        return bool(table.stranded) or ((pods_expected or is_new) and self.pick() is None)

    def _declare(self, name: str, state: PoolSpec | Unavailable | None) -> None:
        if isinstance(state, Unavailable):
            self.unavailable[name] = state
        else:
            self.unavailable.pop(name, None)
        if isinstance(state, PoolSpec):
            self.specs[name] = state
        else:
            self.specs.pop(name, None)

    def _declare_cards(self) -> None:
        """The pool of each further card has the subnets and groups of the node's own pool."""
        if not self.targets.all_cards:
            return
        for name in filter(model.card_of_pool, [*self.specs, *self.unavailable]):
            self._declare(name, None)
        own = self.specs.get(NODE_POOL) or self.unavailable.get(NODE_POOL)
        for card in self.cards()[1:]:
            self._declare(model.pool_of_card(card), own)

    def _due(
        self,
        now: float,
        wanted: Mapping[str, int],
        last_waiter: float | None,
        in_backoff: Mapping[BackoffKey, Failure],
    ) -> Iterator[Step]:
        # A pod's address may be on a detached ENI, which takes a second call to find.
        one_call = self.backoff.throttles((Describe, None)) and not self.table.stranded
        describe = self._resync.due(now, one_call)
        if describe and not any(isinstance(step, Describe) for step in self.running):
            yield describe
        if self.targets.changes_ec2 and not self.needs_resync:
            view = NodeView(self, now, in_backoff, self.backoff.ceilings(now, last_waiter))
            yield from self._scheduler.due(view, wanted, now)

    def _begin(self, step: Step, now: float) -> None:
        self.running[step] = now
        self._scheduler.begun(step, now)
        if isinstance(step, Describe):
            self._resync.began(now)
        elif isinstance(step, Unassign):
            self.inventory.withdrawn |= step.blocks
            self._refresh(now)
        elif isinstance(step, Remove):
            self.states.apply(step.eni_id, Event.REMOVE_BEGAN, now)
            self._refresh(now)

    def _observe(self, describe: Describe, described: list[Eni], asked: float, now: float) -> None:
        known = self.inventory.enis
        attached = {eni.id for eni in self.managed()}
        detached = {eni.id for eni in self.detached()}
        self.former_subnets |= {p: eni.subnet for eni in known.values() for p in eni.prefixes6}
        for address, sandbox in self.table.holders.items():
            if (block := self.table.block_of(address)) and model.is_prefix(block):
                self.former_blocks[address] = block
            # An allocation that was rebuilt from the kernel does not know its pool.
            allocation = self.table.allocations[sandbox]
            if (eni := self.table.eni_of(address)) and eni.pool != allocation.pool:
                self.table.allocations[sandbox] = replace(allocation, pool=eni.pool)
        # An ENI from a running Create enters the inventory with the reply to that Create.
        creating = any(isinstance(step, Create) for step in self.running)
        seen = [
            self._with_ownership(eni)
            for eni in described
            if eni.attachment or eni.id in known or not creating
        ]
        busy = {step.eni_id for step in self.running if not isinstance(step, Describe | Create)}
        withdrawn = set(self.inventory.withdrawn)
        ignored = self.inventory.observe(seen, asked, describe.with_detached, busy)
        self._must_unassign |= self.inventory.withdrawn - withdrawn
        for eni_id in self.inventory.deleted_but_described():
            self.states.apply(eni_id, Event.REMOVE_UNCERTAIN, now)
        if ignored or len(seen) < len(described):
            self.resync_at(now + SETTLE_SECONDS)
        left = self.inventory.enis.keys()
        self._resync.succeeded(describe, asked, now, bool(detached - left), bool(attached - left))

    def _with_ownership(self, eni: Eni) -> Eni:
        """Adopts an untagged ENI if the settings say so, or if pods use it."""
        known, knows_subnet = self.inventory.enis.get(eni.id), eni.subnet.capacity > 0
        # An ENI of a further card was left alone only because ENABLE_MULTI_NIC was off.
        before = known.ownership if known and not model.card_of_pool(eni.pool) else None
        if eni.ownership is model.Ownership.UNTAGGED and (
            not self.targets.changes_ec2
            or (self.targets.takes_untagged(before) and knows_subnet)
            or (known and known.ownership is model.Ownership.ADOPTED)
            or any(map(eni.holds, self.table.stranded))
        ):
            return replace(eni, ownership=model.Ownership.ADOPTED)
        return eni

    def _refresh(self, now: float) -> None:
        """Updates all that is derived from the inventory."""
        inventory, self._idle_inputs = self.inventory, None
        for eni_id in {*self.states, *inventory.enis}:
            self.states.apply(eni_id, _found(inventory.enis.get(eni_id)), now)
        self._declare_cards()
        serving = [eni for eni in self.managed() if self.state_of(eni.id) not in LEAVING]
        self.table.update(serving, inventory.withdrawn, self.pool_of)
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
