"""The node's daemon as ipamctl meets it: its report, its settings and its lock.

It is asked with the plugin's own small client, since importing grpcio is slow.
"""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cni import grpc
from ipamd.errors import Problem

Report = dict[str, Any]

FOLDER = Path(grpc.SOCKET_PATH).parent
SETTINGS = FOLDER / "settings.json"


def report(socket: str = grpc.SOCKET_PATH, timeout: float = 5) -> Report:
    try:
        reply = grpc.call(socket, b"/routedeni.v1.Ipamd/Report", b"", timeout)
    except PermissionError:
        raise Problem(f"{socket} is not open to this user", "run this as root") from None
    except OSError as error:
        raise Problem(
            f"ipamd does not answer at {socket} ({error.strerror or error})",
            "`ipamctl doctor` checks the node without it"
            if FOLDER.is_dir()
            else "run this on a node or in its aws-node pod, and read the daemon's log",
        ) from None
    return dict(json.loads(grpc.decode(reply)[1][1]))


def environment() -> dict[str, str]:
    """The settings that the last daemon was given; where none has run, the caller's."""
    try:
        return {name: str(value) for name, value in json.loads(SETTINGS.read_bytes()).items()}
    except FileNotFoundError:
        return dict(os.environ)
    except (OSError, ValueError, AttributeError) as error:
        raise Problem(
            f"{SETTINGS} does not hold the daemon's settings ({error})",
            "restart ipamd, which writes it; or delete it, and give the settings as variables",
        ) from None


@contextlib.contextmanager
def kept_out() -> Iterator[bool]:
    """Holds the daemon's lock, so that none starts meanwhile. False if a daemon has it."""
    if not FOLDER.is_dir():
        yield True
        return
    folder = os.open(FOLDER, os.O_RDONLY)
    try:
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = True
        except BlockingIOError:
            held = False
        yield held
    finally:
        os.close(folder)
