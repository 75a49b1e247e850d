"""Copies plugins to the host, and decides whether a host's own reference plugin may stay."""

import errno
import filecmp
import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

from ipamd.install import elf
from ipamd.install.layout import CNI_VERSION, FOLDER, LOADER, PLUGIN, on_host
from ipamd.store import files

# Every plugin that we install gets this modification time, 2001-09-09 01:46:40 UTC. Its content
# cannot tell that it is ours, since most are copied as their makers built them.
_OUR_TIME = 1_000_000_000
_OUR_LOADER = re.compile(rf"/{re.escape(FOLDER)}/([0-9a-f]+)/{re.escape(LOADER)}$".encode())
_MODE = 0o755
_RELEASE = re.compile(rb"plugin v?(\d+)\.(\d+)\.(\d+)")
_NEWEST_VERSION = re.compile(rb"versions supported:.* (\d+)\.(\d+)\.(\d+)")
_NOT_A_PROGRAM = (errno.ENOEXEC, errno.EIO, errno.ELIBBAD)
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGTRAP, signal.SIGABRT)
# What a shell, a loader or Go's runtime says when the fault is in our container, not in the file.
_LACKS_SOMETHING = re.compile(rb"not found|cannot open shared|failed to create|out of memory")


def copy_if_changed(source: Path, path: Path) -> bool:
    """Returns whether it wrote the file."""
    if is_copy(source, path):
        return False
    with source.open("rb") as original, files.replacing(path, _MODE) as file:
        shutil.copyfileobj(original, file)
        file.flush()
        os.utime(file.fileno(), (_OUR_TIME, _OUR_TIME))
    return True


def is_copy(source: Path, path: Path) -> bool:
    filecmp.clear_cache()  # it would trust an unchanged size and time
    return (
        path.is_file()
        and path.stat().st_mode & 0o7777 == _MODE
        and filecmp.cmp(source, path, shallow=False)
    )


def is_ours(path: Path) -> bool:
    """Whether the file is a reference plugin that we installed."""
    if path.name == PLUGIN or path.is_symlink() or not path.is_file():
        return False
    return path.stat().st_mtime == _OUR_TIME or runtime_of(path) is not None


def runtime_of(path: Path) -> str | None:
    """The name of the runtime whose loader the program uses, if it uses one of ours."""
    found = _OUR_LOADER.search(elf.loader_of(path))
    return found[1].decode() if found else None


def is_present(path: Path) -> bool:
    """k3s's plugins are links to a path of the host, which our container cannot follow."""
    return path.is_file() or (path.is_symlink() and on_host(path) != path)


def is_broken(path: Path) -> bool:
    """Whether a plugin certainly cannot serve our configuration. In doubt, it is not broken."""
    if not path.is_file():
        return not is_present(path)
    if not path.stat().st_mode & 0o111:
        return True
    try:
        done = _run(path, CNI_COMMAND="VERSION")
    except OSError as error:
        return error.errno in _NOT_A_PROGRAM
    except subprocess.TimeoutExpired:
        return False
    if done.returncode < 0:
        return -done.returncode in _CRASHES
    if done.returncode:
        return not _LACKS_SOMETHING.search(done.stderr)
    try:
        return CNI_VERSION not in json.loads(done.stdout)["supportedVersions"]
    except (ValueError, LookupError, TypeError):
        return True


def should_replace(path: Path, source: Path, bundled: Path, is_called: bool) -> bool:
    """`source` is what we would install at `path`, and `bundled` the same before any patch."""
    if not path.is_file():
        return not is_present(path)
    if is_ours(path):
        return not is_copy(source, path)
    if not path.stat().st_mode & 0o111:
        return is_called  # if no configuration calls it, the host may have turned it off
    if is_copy(source, path):
        return False
    if path.is_symlink():
        return is_broken(path)
    theirs, ours = _about(path), _about(bundled)
    # Some builds do not name their release. A later one speaks later versions of CNI.
    for pattern in (_RELEASE, _NEWEST_VERSION):
        their, our = _numbers(pattern, theirs), _numbers(pattern, ours)
        if their and our and their != our:
            return their < our
    # With the same size, this is our copy with some bytes changed.
    return path.stat().st_size == source.stat().st_size or is_broken(path)


def _about(path: Path) -> bytes:
    """What a reference plugin says about itself when it gets no command."""
    try:
        return _run(path).stderr
    except (OSError, subprocess.TimeoutExpired):
        return b""


def _numbers(pattern: re.Pattern[bytes], text: bytes) -> tuple[int, ...]:
    return tuple(map(int, found.groups())) if (found := pattern.search(text)) else ()


def _run(path: Path, **variables: str) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run([path], input=b"{}", env=variables, capture_output=True, timeout=10)
