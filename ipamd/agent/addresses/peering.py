"""Asks EC2 for the CIDRs of peered VPCs, to exclude them from SNAT. Metadata does not have them."""

import asyncio
import logging
import random

from ipamd import metrics
from ipamd.agent.addresses.node_state import NodeState
from ipamd.aws.ec2 import Ec2
from ipamd.errors import Ec2Error
from ipamd.pool.backoff import pause

log = logging.getLogger(__name__)

_SECONDS = 600.0


async def watch(ec2: Ec2, state: NodeState) -> None:
    failures = 0
    while True:
        try:
            cidrs = await asyncio.to_thread(ec2.peered_cidrs)
        except Ec2Error as error:
            metrics.ERRORS.labels("peering").inc()
            log.log(logging.DEBUG if failures else logging.WARNING, "%s", error)
            failures += 1
            await asyncio.sleep(pause(failures + 1, random.random(), longest=_SECONDS))
            continue
        failures = 0
        if cidrs != state.instance.peered_cidrs:
            log.info("peered VPCs, excluded from SNAT: %s", ", ".join(map(str, cidrs)) or "none")
            state.set_peered_cidrs(cidrs)
        await asyncio.sleep(_SECONDS * random.uniform(0.5, 1.5))
