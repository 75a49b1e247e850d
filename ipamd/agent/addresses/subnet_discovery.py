"""Finds the subnets of each pool, by matching the operator's choice with the subnets of the VPC.

It lists the subnets at start, after the node has changed something in EC2, and while a pool cannot
serve. An idle node makes no EC2 call, so the count of free addresses is reported with its age.
"""

import asyncio
import logging
import math
import random

from ipamd.agent.addresses.events import Event
from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.addresses.warm_pool import WarmPool
from ipamd.agent.wakeup import now
from ipamd.aws.ec2 import Ec2
from ipamd.config import Settings
from ipamd.errors import THROTTLED, Ec2Error, Problem
from ipamd.model import NODE_POOL, PoolChoice, PoolSpec, Subnet, SubnetInfo
from ipamd.pool import subnets
from ipamd.pool.backoff import pause
from ipamd.pool.state import Unavailable

log = logging.getLogger(__name__)

# Changes that come this close together share one listing.
_GATHER_SECONDS = 5.0
# Changes other than a new ENI are frequent, so they cause a listing at most this often.
_RECOUNT_SECONDS = 900.0
_RETEST_SECONDS = 1.0
_RECENT_SECONDS = 120.0
_FIRST_SECONDS = 2.0


class SubnetDiscovery:
    def __init__(
        self,
        settings: Settings,
        ec2: Ec2,
        state: NodeState,
        warm_pool: WarmPool,
        last: PoolSpec | None,
    ) -> None:
        """`last` is the node's pool as the last daemon had it."""
        self.read_at = -math.inf
        self._settings, self._ec2, self._state, self._warm_pool = settings, ec2, state, warm_pool
        self._choices: dict[str, PoolChoice | Problem] = {}
        self._subnets: list[SubnetInfo] | None = None
        self._error: Ec2Error | None = None
        self._asked_at = self._answered_at = -math.inf
        self._reading = asyncio.Lock()
        self._due = math.inf
        self._retries = 0
        self._failures = 0  # listings in a row that failed with the code of `_error`
        self._groups = state.instance.security_groups
        self._retest = _RETEST_SECONDS
        self._wakeup = state.events.wakeup(Event)
        self._last = last if last and last.families == settings.families else None
        if not settings.custom_networking:
            self._choices[NODE_POOL] = subnets.from_settings(settings)
            self._configure(NODE_POOL)
        elif self._last and not self._last.primary:
            state.configure_pool(NODE_POOL, self._last)  # until the ENIConfig has been read

    @property
    def free(self) -> int | None:
        """The free addresses of the node's own subnet, at `read_at`."""
        subnet = self._state.instance.subnet
        return self._free_in(subnet.id) if subnet.cidr else None

    def in_use(self) -> dict[Subnet, int | None]:
        """The node's own subnet and those of its pods, with their free addresses at `read_at`."""
        state, enis = self._state, self._state.staying_enis()
        pools = sorted({NODE_POOL, *(eni.pool for eni in enis), *self._warm_pool.wanted})
        chosen = (subnet for spec in map(state.spec, pools) if spec for subnet in spec.subnets)
        by_id: dict[str, Subnet] = {}
        for subnet in (state.instance.subnet, *chosen, *(eni.subnet for eni in enis)):
            by_id.setdefault(subnet.id, subnet)
        return {each: self._free_in(each.id) if each.cidr else None for each in by_id.values()}

    def choose(self, name: str, choice: PoolChoice | Problem | None) -> None:
        """Declares a pool, says why it cannot be had, or forgets it."""
        known = self._choices.get(name)
        if choice == known or (isinstance(choice, Problem) and str(choice) == str(known)):
            return
        if choice is None:
            del self._choices[name]
        else:
            self._choices[name] = choice
        self._configure(name)
        if name == NODE_POOL and name in self._state.unavailable:
            self._due, self._retries = self._asked_at + _RETEST_SECONDS, 0  # its subnet may be new

    def list_soon(self) -> None:
        self._due = min(self._due, now() + _GATHER_SECONDS)

    def list_later(self) -> None:
        at = max(now() + _GATHER_SECONDS, self._asked_at + _RECOUNT_SECONDS)
        self._due = min(self._due, at)

    async def start(self) -> None:
        if self._settings.metadata_only:
            return
        try:
            await asyncio.wait_for(self._list(), _FIRST_SECONDS)
        except TimeoutError:
            self._due = now()

    async def read(self, subnet_id: str) -> int | None:
        """A subnet's free addresses now, or a recent count if EC2 throttles. Else None."""
        arrived = now()
        async with self._reading:
            if self._answered_at <= arrived:  # steps that run side by side share one listing
                await self._list()
                self._answered_at = now()
        is_recent = now() - self.read_at < _RECENT_SECONDS
        failed = self._error and not (self._error.code == THROTTLED and is_recent)
        return None if failed else self._free_in(subnet_id)

    async def run(self) -> None:
        unavailable = self._state.unavailable
        while True:
            if self._groups != self._state.instance.security_groups:
                self._groups = self._state.instance.security_groups
                for name in self._choices:  # an ENIConfig without groups has the primary ENI's
                    self._configure(name)
            due = self._due
            # A waiting pod is refused only if its pool's trouble is seen again after it arrived.
            if any(
                (trouble := unavailable.get(waiter.claim.placement.pool))
                and trouble.at < waiter.arrived
                for waiter in self._warm_pool.waiters
            ):
                due = min(due, self._asked_at + self._retest)
            await (self._list() if due <= now() else self._wakeup.wait(due))

    async def _list(self) -> None:
        self._asked_at, self._due = now(), math.inf
        try:
            self._subnets = await asyncio.to_thread(self._ec2.subnets)
            self._error, self.read_at = None, now()
        except Ec2Error as error:
            last = self._error
            self._failures = self._failures + 1 if last and last.code == error.code else 1
            self._error = error.repeated(self._failures)
            if not last or (last.transient and not self._error.transient):
                log.warning("cannot list the VPC's subnets: %s", self._error)
        except Exception:
            self._due = now()  # for when the task restarts
            raise
        for name in self._choices:
            self._configure(name)
        self._retest = _RETEST_SECONDS
        if self._error and self._error.transient:
            self._retest = pause(self._failures + 1, random.random(), longest=8)
        trouble = self._state.unavailable.get(NODE_POOL)
        may_pass = self._error and self._error.transient
        if (trouble and trouble.at < math.inf) or (may_pass and (trouble or self._subnets is None)):
            self._retries += 1
            self._due = min(
                self._due, now() + pause(self._retries + 2, random.random(), longest=60)
            )
        else:
            self._retries = 0
            if may_pass:
                self.list_later()  # the last listing serves until then
        self._wakeup.notify()

    def _configure(self, name: str) -> None:
        known, outcome = self._state.unavailable.get(name), self._resolve(name)
        # Most of a cluster's ENIConfigs are for other zones, so only the node's own pool is logged.
        if name == NODE_POOL and isinstance(outcome, Unavailable) and outcome.at > -math.inf:
            repeated = known and str(known.problem) == str(outcome.problem)
            log.log(logging.DEBUG if repeated else logging.WARNING, "%s", outcome.problem)
        self._state.configure_pool(name, outcome)
        # A subnet may be in a CIDR that metadata does not show yet. It must not get SNAT.
        cidrs = self._state.instance.vpc_cidrs
        chosen = outcome.subnets if isinstance(outcome, PoolSpec) else ()
        if new := {s.cidr for s in chosen if s.cidr and not any(map(s.cidr.subnet_of, cidrs))}:
            self._state.add_vpc_cidrs(new)

    def _resolve(self, name: str) -> PoolSpec | Unavailable | None:
        choice, instance = self._choices.get(name), self._state.instance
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
                return self._not_listed()
        resolved = subnets.resolve(choice, listed or [], instance, self._settings)
        if isinstance(resolved, PoolSpec):
            return resolved
        return self._not_listed() if self._error else Unavailable(resolved, self._asked_at)

    def _not_listed(self) -> Unavailable:
        """Pods wait during an EC2 outage, but a missing permission fails them at once."""
        problem = self._error or Problem("the VPC's subnets are not known yet", "wait for EC2")
        lasting = self._error and not self._error.transient
        return Unavailable(problem, self._asked_at if lasting else -math.inf)

    def _free_in(self, subnet_id: str) -> int | None:
        return next(
            (info.free for info in self._subnets or () if info.subnet.id == subnet_id), None
        )
