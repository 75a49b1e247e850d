"""Records who has which address, for `ipamctl whois`.

An ADD or a DEL only adds an item to a list. A task makes the records later, and a thread writes
them, so a slow disk delays no pod.
"""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from ipamd import metrics
from ipamd.agent.addresses import events
from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.wakeup import now
from ipamd.model import Allocation, Eni, Sandbox, is_egress
from ipamd.store import history
from ipamd.store.history import Holder, Kind, Record

log = logging.getLogger(__name__)

_DELAY_SECONDS = 0.25
_RETRY_SECONDS = 10.0
# While the disk is full or stuck, only this many of the latest changes are kept.
_MOST_WAITING = 5000
_NODE = None  # the owner of the records that are no sandbox's


class History:
    def __init__(self, state: NodeState, folder: Path, limit: int = history.FILE_BYTES) -> None:
        self._state, self._folder, self._limit = state, folder, limit
        self._current: dict[Sandbox | None, dict[Holder, float]] = {}  # with each one's `since`
        self._changes: deque[tuple[float, events.AllocationChanged, Eni | None]]
        self._changes = deque(maxlen=_MOST_WAITING)
        self._unwritten: deque[Record] = deque(maxlen=_MOST_WAITING)
        self._for_gap: list[Record] = []
        self._enis: list[Eni] = []
        self._writing: asyncio.Future[None] | None = None
        self._is_loaded = self._is_failing = False
        self._started = time.time()
        state.events.subscribe(events.AllocationChanged, self._note)

    async def run(self) -> None:
        kinds = events.AllocationChanged, events.EnisChanged, events.PoolChanged
        changed = self._state.events.wakeup(*kinds)
        while True:
            await self.write()
            await changed.wait(now() + _RETRY_SECONDS if self._is_failing else math.inf)
            await asyncio.sleep(_DELAY_SECONDS)

    async def write(self) -> None:
        """Calls that overlap share one write, which a cancelled caller does not interrupt."""
        if self._writing and not self._writing.done():
            await asyncio.shield(self._writing)
        if not self._writing or self._writing.done():
            self._writing = asyncio.ensure_future(self._write())
        await asyncio.shield(self._writing)

    def _note(self, event: events.AllocationChanged) -> None:
        self._changes.append((time.time(), event, self._state.eni_of(event.allocation.address)))

    async def _write(self) -> None:
        try:
            if not self._is_loaded:
                self._resume(await asyncio.to_thread(history.unfinished, self._folder))
            self._make_records()
            if len(self._unwritten) == _MOST_WAITING:
                self._close_gap(await asyncio.to_thread(history.unfinished, self._folder))
            if records := [*self._for_gap, *self._unwritten]:
                # Nothing changes `_current` until the thread has finished.
                held = (Record(*item) for each in self._current.values() for item in each.items())
                await asyncio.to_thread(history.append, self._folder, records, held, self._limit)
                self._unwritten.clear()
                self._for_gap = []
            self._is_failing = False
        except OSError as error:
            metrics.ERRORS.labels("history").inc()
            if not self._is_failing:
                log.warning(
                    "cannot keep the address history in %s (%s); pods are not affected",
                    *(self._folder, error.strerror),
                )
            self._is_failing = True

    def _resume(self, unfinished: list[Record]) -> None:
        """Continues the last daemon's records, and ends those whose holder has gone since."""
        booted = history.boot_time()
        found = {record.holder: record for record in unfinished}
        allocations = [*self._state.allocations.values()]
        allocations += [event.allocation for _, event, _ in self._changes]
        for owner, holders in (
            (_NODE, self._of_node()),
            *((each.sandbox, self._of_sandbox(each)) for each in allocations),
        ):
            for holder in holders:
                if record := found.pop(holder, None):
                    self._current.setdefault(owner, {})[holder] = record.since
        for record in found.values():
            ended_by_reboot = record.holder.container_id and record.since < booted
            latest = booted if ended_by_reboot else self._started
            self._unwritten.append(record._replace(until=round(latest, 3), exact=False))
        self._is_loaded = True

    def _close_gap(self, unfinished: list[Record]) -> None:
        """Records were dropped. This ends those in the file that are over, and adds today's."""
        current = {Record(*item) for each in self._current.values() for item in each.items()}
        oldest = self._unwritten[0]
        latest = oldest.until or oldest.since
        over = (record for record in unfinished if record not in current)
        self._for_gap = [r._replace(until=max(latest, r.since), exact=False) for r in over]
        self._for_gap += current.difference(unfinished)

    def _make_records(self) -> None:
        overflowed = len(self._changes) == _MOST_WAITING
        while self._changes:
            at, event, eni = self._changes.popleft()
            allocation = event.allocation
            holders = set(self._of_sandbox(allocation, eni))
            self._set(allocation.sandbox, holders, at, _began(allocation, at))
            if isinstance(event, events.AddressesFreed):
                self._set(allocation.sandbox, set(), at, at)
        at, enis = time.time(), self._state.attached_enis()
        if enis != self._enis or overflowed:  # a pod's address can move to another ENI
            self._enis = enis
            self._set(_NODE, set(self._of_node()), at, at)
            for sandbox in self._current.keys() - {_NODE, *self._state.allocations}:
                self._set(sandbox, set(), at, at)
            for sandbox, allocation in self._state.allocations.items():
                self._set(sandbox, set(self._of_sandbox(allocation)), at, _began(allocation, at))

    def _set(self, owner: Sandbox | None, holders: set[Holder], at: float, began: float) -> None:
        """`began` is for an owner that has no record yet."""
        before = self._current.pop(owner, {})
        since = round(at if before else began, 3)
        self._unwritten += (Record(h, before[h], round(at, 3)) for h in before.keys() - holders)
        self._unwritten += (Record(holder, since) for holder in holders - before.keys())
        if holders:
            self._current[owner] = {holder: before.get(holder, since) for holder in holders}

    def _of_sandbox(self, allocation: Allocation, eni: Eni | None = None) -> Iterator[Holder]:
        """`eni` is the one that had the first address, in case the node has released that since."""
        for address in allocation.addresses:
            kind: Kind = "egress" if is_egress(address) else "pod"
            on = (eni if address == allocation.address else None) or self._state.eni_of(address)
            names = str(allocation), allocation.pod_uid or None, allocation.sandbox.container_id
            branch_id = allocation.branch and allocation.branch.eni_id
            yield Holder(str(address), kind, branch_id or (on.id if on else None), *names)

    def _of_node(self) -> Iterator[Holder]:
        for eni in self._state.attached_enis():
            own = eni.address, self._state.instance.address6 if eni.is_primary else None
            yield from (Holder(str(address), "node", eni.id) for address in own if address)
            yield from (Holder(str(b), "held", eni.id) for b in (*eni.blocks, *eni.prefixes6))


def _began(allocation: Allocation, otherwise: float) -> float:
    """A pod that was adopted without a checkpoint has no time."""
    return allocation.allocated_ns / 1e9 if allocation.allocated_ns > 0 else otherwise
