"""Deletes leaked ENIs. A node leaks one if it dies between a detach and a delete, for example."""

import asyncio
import logging
import random
from datetime import UTC, datetime

from ipamd import metrics
from ipamd.aws.ec2 import Ec2
from ipamd.errors import ENI_IN_USE, ENI_NOT_FOUND, THROTTLED, Ec2Error

log = logging.getLogger(__name__)

# Every node sweeps, so each deletes only a few, at random, and sweeps less often when throttled.
_MOST_DELETES = 5
_MOST_PERIODS = 8


async def sweep_for_ever(ec2: Ec2, period: float) -> None:
    periods, last_code = 1, ""
    # Nodes that start together sweep at different times.
    await asyncio.sleep(period * random.uniform(0.1, 1.1))
    while True:
        try:
            await asyncio.to_thread(_sweep, ec2)
            periods, last_code = 1, ""
        except Ec2Error as error:
            metrics.ERRORS.labels("leak sweep").inc()
            level = logging.DEBUG if error.code == last_code else logging.WARNING
            log.log(level, "the sweep for leaked ENIs stopped: %s", error)
            last_code = error.code
            if error.code == THROTTLED:
                periods = min(2 * periods, _MOST_PERIODS)
        await asyncio.sleep(period * periods * random.uniform(0.5, 1.5))


def _sweep(ec2: Ec2) -> None:
    leaked = ec2.leaked(datetime.now(UTC))
    for eni_id in random.sample(leaked, min(len(leaked), _MOST_DELETES)):
        try:
            ec2.delete(eni_id)
            log.info("deleted %s, which another node had left detached", eni_id)
        except Ec2Error as error:
            # Another node may have got there first, or attached it.
            if error.code not in (ENI_IN_USE, ENI_NOT_FOUND):
                raise
