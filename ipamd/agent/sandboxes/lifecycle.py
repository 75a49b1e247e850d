"""What happens to a sandbox after its ADD: CHECK, DEL and GC."""

import asyncio
import logging
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

from cni import spool
from ipamd import metrics
from ipamd.agent.addresses.events import EnisChanged
from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.addresses.source import Sources
from ipamd.agent.sandboxes.policy import PodPolicy
from ipamd.agent.sandboxes.recovery import has_no_container_id
from ipamd.agent.sandboxes.wiring import Wiring
from ipamd.datapath.namespace import PodNamespace
from ipamd.datapath.pods import naming
from ipamd.datapath.routing import branches
from ipamd.errors import KernelError, NoAddress, some
from ipamd.model import Allocation, Placement, Pod, Sandbox
from ipamd.pool.eni_states import EniState

log = logging.getLogger(__name__)

_SPOOL_SECONDS, _LONGEST_SPOOL_SECONDS = 2.0, 20.0


class Sandboxes:
    def __init__(
        self,
        state: NodeState,
        sources: Sources,
        policy: PodPolicy,
        wiring: Wiring,
        spool_folder: str,
    ) -> None:
        self._state = state
        self._sources = sources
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
        faults = []
        with PodNamespace(netns) as namespace:
            for each in (allocation, *self._state.on_other_cards(allocation.sandbox)):
                faults += (await self._wiring.inspect(each, namespace))[0]
                faults += () if each.branch else self._eni_faults(each)
        return allocation, faults

    def _eni_faults(self, allocation: Allocation) -> Iterator[str]:
        for address in allocation.vpc_addresses:
            if (eni := self._state.eni_of(address)) is None:
                yield f"no ENI of this node holds {address} any longer"
            elif self._state.link_state_of(eni.id) is not EniState.READY:
                yield f"the link of {eni.id} is not up"

    def delete(self, sandbox: Sandbox, netns: str) -> Allocation | None:
        """Returns what the sandbox had, if anything."""
        self._cancel_adds(sandbox)
        for each in self._state.on_other_cards(sandbox):
            self._release(each)
        if allocation := self._find(sandbox, netns):
            self._release(allocation)
        return allocation

    def free_superseded(
        self, sandbox: Sandbox, pod: Pod | None, uid: str, placement: Placement
    ) -> None:
        """Before a new ADD: frees what a crash left of it, and its branch from an older sandbox."""
        for each in self._state.on_other_cards(sandbox) if placement.all_cards else ():
            self._release(each)
        for older in filter(None, map(self._state.holder_of, placement.branch_addresses[:1])):
            same_pod = older.pod == pod and (older.pod_uid == uid or not (older.pod_uid and uid))
            if same_pod and older.branch and older.sandbox.container_id != sandbox.container_id:
                self.free(older, "PodDeleted", "a newer sandbox of the pod takes its branch ENI")

    def name_adopted(self, pod: Pod, uid: str, placement: Placement) -> None:
        """A branch pod of amazon-vpc-cni-k8s is in no checkpoint, so only its annotation tells."""
        found, branch = self._state.holder_of(placement.branch_addresses[0]), placement.branch
        if not (found and branch) or found.pod or self._state.eni_of(found.address):
            return
        # If its routing was damaged, it was not even seen to have a branch. Repair now rebuilds it.
        is_strict = naming.prefix_of(found.veth) == branches.PREFIX
        others = (each.branch for each in self._state.allocations.values() if each is not found)
        is_free = all(other.vlan != branch.vlan for other in others if other)
        if found.branch.mac == branch.mac if found.branch else is_free:
            adopted = replace(branch, strict=is_strict)
            self._state.amend(named := replace(found, pod=pod, pod_uid=uid, branch=adopted))
            self._state.events.publish(EnisChanged())
            self._wiring.relabel(named)
            self._policy.update_rules(named)

    def _release(self, allocation: Allocation) -> None:
        self._wiring.remove(allocation)
        self._sources.of(allocation).release(allocation)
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
            listed = allocation.sandbox.at_position(0) if allocation.sandbox.position else None
            is_valid = allocation.sandbox in valid or listed in valid
            if known and allocation.network == network and not is_valid:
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
        """A plugin can spool a DEL just as the daemon comes back. Later on, that is rare."""
        pause = _SPOOL_SECONDS
        while True:
            await asyncio.sleep(pause)
            pause = min(pause + _SPOOL_SECONDS, _LONGEST_SPOOL_SECONDS)
            self.finish_spooled_dels()

    def _finish_spooled_del(self, sandbox: Sandbox) -> None:
        self._cancel_adds(sandbox)
        for each in self._state.on_other_cards(sandbox):
            self._release(each)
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
