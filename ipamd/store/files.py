"""Replaces a file atomically, and renames a damaged one."""

import contextlib
import logging
import os
from pathlib import Path

log = logging.getLogger(__name__)


def replace(path: Path, content: bytes, mode: int = 0o644) -> None:
    # Container runtimes ignore a file that ends in .new, so they never read half a configuration.
    draft = path.with_name(f".{path.name}.new")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
            os.fchmod(file.fileno(), mode)
            file.write(content)
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def set_aside(path: Path, reason: object) -> None:
    aside = path.with_name(path.name + ".damaged")
    log.warning("%s is unusable (%s); it is now %s", path, reason, aside.name)
    path.replace(aside)
