"""Runs the daemon's background tasks, so that a bug in one of them does not stop pods starting."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable, Mapping

from ipamd import metrics
from ipamd.agent.wakeup import now
from ipamd.pool.backoff import pause

log = logging.getLogger(__name__)

Job = Callable[[], Awaitable[object]]

# A task that ran this long before it failed is restarted after the shortest pause again.
_HEALTHY_SECONDS = 60.0


class Supervisor:
    def __init__(self) -> None:
        self._tasks: list[asyncio.Task[None]] = []
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def start(self, jobs: Mapping[str, Job]) -> None:
        """Runs each job until it returns. After an exception, it is called again."""
        for name, job in jobs.items():
            self._tasks.append(asyncio.create_task(_restarting(name, job), name=name))

    def start_critical(self, jobs: Mapping[str, Job]) -> None:
        """For jobs whose exception must stop the daemon."""
        for name, job in jobs.items():
            self._tasks.append(asyncio.create_task(self._once(job), name=name))

    async def until_failure(self) -> None:
        """Raises the first exception of a critical job."""
        await self._failure

    async def _once(self, job: Job) -> None:
        try:
            await job()
        except Exception as error:  # noqa: BLE001 (`until_failure` raises it)
            if not self._failure.done():
                self._failure.set_exception(error)


async def _restarting(name: str, job: Job) -> None:
    failures, last_error = 0, ""
    while True:
        began = now()
        try:
            await job()
            return
        except Exception as error:
            metrics.ERRORS.labels(name).inc()
            failures = 1 if now() - began > _HEALTHY_SECONDS else failures + 1
            seconds = pause(failures, random.random())
            log.error(
                "the task %r failed with %r, and restarts in %.1f s; report this, with this log",
                *(name, error, seconds),
                exc_info=repr(error) != last_error,
            )
            last_error = repr(error)
        await asyncio.sleep(seconds)
