"""What happens to a sandbox whose veth has gone without a DEL.

That does not prove that the sandbox has gone: a pod with CAP_NET_ADMIN can delete its own end, and
the kubelet goes on using the pod's address. So the address is freed only once the kernel has
destroyed the sandbox's network namespace. Until then the daemon tries to make a new veth.
"""

import asyncio
import logging

from ipamd import metrics
from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.sandboxes.lifecycle import Sandboxes
from ipamd.agent.sandboxes.wiring import Wiring
from ipamd.datapath.namespace import PodNamespace
from ipamd.datapath.netlink import nsids
from ipamd.datapath.pods.namespaces import candidates_for
from ipamd.errors import BadNamespace, KernelError, Problem
from ipamd.model import Address, Allocation, Sandbox

log = logging.getLogger(__name__)

_RETRY_SECONDS = 5.0


class LostVeths:
    def __init__(self, state: NodeState, wiring: Wiring, sandboxes: Sandboxes) -> None:
        self._state = state
        self._wiring = wiring
        self._sandboxes = sandboxes
        self._causes: dict[Sandbox, str] = {}
        metrics.UNWIRED.set_function(lambda: len(wiring.unwired()))

    def problem_of(self, allocation: Allocation) -> Problem | None:
        """Why a sandbox keeps its address without a veth. None if it has a veth."""
        if self._wiring.is_wired(allocation):
            return None
        cause = self._causes.get(allocation.sandbox, "a new one is about to be made")
        return Problem(
            f"its veth {allocation.veth} is gone, and it keeps {allocation.address} since its "
            f"sandbox may still exist ({cause})",
            f"recreate the pod; or, if you know that it is gone, run `ipamctl free "
            f"{allocation.address}`",
        )

    async def run(self) -> None:
        while True:
            while self._wiring.unwired():
                await asyncio.sleep(_RETRY_SECONDS)
                await self.rewire_or_free()
            await self._wiring.veth_lost.wait()

    async def rewire_or_free(self) -> None:
        for sandbox in [each.sandbox for each in self._wiring.unwired()]:
            try:
                await self._rewire_or_free(sandbox)
            except (KernelError, OSError) as error:
                self._keep(sandbox, error.cause if isinstance(error, Problem) else str(error))
        left = {each.sandbox for each in self._wiring.unwired()}
        self._causes = {s: cause for s, cause in self._causes.items() if s in left}

    def free(self, address: Address) -> Allocation:
        """For an operator who knows that the sandbox is gone."""
        holders = (each for each in self._state.allocations.values() if address in each.addresses)
        if (allocation := next(holders, None)) is None:
            raise Problem(f"no pod of this node has {address}", "`ipamctl pods` lists them")
        if self._wiring.is_wired(allocation):
            raise Problem(f"{allocation} uses {address}, on {allocation.veth}", "delete the pod")
        self._sandboxes.free(allocation, "Operator", "an operator asked for that")
        return allocation

    async def _rewire_or_free(self, sandbox: Sandbox) -> None:
        if not (allocation := self._unwired(sandbox)):
            return
        try:
            with PodNamespace.of(allocation) as namespace:
                self._wiring.rewire(allocation, namespace)
        except BadNamespace as error:
            may_exist = await self._may_exist(allocation)
            if self._unwired(sandbox) is not allocation:
                return  # an ADD or a DEL came meanwhile
            if may_exist:
                self._keep(sandbox, error.cause if allocation.netns else "its path is not known")
            else:
                self._sandboxes.free(allocation, "SandboxVanished", "its sandbox has vanished")
        else:
            metrics.REPAIRS.labels("link").inc()
            log.warning(
                "repaired %s: its veth had been deleted; recreate the pod if a chained plugin had "
                "changed that veth",
                allocation,
            )

    async def _may_exist(self, allocation: Allocation) -> bool:
        """A process can keep a namespace alive after its path has gone."""
        if (nsid := self._wiring.nsid_of(allocation)) is not None:
            candidates = {nsid}.intersection(nsids.listed(self._wiring.host))
        else:
            candidates = await asyncio.to_thread(candidates_for, allocation)
        return bool(candidates - self._wiring.nsids_of_others(allocation))

    def _unwired(self, sandbox: Sandbox) -> Allocation | None:
        allocation = self._state.allocations.get(sandbox)
        return None if allocation is None or self._wiring.is_wired(allocation) else allocation

    def _keep(self, sandbox: Sandbox, cause: str) -> None:
        is_new, self._causes[sandbox] = self._causes.get(sandbox) != cause, cause
        if is_new and (allocation := self._unwired(sandbox)):
            log.warning("%s: %s", allocation, self.problem_of(allocation))
