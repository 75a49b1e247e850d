"""Drives the pool: asks it for steps whenever something happens, and reports how each went."""

import asyncio
import logging
import random
from collections.abc import Callable

from ipamd import metrics
from ipamd.agent.addresses.ec2_steps import Ec2Steps
from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.addresses.subnet_discovery import SubnetDiscovery
from ipamd.agent.addresses.warm_pool import Queue
from ipamd.agent.wakeup import now
from ipamd.errors import SHORTAGES, Ec2Error, StoreError
from ipamd.model import Eni
from ipamd.pool.backoff import topic
from ipamd.pool.pool import UNSENT, Reply
from ipamd.pool.steps import (
    RELEASE,
    Assign,
    AssignPrefix6,
    Attach,
    Create,
    Describe,
    Reclaim,
    Remove,
    Step,
    Unassign,
    blocks_asked,
    label,
)

log = logging.getLogger(__name__)


class Reconciler:
    def __init__(
        self,
        node_state: NodeState,
        queue: Queue,
        ec2_steps: Ec2Steps,
        discovery: SubnetDiscovery,
        rewire: Callable[[], object],
    ) -> None:
        """`rewire` brings the kernel in line after ENIs, or pods' places on them, have changed."""
        self.last_error: tuple[float, Ec2Error] | None = None
        self._node_state = node_state
        self._pool = node_state.pool
        self._queue = queue
        self._ec2_steps = ec2_steps
        self._discovery = discovery
        self._rewire = rewire
        self._wakeup = node_state.wakeup()
        self._draining = False

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while not self._draining:
                queue = self._queue
                for step in self._pool.next_steps(now(), queue.wanted, queue.last_arrival):
                    tasks.create_task(self._carry_out(step))
                await self._wakeup.wait(self._pool.wake_at)

    async def drain(self, seconds: float) -> None:
        """Begins no more steps, and gives those under way that long to finish."""
        self._draining = True
        wakeup, deadline = self._node_state.wakeup(), now() + seconds
        while self._pool.running and now() < deadline:
            await wakeup.wait(deadline)

    async def _carry_out(self, step: Step) -> None:
        name = label(type(step))
        eni = (
            None if isinstance(step, Describe | Create) else self._pool.inventory.enis[step.eni_id]
        )
        free = None
        with metrics.IN_PROGRESS.labels(name).track_inprogress():
            try:
                if isinstance(step, Assign | Create) and (shortage := self._pool.retests(step)):
                    # Every node of a full subnet keeps asking, and reads are the less scarce.
                    counted = await self._discovery.read(self._pool.subnet_of(step).id)
                    if counted is not None and counted < blocks_asked(step):
                        free = counted
                        raise shortage.error.with_traceback(None)
                self._record(step)
                reply = await self._ec2_steps.run(step, eni.attachment if eni else None)
            except Ec2Error as error:
                await self._failed(step, error, free)
            else:
                self._succeeded(step, reply)
        self._node_state.note_node()

    def _record(self, step: Step) -> None:
        """The next daemon must know what was withdrawn, or it could hand it out as EC2 takes it."""
        try:
            self._node_state.save_node()
        except StoreError as error:
            if isinstance(step, RELEASE):
                raise Ec2Error(
                    error.cause, error.remedy, code=UNSENT, transient=False, uncertain=False
                ) from None

    def _succeeded(self, step: Step, reply: Reply) -> None:
        table = self._pool.table
        stranded, in_use = (
            set(table.stranded),
            {i for i, s in table.entries.items() if s.used or s.used6},
        )
        self._pool.succeeded(step, reply, now())
        if isinstance(step, Describe):
            metrics.RECONCILES.labels("ec2").inc()
            metrics.ENIS_TAKEN.inc(len(in_use - table.entries.keys()))
        else:
            log.info("%s", _done(step, reply))
            self._discovery.may_have_changed()
        for address in sorted(table.stranded - stranded, key=str):
            metrics.ADDRESSES_TAKEN.inc()
            pod = table.allocations[table.holders[address]]
            log.warning("%s, which %s uses, was taken off this node from outside", address, pod)
        if (
            isinstance(step, Describe | Attach | AssignPrefix6 | Remove)
            or stranded != table.stranded
        ):
            self._rewire()

    async def _failed(self, step: Step, error: Ec2Error, subnet_free: int | None) -> None:
        pool = self._pool
        metrics.STEP_ERRORS.labels(label(type(step)), error.code).inc()
        self.last_error = now(), error
        last = pool.backoff.refusals.get(topic(step))
        if isinstance(step, Assign | Create) and error.code in SHORTAGES:
            subnet = pool.subnet_of(step)
            last = pool.backoff.shortages.get((subnet.id, step.prefixes))
            if step.prefixes:
                outcome = "asking for fewer" if step.count > 1 else "using single addresses instead"
                message = f"{subnet} has too few free /28 prefixes; {outcome}"
                last = last if last and not last.most else None
            else:
                if subnet_free is None:
                    subnet_free = await self._discovery.read(subnet.id)
                message = f"{subnet} has too few free addresses; taking what there is"
        elif isinstance(step, Reclaim) and not error.transient:
            pods = [a for a in pool.table.allocations.values() if a.address in step.block]
            message = (
                f"cannot get {step.block} back for {', '.join(map(str, pods))}: {error.cause}; "
                "delete the pod, so that it starts again with another address"
            )
        elif isinstance(step, Create) and (spec := pool.specs.get(step.pool)) and spec.origin:
            message = f"{spec.origin}: {error}"
        else:
            message = str(error)
        if isinstance(step, Create) and not error.transient:
            self._discovery.may_have_changed()  # its subnet may be gone
        repeated = last is not None and last.error.code == error.code
        log.log(logging.DEBUG if repeated else logging.WARNING, "%s", message)
        pool.failed(step, error, now(), random.random(), subnet_free)


def _done(step: Step, reply: Reply) -> str:
    match step, reply:
        case Assign(eni_id, count, prefixes), _:
            return f"assigned {count} {'prefixes' if prefixes else 'addresses'} to {eni_id}"
        case AssignPrefix6(eni_id), _:
            return f"assigned {reply} to {eni_id}"
        case Reclaim(eni_id, block), _:
            return f"reclaimed {block} on {eni_id}"
        case Unassign(eni_id, blocks), _:
            return f"gave back {sum(b.num_addresses for b in blocks)} addresses of {eni_id}"
        case Create(), Eni() as eni:
            count = sum(block.num_addresses for block in eni.blocks)
            purpose = f" for ENIConfig {eni.pool}" if eni.pool else ""
            return f"created {eni.id} in {eni.subnet.id}{purpose}, with {count} addresses"
        case Attach(eni_id, place), _:
            return f"attached {eni_id} as device {place.device}"
        case Remove(eni_id), _:
            return f"deleted {eni_id}"
        case _:
            return f"{getattr(step, 'eni_id', '')} will be deleted with the instance"
