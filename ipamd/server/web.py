"""The daemon's HTTP ports and their routes: metrics and probes on one, introspection on another."""

import json
import logging
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from tornado.netutil import bind_sockets, bind_unix_socket

from ipamd.agent.agent import Agent
from ipamd.config import METRICS_PORT, Settings
from ipamd.errors import Problem, printable
from ipamd.server import introspection
from ipamd.server.exposition import exposition
from ipamd.server.http_server import LOOPBACK, Page, Reply, Server, throttled

log = logging.getLogger(__name__)

_BACKLOG = 1024


class Web:
    """Listens from the start, so that a port in use stops the daemon before it changes anything."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._public: dict[str, Page] = {
            "/livez": lambda: _probe(None),
            "/readyz": lambda: _probe("ipamd is starting"),
        }
        self._introspection: dict[str, Page] = {}
        self._servers: list[Server] = []
        # Loopback has a socket of its own, so that pods cannot fill the queue that probes wait in.
        with _listening(f":{METRICS_PORT}"):
            for host in (LOOPBACK, None):
                listeners = bind_sockets(METRICS_PORT, host, backlog=_BACKLOG, reuse_port=True)
                self._servers.append(Server(listeners, partial(_route, self._public)))
        if not settings.no_introspection:
            address = settings.introspection_address
            with _listening(address, ", or change INTROSPECTION_BIND_ADDRESS"):
                listeners = _bind_introspection(address)
                self._servers.append(Server(listeners, partial(_route, self._introspection)))

    def show_delay(self, cause: str) -> None:
        self._public["/readyz"] = lambda: _probe(f"ipamd is starting, and waits: {cause}")

    def start(self, agent: Agent, why_not_ready: Callable[[], Problem | None]) -> None:
        self._public["/readyz"] = lambda: _probe(why_not_ready())
        if not self._settings.no_metrics:
            self._public["/metrics"] = throttled(lambda: Reply(200, exposition(agent)))
        for path, document in introspection.routes(agent).items():
            self._introspection[path] = throttled(partial(_json, document))


def _route(pages: dict[str, Page], path: str) -> Reply:
    if page := pages.get(path):
        return page()
    if not pages:
        return Reply(503, b"ipamd is starting\n")
    return Reply(404, f"Try {', '.join(pages)}\n".encode())


def _probe(failure: Problem | str | None) -> Reply:
    return Reply(503, f"{printable(failure)}\n".encode()) if failure else Reply(200, b"ok\n")


def _json(document: Callable[[], Any]) -> Reply:
    return Reply(200, json.dumps(document()).encode(), "application/json")


def _bind_introspection(address: str) -> list[socket.socket]:
    if address.startswith("unix:"):
        return [bind_unix_socket(address.removeprefix("unix:"))]
    host, _, port = address.rpartition(":")
    host = host.strip("[]")
    # The resolver takes "", "*" and "0" for every address. The routes name pods, so we do not.
    if host != "0.0.0.0" and not host.strip("*0."):
        log.warning(
            "INTROSPECTION_BIND_ADDRESS is %r, which names no host, so introspection listens on "
            "%s only; to open it to pods and other hosts, set 0.0.0.0:%s",
            *(address, LOOPBACK, port),
        )
        host = LOOPBACK
    return bind_sockets(int(port), None if host == "::" else host)  # None is IPv4 and IPv6


@contextmanager
def _listening(address: str, other_remedy: str = "") -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise Problem(
            f"cannot listen at {address} ({reason})",
            f"stop what listens there, such as another aws-node{other_remedy}",
        ) from None
