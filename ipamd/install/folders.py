"""What can be wrong with a folder that we install in."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from ipamd.errors import Problem, SettingsError

_NOT_A_FOLDER = (errno.ENOENT, errno.ENOTDIR, errno.EEXIST, errno.ELOOP, errno.ENAMETOOLONG)


class FolderDeleted(Problem):
    """The host has deleted a folder that is mounted here. Only a new container sees a new one."""


@contextlib.contextmanager
def writing_in(folder: Path, setting: str) -> Iterator[None]:
    """Makes the folder. Raises SettingsError if the path cannot be one, and otherwise Problem."""
    kind: type[Problem] = SettingsError
    try:
        folder.mkdir(parents=True, exist_ok=True)
        kind = Problem
        yield
    except OSError as error:
        if _is_deleted(folder):
            raise FolderDeleted(
                f"the host has deleted the folder that is mounted at {folder}", "start ipamd again"
            ) from None
        reason = f"{error.strerror}: {error.filename}" if error.filename else error.strerror
        raise (kind if error.errno in _NOT_A_FOLDER else Problem)(
            f"cannot install in {folder} ({reason})",
            f"{setting} must be a writable folder that has room",
        ) from None


def require_executable(folder: Path) -> None:
    if os.statvfs(folder).f_flag & os.ST_NOEXEC:
        raise Problem(
            f"{folder} is mounted noexec, so the container runtime cannot run any plugin there",
            "mount it with exec and restart ipamd, or give the runtime and ipamd another folder",
        )


def _is_deleted(folder: Path) -> bool:
    try:
        return folder.stat().st_nlink == 0
    except OSError:
        return False
