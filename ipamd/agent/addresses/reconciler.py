"""Carries out the pool's plan in EC2: asks for steps after every event, and reports each result.

An ENI's life goes through these modules: `pool.plan` asks for it, `ec2_steps` creates and attaches
it, `repair.routing` sets up its link after `EnisChanged`, and `pool.eni_states` tracks its state.
"""

import asyncio
import logging

from ipamd import metrics
from ipamd.agent.addresses.ec2_steps import Ec2Steps
from ipamd.agent.addresses.events import Event
from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.addresses.subnet_discovery import SubnetDiscovery
from ipamd.agent.addresses.warm_pool import WarmPool
from ipamd.agent.wakeup import now
from ipamd.errors import SHORTAGES, Ec2Error, StoreError
from ipamd.model import Eni, is_default_pool
from ipamd.pool.backoff import Failure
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

# A daemon with stored ENIs waits this long for EC2 at start. Then it serves from what is stored.
_FIRST_DESCRIBE_SECONDS = 2.0


class Reconciler:
    def __init__(
        self, state: NodeState, warm_pool: WarmPool, ec2: Ec2Steps, subnets: SubnetDiscovery
    ) -> None:
        self.last_error: tuple[float, Ec2Error] | None = None
        self._state = state
        self._warm_pool = warm_pool
        self._ec2 = ec2
        self._subnets = subnets
        self._stopping = False

    async def first_describe(self) -> None:
        """Raises Ec2Error if no ENI is stored and EC2 refuses for a reason that will last."""
        state, has_stored_enis = self._state, bool(self._state.attached_enis())
        while state.needs_resync:
            steps, next_at = state.begin_steps({}, None)
            if not steps:
                await asyncio.sleep(next_at - now())
                continue
            [describe] = steps  # the pool plans nothing else until this has succeeded
            try:
                async with asyncio.timeout(_FIRST_DESCRIBE_SECONDS if has_stored_enis else None):
                    state.step_succeeded(describe, await self._ec2.run(describe, None))
            except (Ec2Error, TimeoutError) as failure:
                error = failure if isinstance(failure, Ec2Error) else _too_slow()
                error = state.judged(describe, error)
                last = state.last_failure(describe, error)
                metrics.STEP_ERRORS.labels(label(Describe), error.code).inc()
                state.step_failed(describe, error)
                if has_stored_enis:
                    log.warning("serving from what EC2 had confirmed, since %s", error)
                    return
                if not error.transient:
                    raise error from None
                log.log(_level(error, last), "%s", error)

    async def run(self) -> None:
        changed, demand = self._state.events.wakeup(Event), self._warm_pool
        async with asyncio.TaskGroup() as tasks:
            while not self._stopping:
                last_arrival = demand.waiters[-1].arrived if demand.waiters else None
                steps, next_at = self._state.begin_steps(demand.wanted, last_arrival)
                for step in steps:
                    tasks.create_task(self._carry_out(step), name=label(type(step)))
                await changed.wait(next_at)

    async def finish(self, seconds: float) -> None:
        """Begins no more steps, and gives the running ones that long to end."""
        self._stopping = True
        changed, deadline = self._state.events.wakeup(Event), now() + seconds
        while self._state.running_steps and now() < deadline:
            await changed.wait(deadline)

    async def _carry_out(self, step: Step) -> None:
        state, subnet_free = self._state, None
        eni = None if isinstance(step, Describe | Create) else state.eni(step.eni_id)
        with metrics.IN_PROGRESS.labels(label(type(step))).track_inprogress():
            try:
                if isinstance(step, Assign | Create) and (shortage := state.known_shortage(step)):
                    # All nodes of a full subnet keep trying. EC2 allows more reads than writes.
                    free = await self._subnets.read(state.subnet_of(step).id)
                    if free is not None and free < blocks_asked(step):
                        subnet_free = free
                        raise shortage.error.with_traceback(None)
                self._store_before(step)
                reply = await self._ec2.run(step, eni.attachment if eni else None)
            except Ec2Error as error:
                await self._failed(step, error, subnet_free)
                return
        if isinstance(step, Describe):
            metrics.RECONCILES.labels("ec2").inc()
        else:
            log.info("%s", _done(step, reply))
        if isinstance(step, Create):
            self._subnets.list_soon()
        elif isinstance(step, Assign | Reclaim | Unassign | Remove):
            self._subnets.list_later()
        state.step_succeeded(step, reply)

    def _store_before(self, step: Step) -> None:
        """Otherwise the next daemon could give a pod an address while EC2 is taking it away."""
        try:
            self._state.store_enis()
        except StoreError as error:
            if isinstance(step, RELEASE):
                raise Ec2Error(
                    error.cause, error.remedy, code=UNSENT, transient=False, uncertain=False
                ) from None

    async def _failed(self, step: Step, error: Ec2Error, subnet_free: int | None) -> None:
        state = self._state
        error = state.judged(step, error)
        metrics.STEP_ERRORS.labels(label(type(step)), error.code).inc()
        self.last_error = now(), error
        last, message = state.last_failure(step, error), str(error)
        if isinstance(step, Assign | Create) and state.is_shortage(step, error):
            subnet = state.subnet_of(step)
            if error.code not in SHORTAGES:
                message = f"{error.cause}; using single addresses instead of prefixes"
            elif step.prefixes:
                outcome = "asking for fewer" if step.count > 1 else "using single addresses instead"
                message = f"{subnet} has too few free /28 prefixes ({error.code}); {outcome}"
                last = last if last and not last.most else None
            else:
                if subnet_free is None:
                    subnet_free = await self._subnets.read(subnet.id)
                message = f"{subnet} has too few free addresses ({error.code}); taking the rest"
        elif isinstance(step, Reclaim) and not error.transient:
            pods = [a for a in state.allocations.values() if a.address in step.block]
            message = (
                f"cannot get {step.block} back for {', '.join(map(str, pods))}: {error.cause}; "
                "delete the pod, so that it starts again with another address"
            )
        elif isinstance(step, Create) and (spec := state.spec(step.pool)) and spec.origin:
            message = f"{spec.origin}: {error}"
        if isinstance(step, Create) and not error.transient and error.code not in SHORTAGES:
            self._subnets.list_soon()  # its subnet may be gone
        log.log(_level(error, last), "%s", message)
        state.step_failed(step, error, subnet_free)


def _level(error: Ec2Error, last: Failure | None) -> int:
    """An error is logged when it first comes, and again if it turns out to be lasting."""
    same = last and (last.error.code, last.error.transient) == (error.code, error.transient)
    return logging.DEBUG if same else logging.WARNING


def _too_slow() -> Ec2Error:
    return Ec2Error(
        f"ec2:DescribeNetworkInterfaces got no answer in {_FIRST_DESCRIBE_SECONDS:g} s",
        "ipamd will try again",
        code="Timeout",
        transient=True,
        uncertain=False,
    )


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
            purpose = "" if is_default_pool(eni.pool) else f" for ENIConfig {eni.pool}"
            return f"created {eni.id} in {eni.subnet.id}{purpose}, with {count} addresses"
        case Attach(eni_id, place), _:
            card = f" of network card {place.card}" if place.card else ""
            return f"attached {eni_id} as device {place.device}{card}"
        case Remove(eni_id), _:
            return f"deleted {eni_id}"
        case _:
            return f"{getattr(step, 'eni_id', '')} will be deleted with the instance"
