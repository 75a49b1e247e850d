"""Tries what an ADD needs from the host, so that the daemon is not ready while ADDs would fail."""

import asyncio
import logging
import os
from collections.abc import Callable
from pathlib import Path

from ipamd import metrics
from ipamd.agent.wakeup import Wakeup
from ipamd.datapath.pods import veth
from ipamd.errors import Problem

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 2.0


class Trial:
    def __init__(self, folder: Path, try_storing: Callable[[], None]) -> None:
        self.passed_once = asyncio.Event()
        self._folder = folder
        self._try_storing = try_storing
        self._problem: Problem | None = None
        self._add_failed = Wakeup()

    @property
    def problem(self) -> Problem | None:
        if self._problem:
            return self._problem
        try:
            room = os.statvfs(self._folder)
        except OSError as error:
            return Problem(f"cannot use {self._folder} ({error.strerror})", "restart ipamd")
        if room.f_blocks and not room.f_bavail:
            cause = f"the file system of {self._folder} is full"
            return Problem(cause, "delete what fills it; `du -x /run` finds that")
        return None

    def after_failure(self) -> None:
        """For an ADD that the host, or something in the pod, made fail."""
        self._add_failed.notify()

    async def run(self) -> None:
        while True:
            self._note(self._attempt())
            await asyncio.sleep(_PAUSE_SECONDS)
            if not self._problem:
                await self._add_failed.wait()

    def _attempt(self) -> Problem | None:
        try:
            veth.try_out()
            self.passed_once.set()
            self._try_storing()
        except Problem as problem:
            return problem
        except OSError as error:
            return Problem(f"a system call fails ({error})", "check the node's memory and limits")
        return None

    def _note(self, problem: Problem | None) -> None:
        if problem and str(problem) != str(self._problem):
            metrics.ERRORS.labels("trial").inc()
            log.error("not ready, since an ADD would fail: %s", problem)
        elif self._problem and not problem:
            log.info("an ADD can work again")
        self._problem = problem
