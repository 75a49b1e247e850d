"""Runs the daemon's background tasks, so that a bug in one of them does not stop pods starting."""

import asyncio
import logging
import math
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

    def start(self, jobs: Mapping[str, Job], attempts: float = math.inf) -> None:
        """Runs each job until it returns. After an exception, the job is called again.

        If a job fails `attempts` times in a row, `until_failure` raises its exception.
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
                await job()
                return
            except Exception as error:
                failures = 1 if now() - began > _HEALTHY_SECONDS else failures + 1
                if failures >= attempts:
                    if not self._failure.done():
                        self._failure.set_exception(error)
                    return
                metrics.ERRORS.labels(name).inc()
                message = "the task %r failed with %r, and restarts; report this, with this log"
                log.error(message, name, error, exc_info=repr(error) != last_error)
                last_error = repr(error)
            await asyncio.sleep(pause(failures, random.random()))
