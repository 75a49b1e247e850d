"""How clients talk to the supervisor: one JSON request and one reply on each connection.

A reply may carry a file descriptor. That is how a client gets a socket from inside the lab.
"""

import json
import os
import socket
import struct
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ipamd.errors import Problem
from ipamd.lab.folder import StateFolder

_CREDENTIALS = struct.Struct("iII")


class NotRunning(Problem):
    def __init__(self, folder: StateFolder) -> None:
        super().__init__(f"no lab is running in {folder.path}", "start one with `ipamctl lab up`")


def supervisor_pid(folder: StateFolder) -> int:
    """The supervisor's process ID as the caller sees it. Works even if the supervisor hangs."""
    with _connect(folder) as connection:
        peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(peer)
    if uid != os.geteuid():
        raise _other_user(folder)
    if pid == 0:
        raise Problem("the lab cannot be driven from inside itself", "run this on the machine")
    return int(pid)


def request(folder: StateFolder, operation: str, /, **arguments: Any) -> Any:
    message = json.dumps([operation, arguments], default=str).encode()
    with _connect(folder) as connection:
        try:
            connection.sendall(message)
            connection.shutdown(socket.SHUT_WR)
            head, descriptors, _, _ = socket.recv_fds(connection, 4096, 1)
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            reply = json.loads(head + _read_all(connection))
        except (ConnectionError, ValueError):
            raise NotRunning(folder) from None
    if "problem" in reply:
        raise Problem(*reply["problem"])
    return socket.socket(fileno=descriptors[0]) if descriptors else reply["value"]


def answer(connection: socket.socket, operations: Mapping[str, Callable[..., object]]) -> None:
    with connection, suppress(ConnectionError):
        if not (message := _read_all(connection)):
            return
        reply: dict[str, object]
        try:
            operation, arguments = json.loads(message)
            value = operations[operation](**arguments)
            if isinstance(value, socket.socket):
                with value:
                    socket.send_fds(connection, [b"{}"], [value.fileno()])
                return
            reply = {"value": value}
        except Problem as problem:
            reply = {"problem": [problem.cause, problem.remedy]}
        except OSError as error:
            reply = {"problem": [f"the kernel refused the lab: {error}", "see docs/lab.md"]}
        except Exception:  # noqa: BLE001 - it goes to the client, which would otherwise see EOF
            reply = {"problem": ["the lab has a bug", f"please report:\n{traceback.format_exc()}"]}
        connection.sendall(json.dumps(reply, default=_encode).encode())


def _encode(value: object) -> object:
    return vars(value) if hasattr(value, "__dataclass_fields__") else str(value)


def _connect(folder: StateFolder) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        with folder.socket_address() as address:
            connection.connect(address)
    except OSError as error:
        connection.close()
        if isinstance(error, PermissionError):
            raise _other_user(folder) from None
        raise NotRunning(folder) from None
    return connection


def _other_user(folder: StateFolder) -> Problem:
    return Problem(
        f"{folder.path} is another user's", "be that user, or set ROUTED_ENI_LAB_DIR to your own"
    )


def _read_all(connection: socket.socket) -> bytes:
    return b"".join(iter(lambda: connection.recv(65536), b""))
