"""A lab's state folder. It may hold other files too, so only those named here are touched."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ipamd.errors import Problem
from ipamd.lab import cgroups

_SOCKET = "routed-eni-lab.sock"
_LOCK = "routed-eni-lab.lock"
_LOG = "routed-eni-lab.log"
_CGROUPS = "routed-eni-lab.cgroups"


def default_folder() -> Path:
    if chosen := os.environ.get("ROUTED_ENI_LAB_DIR"):
        return Path(chosen)
    path = Path(tempfile.gettempdir(), f"routed-eni-lab-{os.geteuid()}")
    with suppress(FileNotFoundError):
        if path.lstat().st_uid != os.geteuid():
            raise Problem(f"{path} belongs to another user", "set ROUTED_ENI_LAB_DIR")
    return path


@dataclass(frozen=True)
class StateFolder:
    path: Path

    @property
    def log(self) -> Path:
        return self.path / _LOG

    @property
    def cgroups(self) -> Path:
        return self.path / _CGROUPS

    @contextmanager
    def socket_address(self) -> Iterator[str]:
        """A name for the control socket that fits in 108 bytes, however deep the folder is."""
        descriptor = os.open(self.path, os.O_PATH)
        try:
            yield f"/proc/self/fd/{descriptor}/{_SOCKET}"
        finally:
            os.close(descriptor)

    def claim(self) -> int | None:
        """Take the folder's lock, which lasts as long as the descriptor. None if a lab holds it.

        The lock file records how many folders of the path were created, so `clear` can remove them.
        """
        while True:
            made = sum(not level.exists() for level in (self.path, *self.path.parents))
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = os.open(self.path / _LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(lock)
                return None
            if os.fstat(lock).st_nlink:
                break
            # The previous holder deleted the file after we opened it. Try again.
            os.close(lock)
        if made:
            os.write(lock, str(made).encode())
        cgroups.remove(cgroups.recorded(self.cgroups))
        for name in (_SOCKET, _LOG, _CGROUPS):
            (self.path / name).unlink(missing_ok=True)
        return lock

    def is_used(self) -> bool:
        """Whether a lab is here, or was and has not been cleaned up."""
        return (self.path / _LOCK).exists()

    def clear(self) -> None:
        """Remove what the lab put here. Only for the holder of the lock."""
        made = 0
        with suppress(FileNotFoundError, ValueError):
            made = int((self.path / _LOCK).read_text())
        for name in (_SOCKET, _LOG, _CGROUPS, _LOCK):
            (self.path / name).unlink(missing_ok=True)
        with suppress(OSError):
            for level in (self.path, *self.path.parents)[:made]:
                level.rmdir()
