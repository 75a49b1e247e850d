"""Turns what the operator asks of each pool into subnets, from one listing of the VPC's.

It lists them at start, after the node has changed something, and when a pool is in trouble. A quiet
node makes no EC2 call, so the count of free addresses comes with its age.
"""

import asyncio
import logging
import math
import random

from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.addresses.warm_pool import Queue
from ipamd.agent.wakeup import now
from ipamd.aws.ec2 import Ec2
from ipamd.config import Settings
from ipamd.errors import Ec2Error, Problem
from ipamd.model import NODE_POOL, PoolChoice, PoolSpec, SubnetFacts
from ipamd.pool import subnets
from ipamd.pool.backoff import pause
from ipamd.pool.state import Unavailable

log = logging.getLogger(__name__)

# Changes that come this close together share one listing.
_GATHER_SECONDS = 5.0
_RETEST_SECONDS = 1.0
_FIRST_SECONDS = 2.0


class SubnetDiscovery:
    def __init__(
        self,
        settings: Settings,
        ec2: Ec2,
        node_state: NodeState,
        queue: Queue,
        last: PoolSpec | None,
    ) -> None:
        """`last` is the node's pool as the last daemon had it."""
        self.read_at = -math.inf
        self._settings, self._ec2, self._node_state, self._queue = settings, ec2, node_state, queue
        self._choices: dict[str, PoolChoice | Problem] = {}
        self._subnets: list[SubnetFacts] | None = None
        self._error: Ec2Error | None = None
        self._asked_at = -math.inf
        self._due = math.inf
        self._retries = 0
        self._retest = _RETEST_SECONDS
        self._wakeup = node_state.wakeup()
        self._last = last if last and last.families == settings.families else None
        if not settings.custom_networking:
            self._choices[NODE_POOL] = subnets.from_settings(settings)
            self._settle(NODE_POOL)
        elif self._last and not self._last.primary:
            node_state.pool.configure(
                NODE_POOL, self._last, now()
            )  # until Kubernetes says otherwise

    @property
    def free(self) -> int | None:
        """In the node's own subnet."""
        return self._free_in(self._node_state.instance.subnet.id)

    def choose(self, name: str, choice: PoolChoice | Problem | None) -> None:
        """Declares a pool, says why it cannot be had, or forgets it."""
        known = self._choices.get(name)
        if choice == known or (isinstance(choice, Problem) and str(choice) == str(known)):
            return
        if choice is None:
            del self._choices[name]
        else:
            self._choices[name] = choice
        self._settle(name)
        if name == NODE_POOL and name in self._node_state.pool.unavailable:
            self._due, self._retries = self._asked_at + _RETEST_SECONDS, 0  # its subnet may be new
        self._node_state.note_node()

    def may_have_changed(self) -> None:
        self._due = min(self._due, now() + _GATHER_SECONDS)

    async def start(self) -> None:
        if self._settings.metadata_only:
            return
        try:
            await asyncio.wait_for(self._survey(), _FIRST_SECONDS)
        except TimeoutError:
            self._due = now()

    async def read(self, subnet_id: str) -> int | None:
        """A subnet's free addresses now; None if EC2 will not say."""
        await self._survey()
        return None if self._error else self._free_in(subnet_id)

    async def run(self) -> None:
        troubles = self._node_state.pool.unavailable
        while True:
            due = self._due
            # A pod is told of a trouble only once that has been seen to last.
            if any(
                ticket.pool in troubles and troubles[ticket.pool].at < ticket.arrived
                for ticket in self._queue.tickets
            ):
                due = min(due, self._asked_at + self._retest)
            await (self._survey() if due <= now() else self._wakeup.wait(due))

    async def _survey(self) -> None:
        self._asked_at, self._due = now(), math.inf
        try:
            self._subnets = await asyncio.to_thread(self._ec2.subnets)
            self._error, self.read_at = None, now()
        except Ec2Error as error:
            if not self._error:
                log.warning("cannot list the VPC's subnets: %s", error)
            self._error = error
        for name in self._choices:
            self._settle(name)
        self._retest = _RETEST_SECONDS
        if self._error and self._error.transient:
            self._retest = pause(self._retries + 2, random.random(), longest=8)
        trouble = self._node_state.pool.unavailable.get(NODE_POOL)
        if (trouble and trouble.at < math.inf) or (self._error and self._error.transient):
            self._retries += 1
            self._due = min(
                self._due, now() + pause(self._retries + 2, random.random(), longest=60)
            )
        else:
            self._retries = 0
        self._node_state.note_node()

    def _settle(self, name: str) -> None:
        pool = self._node_state.pool
        known, state = pool.unavailable.get(name), self._state(name)
        # Most of a cluster's ENIConfigs are for other zones, which is no news until a pod asks.
        if name == NODE_POOL and isinstance(state, Unavailable) and state.at > -math.inf:
            repeated = known and str(known.problem) == str(state.problem)
            log.log(logging.DEBUG if repeated else logging.WARNING, "%s", state.problem)
        pool.configure(name, state, now())
        # A subnet may be in a CIDR that metadata is yet to show. SNAT must spare it all the same.
        cidrs = self._node_state.instance.vpc_cidrs
        chosen = state.subnets if isinstance(state, PoolSpec) else ()
        if new := {s.cidr for s in chosen if not any(map(s.cidr.subnet_of, cidrs))}:
            self._node_state.add_vpc_cidrs(new)

    def _state(self, name: str) -> PoolSpec | Unavailable | None:
        choice, instance = self._choices.get(name), self._node_state.instance
        if choice is None:
            return None
        if isinstance(choice, Problem):
            return Unavailable(choice, math.inf)
        listed = self._subnets
        if listed is None:
            if (
                name == NODE_POOL
                and self._last
                and subnets.still_matches(self._last, choice, instance)
            ):
                return self._last
            if subnets.needs_subnet_list(choice):
                return self._blind()
            listed = [SubnetFacts(instance.subnet, instance.zone, 0, {}, ipv6=True)]
        resolved = subnets.resolve(choice, listed, instance, self._settings)
        if isinstance(resolved, PoolSpec):
            return resolved
        return self._blind() if self._error else Unavailable(resolved, self._asked_at)

    def _blind(self) -> Unavailable:
        """A pod waits out an outage, and is told at once of a missing permission."""
        problem = self._error or Problem("the VPC's subnets are not known yet", "wait for EC2")
        lasting = self._error and not self._error.transient
        return Unavailable(problem, self._asked_at if lasting else -math.inf)

    def _free_in(self, subnet_id: str) -> int | None:
        return next(
            (facts.free for facts in self._subnets or () if facts.subnet.id == subnet_id), None
        )
