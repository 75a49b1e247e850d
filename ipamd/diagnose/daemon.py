"""Talks to the node's daemon, reads its settings and takes its lock.

This uses the plugin's small gRPC client, because importing grpcio is slow.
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
        return _call(socket, "Report", b"", timeout)
    except PermissionError:
        raise Problem(f"{socket} is not open to this user", "run this as root") from None
    except OSError as error:
        raise Problem(
            f"ipamd does not answer at {socket} ({error.strerror or error})",
            "`ipamctl doctor` checks the node without it"
            if FOLDER.is_dir()
            else "run this on a node or in its aws-node pod, or name a node with --node",
        ) from None


def room_of(report: Report) -> int:
    """How many more pods the node has addresses for. An older daemon does not report it."""
    pool = report["pool"]
    return int(pool.get("room", max(pool["capacity"] - pool["used"], 0)))


def subnets_of(report: Report) -> list[dict[str, Any]]:
    """The subnets that the node takes addresses from. An older daemon reports only its own."""
    node, keys = report["node"], ("id", "cidr", "free", "free_seconds_ago")
    return list(report.get("subnets") or [{key: node[f"subnet_{key}"] for key in keys}])


def explain(
    source: str, destination: str, protocol: str, port: int, dialled: tuple[str, int] | None = None
) -> list[dict[str, Any]]:
    """Asks how policies rule on a connection. Only the daemon knows the pods at both ends.

    `dialled` is the address and port of the Service that leads to the destination.
    """
    question = {"source": source, "destination": destination, "protocol": protocol, "port": port}
    if dialled:
        question["dialled"] = dialled
    try:
        answer = _call(grpc.SOCKET_PATH, "Explain", grpc.encode(1, json.dumps(question).encode()))
    except OSError as error:
        raise Problem(
            f"ipamd, which knows the policies, does not answer ({error.strerror or error})",
            "start it, or trace without a port; its last rules stay in force meanwhile",
        ) from None
    if "cause" in answer:
        raise Problem(answer["cause"], answer["remedy"])
    return list(answer["rulings"])


def flows(cursor: str = "") -> dict[str, Any]:
    """The flows that the daemon has logged since the answer that had this cursor."""
    return _ask("Flows", cursor)


def free(address: str) -> dict[str, Any]:
    return _ask("Free", address)


def _ask(method: str, argument: str) -> dict[str, Any]:
    """Raises Problem if the daemon does not answer, or refuses."""
    try:
        answer = _call(grpc.SOCKET_PATH, method, grpc.encode(1, argument.encode()))
    except OSError as error:
        raise Problem(
            f"ipamd does not answer at {grpc.SOCKET_PATH} ({error.strerror or error})",
            "run this as root, on the node or in its aws-node pod, while ipamd runs",
        ) from None
    if "cause" in answer:
        raise Problem(answer["cause"], answer["remedy"])
    return answer


def sentence(ruling: dict[str, Any]) -> str:
    """Puts one ruling from `explain` into words."""
    way = "egress from" if ruling["direction"] == "egress" else "ingress to"
    what = f"{way} {ruling['pod']}{'' if ruling['local'] else ' (on another node)'}"
    return f"{what} {ruling['reason']}"


def environment() -> dict[str, str]:
    """The last daemon's settings, or this process's environment if no daemon has run."""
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
def try_lock() -> Iterator[bool]:
    """Holds the daemon's lock, so that no daemon can start. Yields False if a daemon has it."""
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


def _call(socket: str, method: str, request: bytes, timeout: float = 5) -> dict[str, Any]:
    reply = grpc.call(socket, f"/routedeni.v1.Ipamd/{method}".encode(), request, timeout)
    return dict(json.loads(grpc.decode(reply)[1][1]))
