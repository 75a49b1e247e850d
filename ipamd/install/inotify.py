"""Tells an event loop that something has changed in some folders. Python has no inotify module."""

import asyncio
import contextlib
import ctypes
import os
from collections.abc import Callable, Iterable
from pathlib import Path

# See inotify(7): IN_MODIFY, IN_ATTRIB, IN_CLOSE_WRITE, IN_MOVED_FROM, IN_MOVED_TO, IN_CREATE,
# IN_DELETE, IN_DELETE_SELF and IN_MOVE_SELF. To run or read a file causes none of these.
_CHANGES = 0x2 | 0x4 | 0x8 | 0x40 | 0x80 | 0x100 | 0x200 | 0x400 | 0x800
# The pause between reads, so that constant writes cannot keep the event loop busy.
_REST_SECONDS = 0.05
_libc = ctypes.CDLL(None)


class FolderWatch:
    def __init__(self, on_change: Callable[[], object]) -> None:
        self._on_change = on_change
        self._loop = asyncio.get_running_loop()
        self._descriptor = -1

    def add(self, folders: Iterable[Path]) -> bool:
        """Returns whether all are watched. The host may have used up its inotify instances."""
        if self._descriptor < 0:
            self._descriptor = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            self._listen()
        watches = [_libc.inotify_add_watch(self._descriptor, bytes(f), _CHANGES) for f in folders]
        return -1 not in watches

    def close(self) -> None:
        if self._descriptor >= 0:
            self._loop.remove_reader(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = -1

    def _listen(self) -> None:
        if self._descriptor >= 0:
            self._loop.add_reader(self._descriptor, self._read)

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self._descriptor, 1 << 16)
        self._loop.remove_reader(self._descriptor)
        self._loop.call_later(_REST_SECONDS, self._listen)
        self._on_change()
