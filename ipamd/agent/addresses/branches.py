"""The address source for pods on branch ENIs. EKS's controller has chosen their addresses."""

import asyncio
import logging
import math
import random
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from ipamd import metrics
from ipamd.agent.addresses.events import AllocationChanged
from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.addresses.source import Claim
from ipamd.agent.wakeup import now
from ipamd.aws.ec2 import Ec2
from ipamd.errors import Ec2Error, NoAddress
from ipamd.model import Allocation, Branch
from ipamd.pool.backoff import pause

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_RESYNC_SECONDS = 5.0
# Lets one call describe the branches of a burst of pods.
_GATHER_SECONDS = 1.0


class Branches:
    def __init__(self, state: NodeState, trunk_is_up: Callable[[], bool], timeout: float) -> None:
        # The ID and the security groups of each pod's branch, by MAC, once EC2 has told them.
        self.described: dict[str, tuple[str, frozenset[str]]] = {}
        self._state = state
        self._trunk_is_up = trunk_is_up
        self._timeout = timeout
        self._resynced_at = -math.inf

    @asynccontextmanager
    async def acquire(self, *claims: Claim) -> AsyncIterator[list[Allocation]]:
        [claim] = claims
        branch, addresses = claim.placement.branch, claim.placement.branch_addresses
        assert branch
        await self._until_trunk_is_up(claim)
        self._refuse_if_taken(claim, branch)
        # An egress address gets SNAT on the node, which strict mode does not allow.
        egress = None if branch.strict else self._state.pick_egress()
        allocation = claim.allocation_with((*addresses, egress) if egress else addresses)
        with self._state.allocate(allocation):
            yield [allocation]

    def release(self, allocation: Allocation) -> None:
        """The controller deletes the branch ENI."""
        self._state.release(allocation)

    async def describe(self, ec2: Ec2) -> None:
        """Keeps `described` current, for `ipamctl`. No pod waits for it."""
        changed = self._state.events.wakeup(AllocationChanged)
        asked: set[str] = set()
        failures, retry_at = 0, math.inf
        while True:
            macs = {each.branch.mac for each in self._state.allocations.values() if each.branch}
            self.described = {mac: each for mac, each in self.described.items() if mac in macs}
            unknown = macs - self.described.keys()
            if unknown - asked or (unknown and now() >= retry_at):
                try:
                    self.described |= await asyncio.to_thread(ec2.branches, sorted(unknown))
                except Ec2Error as error:
                    log.debug("cannot describe branch ENIs: %s", error)
                asked = unknown - self.described.keys()
                failures = failures + 1 if asked else 0
                retry_at = now() + pause(failures + 2, random.random(), longest=600)
            await changed.wait(retry_at if unknown & asked else math.inf)
            await asyncio.sleep(_GATHER_SECONDS)

    async def _until_trunk_is_up(self, claim: Claim) -> None:
        while not self._trunk_is_up():
            trunk = self._state.trunk()
            if now() >= claim.deadline:
                metrics.BRANCH_ERRORS.labels("trunk").inc()
                waited = f"{claim.pod} has a branch ENI, but after {self._timeout:g} s"
                if trunk:
                    cause = f"{waited} no link with the MAC of the trunk {trunk.id} is up"
                    raise NoAddress(cause, "look for the ENA driver's messages in `dmesg`")
                cause = f"{waited} EC2 shows no trunk ENI on this node"
                raise NoAddress(cause, "see `kubectl describe node`, and `ipamctl doctor`")
            if not trunk:
                self._resync()
            await asyncio.sleep(_POLL_SECONDS)

    def _refuse_if_taken(self, claim: Claim, branch: Branch) -> None:
        state, addresses = self._state, claim.placement.branch_addresses
        clashes = [
            (f"VLAN {branch.vlan}", str(each))
            for each in state.allocations.values()
            if each.branch and each.branch.vlan == branch.vlan
        ]
        for address in addresses:
            if holder := state.holder_of(address):
                clashes.append((str(address), str(holder)))
            for eni in state.attached_enis():
                if address in (eni.address, state.instance.address6) or eni.holds(address):
                    clashes.append((str(address), "this node"))
                    self._resync()  # EC2 may have taken the address from the ENI since
        if clashes:
            metrics.BRANCH_ERRORS.labels("annotation").inc()
            what, owner = clashes[0]
            raise NoAddress(
                f"the branch ENI in the annotation of {claim.pod} claims {what}, which {owner} has",
                "delete the pod, so that the controller makes it a new branch",
            )

    def _resync(self) -> None:
        if now() >= self._resynced_at + _RESYNC_SECONDS:
            self._resynced_at = now()
            self._state.request_resync()
