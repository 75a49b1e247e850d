"""Starts and ends a lab's supervisor, from the outside."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from ipamd.errors import Problem
from ipamd.lab import control, environment
from ipamd.lab.folder import StateFolder
from ipamd.lab.kubernetes.programs import cache_folder

_END_SECONDS = 30


def start(folder: StateFolder, with_cgroups: bool) -> None:
    """Start an empty supervisor that ends with this process, and wait until it listens."""
    if find_spec("moto") is None:
        raise Problem(
            "the lab needs moto, which is not installed",
            "install this package with its lab extra, as routed-eni[lab]",
        )
    environment.check_programs()
    lock = _claim(folder)
    if lock is None:
        raise Problem(
            f"a lab is already running in {folder.path}",
            "end it with `ipamctl lab down`, or set ROUTED_ENI_LAB_DIR to start another",
        )
    try:
        process = _spawn(folder, lock, with_cgroups)
        # Another process may end a detached lab. Reap it then, so that it leaves no zombie.
        threading.Thread(target=process.wait, daemon=True).start()
        while process.returncode is None:
            with suppress(control.NotRunning):
                control.supervisor_pid(folder)
                return
            time.sleep(0.01 * environment.TIMEOUT_FACTOR)
        problem = _start_failure(folder)
        folder.clear()
        raise problem
    finally:
        os.close(lock)


def end(folder: StateFolder) -> None:
    """End the folder's lab, in whatever state it is, and remove its files."""
    deadline = time.monotonic() + _END_SECONDS
    while os.path.isdir(folder.path):
        with suppress(control.NotRunning, ProcessLookupError):
            os.kill(control.supervisor_pid(folder), signal.SIGKILL)
        if not folder.is_used():
            return
        # unshare holds the lock too, and outlives the last process of the lab.
        if (lock := _claim(folder)) is not None:
            folder.clear()
            os.close(lock)
            return
        if time.monotonic() > deadline:
            raise Problem(
                f"the lab in {folder.path} has not ended after {_END_SECONDS} s",
                "resume or end any suspended `ipamctl lab exec`, and try again",
            )
        time.sleep(0.01)


def visible_folders() -> list[str]:
    """The machine's folders that nodes must see, even if they lie under a node's private ones."""
    folders = [str(Path(__file__).parents[2]), sys.prefix, sys.base_prefix, tempfile.gettempdir()]
    with suppress(RuntimeError):  # a user with no home
        folders.append(str(cache_folder()))
    with suppress(FileNotFoundError):
        folders.append(os.getcwd())
    return sorted({os.path.realpath(folder) for folder in folders})


def _claim(folder: StateFolder) -> int | None:
    try:
        return folder.claim()
    except OSError as error:
        raise Problem(
            f"{folder.path} cannot be the lab's state folder: {error.strerror}",
            "set ROUTED_ENI_LAB_DIR to a folder that you can write",
        ) from None


def _spawn(folder: StateFolder, lock: int, with_cgroups: bool) -> subprocess.Popen[bytes]:
    unshare = [environment.program("unshare"), "--net", "--mount", "--pid", "--mount-proc"]
    if os.geteuid() != 0:
        unshare.append("--map-root-user")
    if with_cgroups:
        unshare[:0] = [sys.executable, "-m", "ipamd.lab.cgroups", str(folder.cgroups)]
    myself = os.pidfd_open(os.getpid())
    arguments = json.dumps([str(folder.path), myself, lock])
    try:
        with folder.log.open("xb") as log:
            return subprocess.Popen(
                [*unshare, "--kill-child", sys.executable, "-m", "ipamd.lab.supervisor", arguments],
                env=environment.clean() | {"AWS_EC2_METADATA_DISABLED": "true"},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=(lock, myself),
                start_new_session=True,
            )
    finally:
        os.close(myself)


def _start_failure(folder: StateFolder) -> Problem:
    said = "it was ended"
    with suppress(FileNotFoundError, IndexError):
        said = folder.log.read_text(errors="replace").splitlines()[-1]
    if os.geteuid() != 0:
        return Problem(f"the lab cannot start as an ordinary user here ({said})", "use sudo")
    return Problem(
        f"the lab cannot start ({said})",
        "it needs CAP_SYS_ADMIN and CAP_NET_ADMIN, so a container must be privileged",
    )
