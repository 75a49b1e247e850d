"""Finds the node's processes. The aws-node pod sees none of them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


def processes_named(name: str) -> Iterator[tuple[Path, list[str]]]:
    """The folder in /proc and the command line of each, if it is in our network namespace."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # the process may exit while we read
            words = (process / "cmdline").read_text(errors="replace").split("\0")
            if Path(words[0]).name == name and (process / "ns/net").samefile("/proc/self/ns/net"):
                yield process, words
