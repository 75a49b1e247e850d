"""Replaces a file atomically and durably, and renames a damaged one."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

log = logging.getLogger(__name__)


def replace(path: Path, content: bytes, mode: int = 0o644) -> None:
    with replacing(path, mode) as file:
        file.write(content)


@contextlib.contextmanager
def replacing(path: Path, mode: int) -> Iterator[BinaryIO]:
    """Yields a new file, which then takes the place of `path`."""
    draft = draft_of(path)
    try:
        draft.unlink(missing_ok=True)
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            os.fchmod(file.fileno(), mode)
            yield file
            file.flush()
            os.fsync(file.fileno())  # or else a power cut can leave the new name with no content
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise
    sync(path.parent)


def draft_of(path: Path) -> Path:
    # Container runtimes ignore a file that ends in .new, so they never read half a configuration.
    return path.with_name(f".{path.name}.new")


def sync(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def set_aside(path: Path, reason: object) -> None:
    aside = path.with_name(path.name + ".damaged")
    log.warning("%s is unusable (%s); it is now %s", path, reason, aside.name)
    path.replace(aside)
