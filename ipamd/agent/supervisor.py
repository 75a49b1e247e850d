"""Runs the daemon's background tasks, so that a bug in one of them does not stop pods starting.

If the host runs out of something for a while, a task or a step of the start waits for it.
"""

import asyncio
import logging
import math
import random
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

from ipamd import metrics
from ipamd.agent.wakeup import now
from ipamd.errors import is_host_shortage
from ipamd.pool.backoff import pause

log = logging.getLogger(__name__)

Job = Callable[[], Awaitable[object]]
_T = TypeVar("_T")

# A task that ran this long before it failed is restarted after the shortest pause again.
_HEALTHY_SECONDS = 60.0
# Trying again costs little, and pods may be waiting.
_LONGEST_SHORTAGE_PAUSE = 4.0


class Supervisor:
    def __init__(self) -> None:
        self._tasks: list[asyncio.Task[None]] = []
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def start(self, jobs: Mapping[str, Job], attempts: float = math.inf) -> None:
        """Runs each job until it returns. After an exception, the job is called again.

        If a job fails `attempts` times in a row, `until_failure` raises its exception. A shortage
        on the host does not count as a failure.
        """
        for name, job in jobs.items():
            metrics.ERRORS.labels(name)
            self._tasks.append(asyncio.create_task(self._run(name, job, attempts), name=name))

    async def until_failure(self) -> None:
        await self._failure

    async def _run(self, name: str, job: Job, attempts: float) -> None:
        failures, last_error = 0, ""
        while True:
            began = now()
            try:
                await despite_shortages(name, job)
                return
            except Exception as error:
                failures = 1 if now() - began > _HEALTHY_SECONDS else failures + 1
                if failures >= attempts:
                    if not self._failure.done():
                        self._failure.set_exception(error)
                    return
                metrics.ERRORS.labels(name).inc()
                if repr(error) != last_error or failures == 1:
                    message = "the task %r failed with %r, and restarts; report this, with this log"
                    log.exception(message, name, error)
                last_error = repr(error)
            await asyncio.sleep(pause(failures, random.random()))


async def despite_shortages(
    name: str, job: Callable[[], Awaitable[_T]], tell: Callable[[str], None] = lambda _: None
) -> _T:
    """Calls the job again for as long as it fails for a shortage. `tell` gets each new cause."""
    failures, last_error = 0, ""
    while True:
        began = now()
        try:
            return await job()
        except Exception as error:
            if not is_host_shortage(error):
                raise
            failures = 1 if now() - began > _HEALTHY_SECONDS else failures + 1
            metrics.ERRORS.labels(name).inc()
            if str(error) != last_error or failures == 1:
                log.warning("the task %r waits, and will try again: %s", name, error)
                tell(str(error))
            last_error = str(error)
        await asyncio.sleep(min(pause(failures, random.random()), _LONGEST_SHORTAGE_PAUSE))
