"""ADD, DEL, CHECK and GC.

Only the waits for the pod and for addresses await. All else runs without a pause, so no other task
can meet a sandbox that is half made.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakValueDictionary

from cni import spool
from ipamd import metrics
from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.addresses.warm_pool import Queue
from ipamd.agent.sandboxes.recovery import is_nameless
from ipamd.agent.sandboxes.wiring import Wiring
from ipamd.datapath import conntrack
from ipamd.datapath.namespace import PodNamespace
from ipamd.datapath.netlink.kernel import Snapshot
from ipamd.datapath.pods import veth
from ipamd.errors import AddressClaimed, BadNamespace, KernelError, NoAddress
from ipamd.model import Allocation, Placement, Pod, Sandbox
from ipamd.pool.eni_states import EniState

if TYPE_CHECKING:
    from ipamd.agent.cluster.policy import Enforcer

log = logging.getLogger(__name__)

# Longer than the kubelet takes to repeat an ADD.
_CLAIMED_SECONDS = 30.0


class AddRequest(NamedTuple):
    sandbox: Sandbox
    pod: Pod | None
    network: str
    netns: str
    mtu: int
    pod_uid: str
    annotations: Mapping[str, str] | None  # None if the runtime passes none


Place = Callable[[Pod, str, Mapping[str, str] | None], Awaitable[Placement]]


class Attached(NamedTuple):
    allocation: Allocation
    ends: veth.Ends


class Sandboxes:
    def __init__(
        self,
        node_state: NodeState,
        queue: Queue,
        wiring: Wiring,
        place: Place,
        policy: "Enforcer | None",
    ) -> None:
        self._policy = policy
        self._place = place
        self._node_state = node_state
        self._queue = queue
        self._wiring = wiring
        self._allocations = node_state.table.allocations
        # For the ADDs under way. One that waits for a watch has no ticket in the queue yet.
        self._deleted: WeakValueDictionary[Sandbox, asyncio.Event] = WeakValueDictionary()

    async def add(self, request: AddRequest) -> Attached:
        sandbox = request.sandbox
        if spool.holds(sandbox.container_id, sandbox.ifname):
            self.finish_spooled()  # or that older DEL would undo this ADD
        deleted = self._deleted.setdefault(sandbox, asyncio.Event())
        placement = Placement()
        if sandbox not in self._allocations:
            if request.pod:
                placement = await self._place(request.pod, request.pod_uid, request.annotations)
            if self._policy:
                await self._policy.until_known(request.pod, request.pod_uid)
            await self._until_addresses(request, placement)
        if deleted.is_set():
            raise NoAddress(
                "the sandbox was deleted during its ADD", "ADD it again if it is needed"
            )
        with PodNamespace(request.netns) as namespace:
            if existing := self._allocations.get(sandbox):
                return self._add_again(existing, request.netns, namespace)
            allocation = self._allocation_for(request, placement, namespace)
            self._node_state.hold(allocation)
            try:
                with self._policy.covering(allocation) if self._policy else nullcontext():
                    return Attached(allocation, self._wiring.wire(allocation, namespace))
            except AddressClaimed:
                # They cool, and not for this pod, so that its next ADD gets others.
                self._node_state.release(replace(allocation, sticky_seconds=0), _CLAIMED_SECONDS)
                raise
            except BaseException:
                self._node_state.undo(allocation)
                raise

    def delete(self, sandbox: Sandbox, netns: str = "") -> Allocation | None:
        """Returns what the sandbox had, if anything."""
        self._abandon(sandbox)
        allocation = self._allocations.get(sandbox) or self._nameless_in(netns, sandbox.ifname)
        if allocation:
            self._release(allocation)
        return allocation

    def check(self, sandbox: Sandbox, netns: str) -> tuple[Allocation, list[str]] | None:
        """The sandbox's allocation and whatever is amiss with it; None if it is unknown."""
        allocation = self._allocations.get(sandbox) or self._nameless_in(netns, sandbox.ifname)
        if allocation is None:
            return None
        with PodNamespace(netns) as namespace:
            faults = self._wiring.faults(allocation, namespace)
        for address in allocation.vpc_addresses:
            if (eni := self._node_state.table.eni_of(address)) is None:
                faults.append(f"no ENI of this node holds {address} any longer")
            elif self._node_state.pool.state_of(eni.id) is not EniState.READY:
                faults.append(f"the link of {eni.id} is not up")
        return allocation, faults

    def collect(self, network: str, valid: Collection[Sandbox]) -> None:
        for allocation in list(self._allocations.values()):
            known = not is_nameless(allocation.sandbox)
            if known and allocation.network == network and allocation.sandbox not in valid:
                self._release_unasked(allocation, "GC", "the runtime no longer lists it")

    def finish_spooled(self) -> None:
        for container_id, ifname in spool.pending():
            sandbox = Sandbox(container_id, ifname)
            self._abandon(sandbox)
            if allocation := self._allocations.get(sandbox):
                self._release_unasked(allocation, "PodDeleted", "its DEL found no daemon")
            with suppress(OSError):
                spool.remove(container_id, ifname)

    def sweep(self, found: Snapshot) -> bool:
        """Sees to sandboxes whose veth has gone. True if there were any."""
        gone = [pod.allocation for pod in self._wiring.all() if pod.ifindex not in found.links]
        for allocation in gone:
            if self._revive(allocation):
                metrics.REPAIRS.labels("link").inc()
                log.warning("repaired %s: its veth had been deleted", allocation)
            else:
                self._release_unasked(allocation, "SandboxVanished", "its sandbox has vanished")
        return bool(gone)

    def _abandon(self, sandbox: Sandbox) -> None:
        self._queue.abandon(sandbox)
        if deleted := self._deleted.pop(sandbox, None):
            deleted.set()

    async def _until_addresses(self, request: AddRequest, placement: Placement) -> None:
        node_state, pod, pool = self._node_state, request.pod, placement.pool
        if pod and placement.sticky_seconds and (kept := node_state.table.kept_for(pod)):
            await asyncio.to_thread(conntrack.forget, kept)
            if not set(kept).isdisjoint(node_state.pool.pick(pool, pod) or ()):
                return  # its own are nobody else's, so it need not queue
        self._queue.arrive(pod, pool)
        if self._queue.must_wait(pool):
            PodNamespace(request.netns).close()  # a bad one is refused now, not after the wait
            await self._queue.wait(request.sandbox, pod, pool)

    def _allocation_for(
        self, request: AddRequest, placement: Placement, namespace: PodNamespace
    ) -> Allocation:
        addresses = self._node_state.pool.pick(
            placement.pool, request.pod if placement.sticky_seconds else None
        )
        assert addresses
        return Allocation(
            sandbox=request.sandbox,
            address=addresses[0],
            veth=self._wiring.name_for(request.sandbox, request.pod),
            pod=request.pod,
            network=request.network,
            netns=request.netns,
            netns_cookie=namespace.cookie,
            mtu=request.mtu,
            allocated_ns=time.time_ns(),
            second=addresses[1] if len(addresses) > 1 else None,
            sticky_seconds=placement.sticky_seconds,
            pool=placement.pool,
            datapath=self._wiring.datapath,
            pod_uid=request.pod_uid,
        )

    def _add_again(self, allocation: Allocation, netns: str, namespace: PodNamespace) -> Attached:
        """The same address; and the same veth, unless something is amiss with it."""
        if ends := self._wiring.sound_ends(allocation, namespace):
            return Attached(allocation, ends)
        allocation = replace(allocation, netns=netns, netns_cookie=namespace.cookie)
        self._node_state.amend(allocation)
        try:
            return Attached(allocation, self._rewire(allocation, namespace))
        except BaseException:
            self._release(allocation)
            raise

    def _revive(self, allocation: Allocation) -> bool:
        """The kubelet goes on using a living pod's address, so that pod gets a new veth."""
        if not allocation.netns_cookie:
            return False
        try:
            with PodNamespace(allocation.netns) as namespace:
                if namespace.cookie != allocation.netns_cookie:
                    return False
                self._rewire(allocation, namespace)
        except (BadNamespace, KernelError):
            return False
        return True

    def _rewire(self, allocation: Allocation, namespace: PodNamespace) -> veth.Ends:
        self._wiring.cut(allocation)
        return self._wiring.wire(allocation, namespace)

    def _nameless_in(self, netns: str, ifname: str) -> Allocation | None:
        """A pod adopted without a checkpoint is known only by the veth that is in its namespace."""
        if not netns:
            return None
        with suppress(BadNamespace), PodNamespace(netns) as namespace:
            for address, host_ifindex in veth.addresses_on(namespace, ifname):
                found = self._wiring.at(host_ifindex)
                if found and found.address == address.address and is_nameless(found.sandbox):
                    return found
        return None

    def _release(self, allocation: Allocation) -> None:
        self._wiring.cut(allocation)
        self._node_state.release(allocation)
        if self._policy:
            self._policy.uncover(allocation)

    def _release_unasked(self, allocation: Allocation, reason: str, why: str) -> None:
        metrics.DELS.labels(reason).inc()
        self._release(allocation)
        log.info("freed %s of %s: %s", allocation.address, allocation, why)
