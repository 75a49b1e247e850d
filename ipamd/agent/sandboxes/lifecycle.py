"""What happens to a sandbox after its ADD: CHECK, DEL and GC."""

import asyncio
import logging
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from typing import Any

from cni import spool
from ipamd import metrics
from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.addresses.source import AddressSource
from ipamd.agent.sandboxes.policy import PodPolicy
from ipamd.agent.sandboxes.recovery import has_no_container_id
from ipamd.agent.sandboxes.wiring import Wiring
from ipamd.datapath.namespace import PodNamespace
from ipamd.errors import KernelError, NoAddress, some
from ipamd.model import Allocation, Sandbox
from ipamd.pool.eni_states import EniState

log = logging.getLogger(__name__)

_SPOOL_SECONDS = 2.0


class Sandboxes:
    def __init__(
        self,
        state: NodeState,
        source: AddressSource,
        policy: PodPolicy,
        wiring: Wiring,
        spool_folder: str,
    ) -> None:
        self._state = state
        self._source = source
        self._policy = policy
        self._wiring = wiring
        self._spool = spool_folder
        # The tasks of the ADDs in progress, and a lock that makes those of a sandbox take turns.
        self._adds: dict[Sandbox, tuple[set[asyncio.Task[Any]], asyncio.Lock]] = {}

    @asynccontextmanager
    async def adding(self, sandbox: Sandbox) -> AsyncIterator[None]:
        """Wraps an ADD, so that a DEL of the same sandbox cancels it."""
        if spool.holds(sandbox.container_id, sandbox.ifname, self._spool):
            self._finish_spooled_del(sandbox)  # if it ran later, it would remove this sandbox
        task = asyncio.current_task()
        assert task
        tasks, lock = self._adds.setdefault(sandbox, (set(), asyncio.Lock()))
        tasks.add(task)
        try:
            async with lock:
                yield
        except asyncio.CancelledError:
            if task in tasks or task.uncancel():  # the plugin has gone, or the daemon is stopping
                raise
            raise NoAddress(
                "the sandbox was deleted during its ADD", "ADD it again if it is needed"
            ) from None
        finally:
            tasks.discard(task)
            if not tasks and self._adds.get(sandbox) == (tasks, lock):
                del self._adds[sandbox]

    async def check(self, sandbox: Sandbox, netns: str) -> tuple[Allocation, list[str]] | None:
        """The sandbox's allocation and whatever is wrong with it; None if it is unknown."""
        if (allocation := self._find(sandbox, netns)) is None:
            return None
        with PodNamespace(netns) as namespace:
            faults, _ = await self._wiring.inspect(allocation, namespace)
        for address in allocation.vpc_addresses:
            if (eni := self._state.eni_of(address)) is None:
                faults.append(f"no ENI of this node holds {address} any longer")
            elif self._state.link_state_of(eni.id) is not EniState.READY:
                faults.append(f"the link of {eni.id} is not up")
        return allocation, faults

    def delete(self, sandbox: Sandbox, netns: str) -> Allocation | None:
        """Returns what the sandbox had, if anything."""
        self._cancel_adds(sandbox)
        if allocation := self._find(sandbox, netns):
            self._release(allocation)
        return allocation

    def _release(self, allocation: Allocation) -> None:
        self._wiring.remove(allocation)
        self._source.release(allocation)
        self._policy.remove_rules(allocation)

    def free(self, allocation: Allocation, reason: str, why: str) -> None:
        self._release(allocation)
        metrics.DELS.labels(reason).inc()
        addresses = ",".join(map(str, allocation.vpc_addresses))
        fields = {"command": "DEL", "pod": str(allocation), "address": addresses, "reason": reason}
        log.info(
            "freed %s of %s: %s", allocation.address, allocation, why, extra={"fields": fields}
        )

    def collect_garbage(self, network: str, valid: Collection[Sandbox]) -> None:
        """Frees every sandbox that it can, and then raises KernelError if some failed."""
        failures = []
        for allocation in list(self._state.allocations.values()):
            known = not has_no_container_id(allocation.sandbox)
            if known and allocation.network == network and allocation.sandbox not in valid:
                try:
                    self.free(allocation, "GC", "the runtime no longer lists it")
                except (KernelError, OSError) as error:
                    failures.append(f"{allocation} ({error})")
        if failures:
            raise KernelError(f"GC could not free {some(failures)}", "the next GC tries again")

    def finish_spooled_dels(self) -> None:
        for container_id, ifname in spool.pending(self._spool):
            try:
                self._finish_spooled_del(Sandbox(container_id, ifname))
            except (KernelError, OSError) as error:
                metrics.ERRORS.labels("DEL").inc()
                log.error("cannot finish the DEL of %s: %s", container_id, error)

    async def watch_spool(self) -> None:
        """A plugin can spool a DEL just as the daemon comes back."""
        while True:
            await asyncio.sleep(_SPOOL_SECONDS)
            self.finish_spooled_dels()

    def _finish_spooled_del(self, sandbox: Sandbox) -> None:
        self._cancel_adds(sandbox)
        if allocation := self._state.allocations.get(sandbox):
            self.free(allocation, "PodDeleted", "its DEL found no daemon")
        with suppress(OSError):
            spool.remove(sandbox.container_id, sandbox.ifname, self._spool)

    def _cancel_adds(self, sandbox: Sandbox) -> None:
        tasks, _ = self._adds.pop(sandbox, (set(), None))
        while tasks:
            tasks.pop().cancel()

    def _find(self, sandbox: Sandbox, netns: str) -> Allocation | None:
        if allocation := self._state.allocations.get(sandbox):
            return allocation
        # A pod that was adopted without a checkpoint is known only by its veth.
        found = self._wiring.in_namespace(netns, sandbox.ifname) if netns else None
        return found if found and has_no_container_id(found.sandbox) else None
