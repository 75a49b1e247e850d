"""Turns one step of the pool's plan into EC2 calls, which run in threads."""

import asyncio
import logging
import random
import uuid
from collections.abc import Callable
from datetime import UTC, datetime

from ipamd.aws.ec2 import Ec2
from ipamd.errors import ENI_IN_USE, Ec2Error
from ipamd.model import Attachment, Eni
from ipamd.pool.backoff import pause
from ipamd.pool.pool import Reply
from ipamd.pool.steps import (
    Assign,
    AssignPrefix6,
    Attach,
    Create,
    Describe,
    Reclaim,
    Remove,
    SetDeleteOnTermination,
    Step,
    Unassign,
)

log = logging.getLogger(__name__)

# EC2 takes about this long to finish a detach, and an earlier delete would only waste a call.
_DETACH_SECONDS = 3.0
_DELETE_ATTEMPTS = 6
_CREATE_ATTEMPTS = 8


class Ec2Steps:
    def __init__(self, ec2: Ec2, describe: Callable[[bool], list[Eni]]) -> None:
        self._ec2 = ec2
        self._describe = describe
        self._last_bug = ""

    async def run(self, step: Step, attachment: Attachment | None) -> Reply:
        """`attachment` is that of the step's ENI. Raises Ec2Error."""
        try:
            return await self._run(step, attachment)
        except Ec2Error:
            raise
        except Exception as bug:  # the pool's state is intact, so this need not end the daemon
            if repr(bug) != self._last_bug:
                log.exception("%s met a bug", step)
            self._last_bug = repr(bug)
            raise Ec2Error(
                f"ipamd met a bug ({bug!r})",
                "report it, with ipamd's log",
                code="Bug",
                transient=True,
                uncertain=True,
            ) from None

    async def _run(self, step: Step, attachment: Attachment | None) -> Reply:
        ec2, call = self._ec2, asyncio.to_thread
        match step:
            case Describe(with_detached):
                return await call(self._describe, with_detached)
            case Assign(eni_id, count, prefixes):
                return await call(ec2.assign, eni_id, count, prefixes)
            case AssignPrefix6(eni_id, wanted):
                return await call(ec2.assign_prefix6, eni_id, wanted)
            case Reclaim(eni_id, block):
                return await call(ec2.reclaim, eni_id, block)
            case Create():
                return await self._create(step)
            case Attach(eni_id, place):
                return await call(ec2.attach, eni_id, place)
            case Unassign(eni_id, blocks):
                await call(ec2.unassign, eni_id, blocks)
            case SetDeleteOnTermination(eni_id):
                assert attachment
                await call(ec2.set_delete_on_termination, eni_id, attachment)
            case Remove(eni_id):
                await self._remove(eni_id, attachment)
        return None

    async def _create(self, step: Create) -> Eni:
        """If a reply was lost, the ENI may exist. Only a retry with the same token is safe then."""
        token, at = str(uuid.uuid4()), datetime.now(UTC)
        failures, lost = 0, False
        while True:
            try:
                return await asyncio.to_thread(
                    self._ec2.create,
                    step.count,
                    step.prefixes,
                    token,
                    at,
                    step.subnet.id,
                    step.pool,
                    step.groups,
                )
            except Ec2Error as error:
                failures += 1
                error.uncertain = lost = lost or error.uncertain
                if not (lost and error.transient and failures < _CREATE_ATTEMPTS):
                    raise
            await asyncio.sleep(pause(failures, random.random(), longest=4))

    async def _remove(self, eni_id: str, attachment: Attachment | None) -> None:
        if attachment:
            await asyncio.to_thread(self._ec2.detach, attachment)
            await asyncio.sleep(_DETACH_SECONDS)
        failures = 0
        while True:
            try:
                return await asyncio.to_thread(self._ec2.delete, eni_id)
            except Ec2Error as error:
                failures += 1
                if error.code != ENI_IN_USE or failures == _DELETE_ATTEMPTS:
                    error.uncertain |= attachment is not None  # the detach did happen
                    raise
            await asyncio.sleep(pause(failures + 1, random.random()))
