"""The usual address source: the spare addresses on the node's ENIs.

If none is free, ADDs wait in a queue for each pool, first come, first served.
"""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field

from ipamd import metrics
from ipamd.agent.addresses.events import AddressRefused, DemandChanged, Event
from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.addresses.source import Claim
from ipamd.agent.wakeup import Wakeup, now
from ipamd.datapath import conntrack
from ipamd.errors import NoAddress
from ipamd.model import NODE_POOL, Address, Allocation, Pod

# A cooldown ends with a clearing of conntrack, which must fit before the deadline too.
_CONNTRACK_SECONDS = 0.25


@dataclass(frozen=True, eq=False)
class Waiter:
    claim: Claim
    arrived: float
    wakeup: Wakeup = field(default_factory=Wakeup)


class WarmPool:
    def __init__(self, state: NodeState, timeout: float) -> None:
        self.waiters: list[Waiter] = []
        self._queues: dict[str, list[Waiter]] = {}  # the same, by pool; no queue is empty
        self._state = state
        self._timeout = timeout
        self._expected: dict[Pod, str] = {}
        state.events.subscribe(Event, self._wake_first_waiters)

    @asynccontextmanager
    async def acquire(self, *claims: Claim) -> AsyncIterator[list[Allocation]]:
        picks = await self._addresses(claims)
        allocations = [c.allocation_with(each) for c, each in zip(claims, picks, strict=True)]
        with ExitStack() as stack:
            # The first is stored last, so that after a crash it proves that all were stored.
            for allocation in reversed(allocations):
                stack.enter_context(self._state.allocate(allocation))
            yield allocations

    def release(self, allocation: Allocation) -> None:
        self._state.note_departure(allocation.pool)
        self._state.release(allocation)

    @property
    def wanted(self) -> Mapping[str, int]:
        """By pool, the pods that wait for an address and those whose ADD is yet to come."""
        wanted = {name: len(queue) for name, queue in self._queues.items()}
        for name in self._expected.values():
            wanted[name] = wanted.get(name, 0) + 1
        return wanted

    def expect(self, pods: Mapping[Pod, str]) -> None:
        """Says which pods are scheduled here and have no address yet, and the pool of each."""
        counted = self._state.pods_with_addresses() | {each.claim.pod for each in self.waiters}
        self._expected = {pod: pool for pod, pool in pods.items() if pod not in counted}
        self._state.events.publish(DemandChanged())

    def why_add_fails(self) -> NoAddress | None:
        """Why an ADD in the node's own pool would fail at once, from what is known already."""
        if self._state.pick():
            return None
        return self._state.why_waiting_fails(NODE_POOL, 0, 0, now() + self._timeout)

    async def _addresses(self, claims: Sequence[Claim]) -> list[tuple[Address, ...]]:
        if len(claims) == 1:
            return [await self._kept_addresses(claims[0]) or await self._free_addresses(claims[0])]
        while True:
            for claim in claims:
                await self._free_addresses(claim)
            # While it waited for one pool, another pod may have emptied an earlier one.
            picks = [addresses for claim in claims if (addresses := self._pick(claim))]
            if len(picks) == len(claims):
                return picks

    async def _kept_addresses(self, claim: Claim) -> tuple[Address, ...] | None:
        """A sticky pod does not queue for its own addresses, since no other pod can have them."""
        pod, placement = claim.pod, claim.placement
        if not (pod and placement.sticky_seconds and (kept := self._state.kept_for(pod))):
            return None
        await asyncio.to_thread(conntrack.forget, kept)
        addresses = self._pick(claim)
        return addresses if addresses and not set(kept).isdisjoint(addresses) else None

    async def _free_addresses(self, claim: Claim) -> tuple[Address, ...]:
        pool = claim.placement.pool
        self._state.note_arrival(pool)
        if claim.pod:
            self._expected.pop(claim.pod, None)
        if pool not in self._queues and (addresses := self._pick(claim)):
            return addresses
        waiter, queue = Waiter(claim, now()), self._queues.setdefault(pool, [])
        self.waiters.append(waiter)
        queue.append(waiter)
        self._state.events.publish(DemandChanged())
        try:
            return await self._wait(waiter, queue)
        except NoAddress as error:
            self._state.note_refusal(pool)
            self._state.events.publish(AddressRefused(claim.pod, pool, error))
            raise
        finally:
            self.waiters.remove(waiter)
            queue.remove(waiter)
            if not queue:
                del self._queues[pool]
            self._state.events.publish(DemandChanged())
            metrics.WAIT_SECONDS.observe(now() - waiter.arrived)

    async def _wait(self, waiter: Waiter, queue: list[Waiter]) -> tuple[Address, ...]:
        state, claim, pool = self._state, waiter.claim, waiter.claim.placement.pool
        while True:
            ahead = queue.index(waiter)
            if not ahead and (addresses := self._pick(claim)):
                return addresses
            if now() >= claim.deadline:
                raise state.why_wait_ran_out(pool, waiter.arrived, self._timeout)
            latest = claim.deadline - _CONNTRACK_SECONDS
            if refusal := state.why_waiting_fails(pool, ahead, waiter.arrived, latest):
                raise refusal
            await waiter.wakeup.wait(claim.deadline)

    def _pick(self, claim: Claim) -> tuple[Address, ...] | None:
        sticky = claim.pod if claim.placement.sticky_seconds else None
        return self._state.pick(claim.placement.pool, sticky)

    def _wake_first_waiters(self, _: Event) -> None:
        for queue in self._queues.values():
            queue[0].wakeup.notify()
