"""Asks EC2 for the CIDRs of peered VPCs, to exclude them from SNAT. Metadata does not have them."""

import asyncio
import logging
import math
import random
from contextlib import suppress

from ipamd import metrics
from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.wakeup import now
from ipamd.aws.ec2 import Ec2
from ipamd.errors import Ec2Error
from ipamd.pool.backoff import pause

log = logging.getLogger(__name__)

_SECONDS = 600.0
_START_SECONDS = 15.0


class Peering:
    def __init__(self, ec2: Ec2, state: NodeState) -> None:
        self._ec2, self._state = ec2, state
        self._due = -math.inf
        self._failures = 0

    async def start(self) -> None:
        """For a node that has stored no CIDRs. Call this before its rules are written.

        Otherwise traffic to peered VPCs gets SNAT for a while, which breaks the open connections
        of ipvlan pods. If EC2 refuses or does not answer, the node starts without the CIDRs.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(_START_SECONDS):
                while (error := await self._read_when_due()) and error.transient:
                    pass

    async def run(self) -> None:
        while True:
            await self._read_when_due()

    async def _read_when_due(self) -> Ec2Error | None:
        await asyncio.sleep(max(self._due - now(), 0))
        try:
            cidrs = await asyncio.to_thread(self._ec2.peered_cidrs)
        except Ec2Error as error:
            metrics.ERRORS.labels("peering").inc()
            log.log(logging.DEBUG if self._failures else logging.WARNING, "%s", error)
            self._failures += 1
            self._due = now() + pause(self._failures + 1, random.random(), longest=_SECONDS)
            return error
        if cidrs != self._state.instance.peered_cidrs:
            log.info("peered VPCs, excluded from SNAT: %s", ", ".join(map(str, cidrs)) or "none")
            self._state.set_peered_cidrs(cidrs)
        self._failures, self._due = 0, now() + _SECONDS * random.uniform(0.5, 1.5)
        return None
