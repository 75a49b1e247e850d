"""Keeps the security groups and the tags of the node's ENIs as they should be.

No pod waits for either, so they are not steps of the pool: a refusal here delays nothing.
"""

import asyncio
import logging
import math
import random
from collections.abc import Awaitable, Callable

from ipamd import metrics
from ipamd.agent.addresses.events import EnisChanged
from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.wakeup import now
from ipamd.aws.ec2 import Ec2
from ipamd.errors import ENI_NOT_FOUND, THROTTLED, Ec2Error
from ipamd.model import Eni
from ipamd.pool.backoff import pause
from ipamd.pool.subnets import with_outdated_groups

log = logging.getLogger(__name__)

# The longest pause after a failure that will pass, and after one that will last.
_GROUPS_SECONDS = (10.0, 60.0)
_TAGS_SECONDS = (300.0, 3600.0)
_THROTTLED_DOUBLINGS = 6


async def follow_primary_groups(ec2: Ec2, state: NodeState) -> None:
    """Gives the ENIs of the node's pool the primary ENI's security groups."""

    async def set_groups(eni: Eni) -> None:
        groups = state.primary_groups()
        await asyncio.to_thread(ec2.set_groups, eni.id, groups)
        state.set_groups(eni.id, groups)
        log.info("%s now has the primary ENI's groups: %s", eni.id, ", ".join(sorted(groups)))

    def outdated() -> list[Eni]:
        return with_outdated_groups(state.staying_enis())

    # The groups that the last daemon stored may no longer be the primary ENI's.
    described = state.events.wakeup(EnisChanged)
    while state.needs_resync:
        await described.wait(math.inf)
    await _keep(state, "security groups", outdated, set_groups, _GROUPS_SECONDS)


async def add_missing_tags(ec2: Ec2, state: NodeState) -> None:
    """Tags the ENIs that we did not create with today's settings, the primary among them."""

    async def tag(eni: Eni) -> None:
        keys = sorted(ec2.missing_tags(eni.id))
        await asyncio.to_thread(ec2.tag, eni.id)
        log.info("tagged %s with %s", eni.id, ", ".join(keys))

    def untagged() -> list[Eni]:
        return [eni for eni in state.staying_enis() if ec2.missing_tags(eni.id)]

    await _keep(state, "tags", untagged, tag, _TAGS_SECONDS)


async def _keep(
    state: NodeState,
    what: str,
    wrong: Callable[[], list[Eni]],
    correct: Callable[[Eni], Awaitable[None]],
    longest: tuple[float, float],
) -> None:
    changed = state.events.wakeup(EnisChanged)
    # By ENI: its last error, how often that has come, and when to try again.
    failed: dict[str, tuple[Ec2Error, int, float]] = {}
    while True:
        enis = wrong()
        failed = {eni.id: failed[eni.id] for eni in enis if eni.id in failed}
        due = next((e for e in enis if e.id not in failed or failed[e.id][2] <= now()), None)
        if due is None:
            await changed.wait(min((at for _, _, at in failed.values()), default=math.inf))
            continue
        try:
            await correct(due)
            failed.pop(due.id, None)
        except Ec2Error as refusal:
            last, times, _ = failed.get(due.id, (refusal, 0, 0))
            error = refusal.repeated(times := times + 1)
            metrics.ERRORS.labels(what).inc()
            known = times > 1 and last.transient == error.transient
            level = logging.DEBUG if known or error.code == ENI_NOT_FOUND else logging.WARNING
            log.log(level, "cannot update the %s of %s: %s", what, due.id, error)
            if error.transient:
                # A throttled call starts with a longer pause, since many nodes are making it.
                doublings = _THROTTLED_DOUBLINGS if error.code == THROTTLED else 1
                seconds = pause(times + doublings, random.random(), longest[0])
            else:
                seconds = longest[1] * random.uniform(0.5, 1)
            failed[due.id] = error, times, now() + seconds
