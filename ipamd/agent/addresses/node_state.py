"""The one owner of the node's addresses and ENIs, in memory and in the database.

Other parts read with the queries and change with the commands. Each command updates the pool and
the database together, and then publishes an event.
"""

import asyncio
import logging
import random
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from ipaddress import IPv4Network
from types import MappingProxyType

from ipamd import metrics
from ipamd.agent.addresses import events
from ipamd.agent.addresses.summary import Summary, summarize
from ipamd.agent.wakeup import Wakeup, now
from ipamd.config import Settings
from ipamd.errors import AddressClaimed, Ec2Error, NoAddress, StoreError
from ipamd.model import (
    NODE_POOL,
    Address,
    Allocation,
    Eni,
    Instance,
    Pod,
    PoolSpec,
    Sandbox,
    Subnet,
)
from ipamd.pool import shortage
from ipamd.pool.backoff import Failure, backoff_key
from ipamd.pool.eni_states import LEAVING, EniState
from ipamd.pool.pool import Pool, Reply
from ipamd.pool.state import Unavailable
from ipamd.pool.steps import Assign, AssignPrefix6, Attach, Create, Describe, Reclaim, Remove, Step
from ipamd.pool.targets import Targets, check_prefixes
from ipamd.store.database import Database, NodeRecord

log = logging.getLogger(__name__)

_STORE_RETRY_SECONDS = 2.0
# Longer than the kubelet takes to repeat an ADD.
_CLAIMED_SECONDS = 30.0


