"""Installs the files at start, and puts them right whenever they change while the daemon runs."""

import asyncio
import contextlib
import logging
import math
import os
import time
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path

from ipamd import metrics
from ipamd.config import Settings
from ipamd.errors import Problem, SettingsError, some
from ipamd.install import chain, conflist
from ipamd.install.folders import FolderDeleted
from ipamd.install.inotify import FolderWatch
from ipamd.install.layout import COMPANIONS, FOLDER, OTHER_PLUGINS, PLUGIN
from ipamd.install.programs import Programs

log = logging.getLogger(__name__)

# Another program may be writing a file in place. Wait for a pause in the writes, a few times.
_QUIET_SECONDS, _QUIET_TRIES = 0.2, 5
# inotify does not report a mount, so the files' sizes and times are also compared this often.
_RECHECK_SECONDS = 60.0
_WITHOUT_INOTIFY_SECONDS = 5.0
_LONGEST_RETRY_SECONDS = 5.0


class FileRepair:
    def __init__(self, settings: Settings) -> None:
        self.problem: Problem | None = None  # why a runtime cannot start pods with these files
        self._settings = settings
        self._programs = Programs(settings)
        self._changed, self._configure, self._configured = (asyncio.Event() for _ in range(3))
        self._folder_deleted = asyncio.Event()
        self._stopped = False
        # What `_status` gave when each group of files was last found to be right. It is read before
        # the comparison, so that a change during the comparison is not missed.
        self._needed_status: object = None
        self._conflist_status: object = None
        self._others_status: object = None
        self._conflist_as_left = 0
        self._others_failed_at = -math.inf
        self._description = ""

    async def start(self) -> None:
        """Installs all but the configuration. Raises only for a wrong setting."""
        try:
            await asyncio.to_thread(self._repair_needed, with_conflist=False)
            conflist.make_folder(self._settings)
        except SettingsError:
            raise
        except Problem as problem:
            self._note(problem)
        else:
            await asyncio.to_thread(self._repair_others)

    async def configure(self) -> None:
        """Lets `run` write the configuration, which makes the Node ready. Waits until it has."""
        self._configure.set()
        self._changed.set()
        await self._configured.wait()

    async def guard(self) -> None:
        """Raises once a mounted folder has been deleted, so that the daemon stops."""
        await self._folder_deleted.wait()
        assert self.problem
        raise self.problem

    def stop(self) -> None:
        """Another network plugin may be about to install its files under the same names."""
        self._stopped = True

    async def run(self, report: Callable[[Problem | None], Awaitable[None]]) -> None:
        """Reports `problem` after each attempt."""
        retry = 0.0
        with contextlib.closing(FolderWatch(self._changed.set)) as watch:
            while not self._stopped:
                self._changed.clear()
                watch.add(self._folders())
                await self._repair()
                await report(self.problem)
                if not self.problem:
                    await asyncio.to_thread(self._repair_others)
                retry = min(2 * retry or 0.5, _LONGEST_RETRY_SECONDS) if self.problem else 0
                if retry:  # a failed attempt causes events itself, so do not wait for one
                    await asyncio.sleep(retry)
                else:
                    is_watched = watch.add(self._folders())  # the repair may have made folders
                    await self._wait(_RECHECK_SECONDS if is_watched else _WITHOUT_INOTIFY_SECONDS)

    async def _wait(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), seconds)
        for _ in range(_QUIET_TRIES):
            if not (self._changed.is_set() and self._configured.is_set()):
                break
            self._changed.clear()
            await asyncio.sleep(_QUIET_SECONDS)

    async def _repair(self) -> None:
        with_conflist = self._configure.is_set()
        try:
            written = await asyncio.to_thread(self._repair_needed, with_conflist)
        except FolderDeleted as problem:
            self.problem = problem
            self._folder_deleted.set()
        except Problem as problem:
            self._note(problem)
        else:
            self._note(None)
            if self._configured.is_set():
                _count(written)
            if with_conflist:
                self._configured.set()

    def _repair_needed(self, with_conflist: bool) -> list[Path]:
        programs, written = self._programs, []
        called = conflist.called_plugins(self._settings)
        paths = [programs.folder / name for name in sorted({PLUGIN, *COMPANIONS, *called})]
        needed = _status([*paths, *_below(programs.folder / FOLDER)]), _mount_flags(programs.folder)
        if needed != self._needed_status or self.problem:
            written += programs.install_needed(called)
            self._needed_status = None if written else needed
        folder = Path(self._settings.conf_folder)
        status = needed, _conflists(folder)
        if with_conflist and (status != self._conflist_status or self.problem or written):
            rewritten = conflist.write(self._settings)
            self._conflist_status = None if written or rewritten else status
            # What we want in it also changes when the last pod with a bandwidth limit has gone.
            written += rewritten if status[1] != self._conflist_as_left else []
            self._conflist_as_left = _conflists(folder)
            self._describe(conflist.read(conflist.location(folder)))
        return written

    def _repair_others(self) -> None:
        """No pod needs these, so a failure does not affect readiness."""
        status = _status(self._programs.folder / name for name in OTHER_PLUGINS)
        if (
            status == self._others_status
            or time.monotonic() < self._others_failed_at + _RECHECK_SECONDS / 2
        ):
            return
        try:
            written = self._programs.install_others()
        except Problem as problem:
            metrics.ERRORS.labels("files").inc()
            if self._others_failed_at == -math.inf:
                log.warning("some reference plugins are missing, since %s", problem)
            self._others_failed_at = time.monotonic()
            return
        if self._configured.is_set() and self._others_failed_at == -math.inf:
            _count(written)
        self._others_status, self._others_failed_at = None if written else status, -math.inf

    def _folders(self) -> list[Path]:
        runtimes = (Path(top) for top, _, _ in os.walk(self._programs.folder / FOLDER))
        return [self._programs.folder, Path(self._settings.conf_folder), *runtimes]

    def _note(self, problem: Problem | None) -> None:
        if problem:
            metrics.ERRORS.labels("files").inc()
            # The cause may name another file at each attempt.
            if not self.problem or self.problem.remedy != problem.remedy:
                log.error("%s. ipamd is not ready, and keeps trying", problem)
        elif self.problem:
            log.info("the plugin's files are in place now")
        self.problem = problem

    def _describe(self, document: chain.Json) -> None:
        added = [e["type"] for e in chain.added_by_others(self._settings, document).values()]
        has_portmap = any(entry["type"] == "portmap" for entry in document.get("plugins", ()))
        before, self._description = self._description, f"{added} {has_portmap}"
        if before == self._description:
            return
        if added:
            log.info("keeping what others added to the network configuration: %s", ", ".join(added))
        if not has_portmap:
            log.warning(
                "hostPort will not work: put the portmap plugin in %s", self._programs.folder
            )


def _count(written: list[Path]) -> None:
    if written:
        metrics.REPAIRS.labels("file").inc(len(written))
        log.warning("repaired %s, which had been changed or deleted", some(written))


def _conflists(folder: Path) -> int:
    return _status([*conflist.configurations(folder), conflist.location(folder)])


def _below(folder: Path) -> list[str]:
    return [os.path.join(top, name) for top, _, names in os.walk(folder) for name in names]


def _status(paths: Iterable[Path | str]) -> int:
    """A number that changes if any of the files does. No file is read."""
    found = []
    for path in paths:
        try:
            now = os.stat(path)
            found.append((path, now.st_dev, now.st_ino, now.st_size, now.st_ctime_ns))
        except OSError:
            found.append((path, 0, 0, 0, 0))
    return hash(tuple(found))


def _mount_flags(folder: Path) -> int:
    try:
        return os.statvfs(folder).f_flag
    except OSError:
        return 0
