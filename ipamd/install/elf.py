"""Reads which loader a program names, without running patchelf. See elf(5)."""

import contextlib
import os
import struct
from pathlib import Path

_PT_INTERP = 3


def loader_of(path: Path) -> bytes:
    """Empty for a static program, and for anything but a 64-bit little-endian program."""
    unreadable = (OSError, OverflowError, ValueError, struct.error)
    if path.is_file():
        with contextlib.suppress(*unreadable), path.open("rb") as file:
            magic, table, count = struct.unpack("<4s28xQ16xH", file.read(58))
            file.seek(table)
            for _ in range(count if magic == b"\x7fELF" else 0):
                kind, offset = struct.unpack("<I4xQ40x", file.read(56))
                if kind == _PT_INTERP:
                    return os.pread(file.fileno(), 4096, offset).partition(b"\0")[0]
    return b""