class NodeState:
    def __init__(self, pool: Pool, database: Database, record: NodeRecord) -> None:
        self.events = events.Events()
        # Read-only views, which stay current.
        self.allocations = MappingProxyType(pool.table.allocations)
        self.cooling = MappingProxyType(pool.table.cooling)  # with the end of each cooldown
        self.unavailable = MappingProxyType(pool.unavailable)  # by the pool's name
        self._pool, self._table, self._database = pool, pool.table, database
        self._record = record
        self._saved: NodeRecord | None = None
        self._is_storing = False  # a daemon that is refused at start must change nothing stored
        self._is_stale = False  # the database missed a change, because its folder was full
        self._became_stale = Wakeup()

    # Queries

    @property
    def instance(self) -> Instance:
        return self._record.instance

    @property
    def overrides(self) -> Mapping[str, str]:
        """The settings in force that come from the Node's labels and annotations."""
        return self._record.overrides

    @property
    def former_sysctls(self) -> Mapping[str, str]:
        """The host's values, from before we changed them."""
        return self._record.former_sysctls

    @property
    def targets(self) -> Targets:
        return self._pool.targets

    @property
    def running_steps(self) -> Collection[Step]:
        return self._pool.running.keys()

    @property
    def needs_resync(self) -> bool:
        """EC2 has yet to confirm what the node holds."""
        return self._pool.needs_resync

    async def until_ready(self) -> None:
        """Until a pod can get an address or has had one, or the pool wants no spare address."""
        changed = self.events.wakeup(events.Event)
        await asyncio.sleep(0)  # lets the reconciler begin its first steps
        while not (self.pick() or self.allocations or self.cooling or self._pool.at_rest):
            await changed.wait()

    def attached_enis(self) -> list[Eni]:
        return [eni for eni in self._pool.inventory.enis.values() if eni.attachment]

    def staying_enis(self) -> list[Eni]:
        """The attached ENIs that we manage, except those that are being removed."""
        return [e for e in self._pool.managed() if self._pool.state_of(e.id) not in LEAVING]

    def primary_groups(self) -> frozenset[str]:
        """The primary ENI's security groups, as EC2 has confirmed them. Empty if not known."""
        return next((eni.groups for eni in self.attached_enis() if eni.is_primary), frozenset())

    def ready_enis(self) -> list[Eni]:
        """Those whose addresses new pods can get."""
        return [e for e in self.attached_enis() if self._pool.state_of(e.id) is EniState.READY]

    def trunk(self) -> Eni | None:
        return next((eni for eni in self.attached_enis() if eni.is_trunk), None)

    def has_room_for_trunk(self) -> bool:
        return len(self._pool.places_in_use(0)) < self._pool.limits.enis

    def cards(self) -> list[int]:
        """The network cards that have a pool."""
        return self._pool.cards()

    def holder_of(self, address: Address) -> Allocation | None:
        sandbox = self._table.holders.get(address)
        return self.allocations[sandbox] if sandbox else None

    def on_other_cards(self, sandbox: Sandbox) -> list[Allocation]:
        """The further interfaces that came with this one, in their order."""
        if sandbox != sandbox.at_position(0):
            return []
        same = (each for each in self.allocations if each.container_id == sandbox.container_id)
        extras = sorted((each.position, each) for each in same if each.position)
        return [self.allocations[each] for _, each in extras]

    def eni(self, eni_id: str) -> Eni:
        return self._pool.inventory.enis[eni_id]

    def eni_of(self, address: Address) -> Eni | None:
        return self._table.eni_of(address)

    def link_state_of(self, eni_id: str) -> EniState:
        """It ignores a removal in progress, since an ENI keeps its link until it is detached."""
        return self._pool.states.ignoring_removal(eni_id)

    def spec(self, pool: str) -> PoolSpec | None:
        return self._pool.specs.get(pool)

    def pick(self, pool: str = NODE_POOL, sticky: Pod | None = None) -> tuple[Address, ...] | None:
        """The addresses that the next pod would get."""
        return self._pool.pick(pool, sticky)

    def pick_egress(self) -> Address | None:
        return self._pool.pick_egress() if self.targets.egress else None

    def kept_for(self, pod: Pod) -> list[Address]:
        return self._table.kept_for(pod)

    def pods_with_addresses(self) -> set[Pod | None]:
        return {*self._table.pods, *self._table.kept.values()}

    def past_cooldown(self) -> list[Address]:
        return self._table.cooled_down(now())

    def next_cooldown_end(self) -> float:
        return self._table.next_cooldown_end()

    def why_waiting_fails(
        self, pool: str, ahead: int, arrived: float, deadline: float
    ) -> NoAddress | None:
        """None if a pod with `ahead` others before it may get an address before the deadline."""
        instance_type = self.instance.type
        return shortage.reason_to_fail(
            self._pool, instance_type, ahead, arrived, deadline, now(), pool
        )

    def why_wait_ran_out(self, pool: str, arrived: float, seconds: float) -> NoAddress:
        return shortage.timeout_error(self._pool, seconds, arrived, pool)

    def subnet_of(self, step: Assign | Create) -> Subnet:
        return self._pool.subnet_of(step)

    def known_shortage(self, step: Assign | Create) -> Failure | None:
        """An earlier shortage of single addresses that would make this step fail too."""
        return self._pool.known_shortage(step)

    def judged(self, step: Step, error: Ec2Error) -> Ec2Error:
        """An error that may pass counts as lasting once it keeps coming."""
        return self._pool.judged(step, error)

    def is_shortage(self, step: Step, error: Ec2Error) -> bool:
        return self._pool.is_shortage(step, error)

    def last_failure(self, step: Step, error: Ec2Error) -> Failure | None:
        if isinstance(step, Assign | Create) and self.is_shortage(step, error):
            return self._pool.backoff.shortages.get((self.subnet_of(step).id, step.prefixes))
        return self._pool.backoff.refusals.get(backoff_key(step))

    def lasting_error(self) -> Ec2Error | None:
        """The latest refusal that needs an operator, among the steps that are still being tried."""
        lasting = [
            failure
            for (kind, _), failure in self._pool.backoff.refusals.items()
            if not failure.error.transient and kind is not Reclaim and failure.due(None) + 1 > now()
        ]
        return max(lasting, key=lambda failure: failure.at).error if lasting else None

    def summary(self) -> Summary:
        return summarize(self._pool)

    # Commands for sandboxes

    def note_arrival(self, pool: str) -> None:
        self._pool.arrive(pool, now())

    def note_departure(self, pool: str) -> None:
        self._pool.depart(pool, now())

    def note_refusal(self, pool: str) -> None:
        self._pool.refuse(pool)

    @contextmanager
    def allocate(self, allocation: Allocation) -> Iterator[None]:
        """Stores the allocation, or raises StoreError. If the block raises, it is undone."""
        reserved = {a: self.cooling[a] for a in allocation.addresses if a in self._table.kept}
        self._database.put(allocation)
        self._table.hold(allocation)
        try:
            self.events.publish(events.AllocationChanged(allocation))
            yield
        except AddressClaimed:
            # The addresses are not kept for a sticky pod, so that its next ADD gets others.
            self._free(allocation, max(self.targets.cooldown, _CLAIMED_SECONDS), None)
            raise
        except BaseException:
            # No packet has used the addresses, so they need no cooldown.
            self._free(allocation, 0, max(reserved.values(), default=None))
            self.end_cooldown([a for a in allocation.addresses if a not in reserved])
            raise

    def amend(self, allocation: Allocation) -> None:
        """For the same sandbox and addresses."""
        self._table.amend(allocation)
        self._try_to_store(lambda: self._database.put(allocation))
        self.events.publish(events.AllocationChanged(allocation))

    def release(self, allocation: Allocation) -> None:
        keep_until = now() + allocation.sticky_seconds if allocation.sticky_seconds else None
        self._free(allocation, self.targets.cooldown, keep_until)

    def end_cooldown(self, addresses: list[Address]) -> None:
        self._table.end_cooldown(addresses)
        self._try_to_store(lambda: self._database.end_cooldown(addresses))
        self.events.publish(events.PoolChanged())

    # Commands for EC2's side

    def begin_steps(
        self, wanted: Mapping[str, int], last_arrival: float | None
    ) -> tuple[list[Step], float]:
        """Returns the steps to carry out now, and the time by which to call this again."""
        return self._pool.next_steps(now(), wanted, last_arrival), self._pool.wake_at

    def step_succeeded(self, step: Step, reply: Reply) -> None:
        table = self._table
        stranded = set(table.stranded)
        in_use = {eni_id for eni_id, entry in table.entries.items() if entry.used or entry.used6}
        self._pool.succeeded(step, reply, now())
        metrics.ENIS_TAKEN.inc(len(in_use - table.entries.keys()))
        for address in sorted(table.stranded - stranded, key=str):
            metrics.ADDRESSES_TAKEN.inc()
            pod = table.allocations[table.holders[address]]
            log.warning("%s, which %s uses, was taken off this node from outside", address, pod)
        if (groups := self.primary_groups()) and groups != set(self.instance.security_groups):
            instance = replace(self.instance, security_groups=tuple(sorted(groups)))
            self._record = replace(self._record, instance=instance)
        changes_enis = isinstance(step, Describe | Attach | AssignPrefix6 | Remove)
        moved = changes_enis or stranded != table.stranded
        self._changed(events.EnisChanged() if moved else events.PoolChanged())

    def step_failed(self, step: Step, error: Ec2Error, subnet_free: int | None = None) -> None:
        self._pool.failed(step, error, now(), random.random(), subnet_free)
        self._changed(events.PoolChanged())

    def set_groups(self, eni_id: str, groups: frozenset[str]) -> None:
        """For a change of security groups that EC2 has confirmed."""
        self._pool.set_groups(eni_id, groups, now())
        self._changed(events.PoolChanged())

    def request_resync(self) -> None:
        """For a sign that EC2 differs from what we know."""
        self._pool.resync_at(now())
        self.events.publish(events.PoolChanged())

    def configure_pool(self, name: str, state: PoolSpec | Unavailable | None) -> None:
        self._pool.configure(name, state, now())
        self._changed(events.PoolChanged())

    def set_targets(self, settings: Settings, overrides: dict[str, str]) -> None:
        """Raises SettingsError, and changes nothing, if the instance type cannot meet them."""
        check_prefixes(settings, self.instance.type, self._pool.limits)
        self._pool.targets = Targets.of(settings)
        self._record = replace(self._record, overrides=overrides)
        self._changed(events.PoolChanged())

    def set_cordoned(self, cordoned: bool) -> None:
        if cordoned != self._pool.cordoned:
            log.info("the node is %s", "cordoned: no more ENIs" if cordoned else "uncordoned")
            self._pool.cordoned = cordoned
            self.events.publish(events.PoolChanged())

    def add_vpc_cidrs(self, cidrs: set[IPv4Network]) -> None:
        known = {*self.instance.vpc_cidrs, *cidrs}
        widest = tuple(sorted(c for c in known if not any(map(c.subnet_of, known - {c}))))
        self._record = replace(self._record, instance=replace(self.instance, vpc_cidrs=widest))
        self._changed(events.VpcChanged())

    def set_peered_cidrs(self, cidrs: tuple[IPv4Network, ...]) -> None:
        self._record = replace(self._record, instance=replace(self.instance, peered_cidrs=cidrs))
        self._changed(events.VpcChanged())

    # Commands for the kernel's side

    def set_links_up(self, eni_ids: set[str]) -> None:
        """Names every ENI whose link is up and has its routes."""
        before = {e.id for e in self.attached_enis() if self.link_state_of(e.id) is EniState.READY}
        self._pool.set_linked(eni_ids, now())
        for eni_id in sorted(eni_ids - before):
            self.events.publish(events.EniReady(eni_id))
        if before - eni_ids:
            self.events.publish(events.PoolChanged())

    def set_former_sysctls(self, values: dict[str, str]) -> None:
        if values != self.former_sysctls:
            self._record = replace(self._record, former_sysctls=values)
            self._try_to_store(self.store_enis)

    # The database

    def store_enis(self) -> None:
        """Stores what EC2 has confirmed, and what is being released. Raises StoreError."""
        record = replace(self._record, confirmed=self._pool.confirmed(), spec=self.spec(NODE_POOL))
        if record != self._saved:
            self._database.put_node(record)
            self._saved = record

    def store_all(self) -> None:
        """Call this once at start. Until then, commands change nothing in the database."""
        self._is_storing = True
        self._try_to_store(self._rewrite)

    async def retry_storing(self) -> None:
        """Brings the database up to date once its folder has room again."""
        while True:
            while self._is_stale:
                await asyncio.sleep(_STORE_RETRY_SECONDS)
                with suppress(StoreError):
                    self._rewrite()
            await self._became_stale.wait()

    def _rewrite(self) -> None:
        self._database.rewrite(self.allocations.values(), self.cooling, self._table.kept)
        self.store_enis()
        self._is_stale = False

    def _free(self, allocation: Allocation, cooldown: float, keep_until: float | None) -> None:
        table = self._table
        # A pod has one reservation, so an earlier one ends. That is stored too.
        earlier = table.kept_for(allocation.pod) if keep_until and allocation.pod else []
        table.release(allocation.sandbox, now() + cooldown, keep_until)
        cooling = {address: table.cooling[address] for address in (*earlier, *allocation.addresses)}
        self._try_to_store(lambda: self._database.drop(allocation.address, cooling, table.kept))
        self.events.publish(events.AddressesFreed(allocation))

    def _changed(self, event: events.Event) -> None:
        if self._is_storing:
            self._try_to_store(self.store_enis)
        self.events.publish(event)

    def _try_to_store(self, write: Callable[[], None]) -> None:
        """For changes that must work even when the folder is full. A restart can rebuild them."""
        try:
            write()
        except StoreError as error:
            metrics.ERRORS.labels("store").inc()
            log.log(logging.DEBUG if self._is_stale else logging.ERROR, "%s", error)
            self._is_stale = True
            self._became_stale.notify()
