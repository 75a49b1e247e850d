"""Creates the file of a support bundle."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ipamd.errors import Problem, printable


@contextlib.contextmanager
def created(path: Path) -> Iterator[BinaryIO]:
    """A new file that only its owner can read. If the block raises, the file is deleted."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            with open(descriptor, "wb") as file:
                yield file
        except BaseException:
            path.unlink()
            raise
    except OSError as error:
        cause = f"cannot write {printable(path)} ({error.strerror})"
        raise Problem(cause, "give another path") from None
