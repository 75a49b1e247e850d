"""The pool together with its durable copy: changes go through here, so that the two agree."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace
from ipaddress import IPv4Network

from ipamd import metrics
from ipamd.agent.wakeup import Wakeup, now
from ipamd.config import Settings
from ipamd.errors import StoreError
from ipamd.model import NODE_POOL, Address, Allocation, Instance
from ipamd.pool.pool import Pool
from ipamd.pool.targets import Targets, check_prefixes
from ipamd.store.database import Database, NodeRecord

log = logging.getLogger(__name__)


class NodeState:
    def __init__(self, pool: Pool, database: Database, instance: Instance) -> None:
        self.pool = pool
        self.table = pool.table
        self.instance = instance
        self.overrides: dict[str, str] = {}  # the Node's settings that are in force
        self.former_sysctls: dict[str, str] = {}  # the host's values, before we changed them
        self._database = database
        self._listeners: list[Callable[[], None]] = []
        self._saved: NodeRecord | None = None
        # The database missed a change, and is written afresh when it has room again.
        self._behind = False

    def on_change(self, listener: Callable[[], None]) -> None:
        self._listeners.append(listener)

    def wakeup(self) -> Wakeup:
        """A wakeup that rings on every change."""
        wakeup = Wakeup()
        self.on_change(wakeup.notify)
        return wakeup

    def changed(self) -> None:
        for listener in self._listeners:
            listener()

    async def until_able(self) -> None:
        """Until the node has had an address for a pod, or the pool wants none before one comes."""
        pool, wakeup = self.pool, self.wakeup()
        await asyncio.sleep(0)  # lets the reconciler begin
        while not (pool.pick() or pool.table.holders or pool.table.cooling or pool.at_rest):
            await wakeup.wait()
        self._listeners.remove(wakeup.notify)

    def hold(self, allocation: Allocation) -> None:
        """Raises StoreError, with nothing taken, if the allocation cannot be stored."""
        self._database.put(allocation)
        self.table.hold(allocation)
        self.changed()

    def amend(self, allocation: Allocation) -> None:
        """For the same sandbox and address."""
        self.table.allocations[allocation.sandbox] = allocation
        self._try(lambda: self._database.put(allocation))

    def release(self, allocation: Allocation, least_cooldown: float = 0) -> None:
        table, at = self.table, now()
        keep_until = at + allocation.sticky_seconds if allocation.sticky_seconds else None
        # What was kept for the pod until now no longer is, and that is stored too.
        before = table.kept_for(allocation.pod) if keep_until and allocation.pod else []
        cooldown = max(self.pool.targets.cooldown, least_cooldown)
        table.release(allocation.sandbox, at + cooldown, keep_until)
        cooling = {address: table.cooling[address] for address in (*before, *allocation.addresses)}
        self._try(lambda: self._database.drop(allocation.address, cooling, table.kept))

    def undo(self, allocation: Allocation) -> None:
        """No packet has had the addresses, so they need not cool."""
        self.table.release(allocation.sandbox, now())
        self.table.end_cooldown(allocation.addresses)
        self._try(lambda: self._database.drop(allocation.address, {}, {}))

    def end_cooldown(self, addresses: list[Address]) -> None:
        self.table.end_cooldown(addresses)
        self._try(lambda: self._database.end_cooldown(addresses))

    def add_vpc_cidrs(self, cidrs: set[IPv4Network]) -> None:
        known = {*self.instance.vpc_cidrs, *cidrs}
        vpc_cidrs = tuple(sorted(c for c in known if not any(map(c.subnet_of, known - {c}))))
        self.instance = replace(self.instance, vpc_cidrs=vpc_cidrs)
        self.note_node()

    def set_peered_cidrs(self, cidrs: tuple[IPv4Network, ...]) -> None:
        self.instance = replace(self.instance, peered_cidrs=cidrs)
        self.note_node()

    def set_former_sysctls(self, values: dict[str, str]) -> None:
        if values != self.former_sysctls:
            self.former_sysctls = values
            self.note_node()

    def retarget(self, settings: Settings) -> None:
        """Takes new targets for the pool. Raises SettingsError if the instance cannot meet them."""
        check_prefixes(settings, self.instance.type, self.pool.limits)
        self.pool.targets = Targets.of(settings)
        self.changed()

    def save_node(self) -> None:
        """Stores what EC2 has confirmed. Raises StoreError."""
        record = NodeRecord(
            self.instance,
            self.pool.limits,
            self.pool.confirmed(),
            self.pool.specs.get(NODE_POOL),
            dict(self.overrides),
            self.former_sysctls,
        )
        if record != self._saved:
            self._database.put_node(record)
            self._saved = record

    def note_node(self) -> None:
        self._try(self.save_node)

    def rewrite(self) -> None:
        self._behind = True
        self.catch_up()

    def catch_up(self) -> None:
        if self._behind:
            try:
                self._database.rewrite(
                    self.table.allocations.values(), self.table.cooling, self.table.kept
                )
                self.save_node()
                self._behind = False
            except StoreError as error:
                log.debug("%s", error)

    def _try(self, write: Callable[[], None]) -> None:
        """For changes that the kernel shows too, and that must work when the folder is full."""
        try:
            write()
        except StoreError as error:
            metrics.ERRORS.labels("store").inc()
            if not self._behind:
                log.error("%s", error)
            self._behind = True
        self.changed()
