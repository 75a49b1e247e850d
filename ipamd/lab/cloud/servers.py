"""HTTP for the lab's services: a thread for each connection, and one write for each reply."""

import logging
import socket
import socketserver
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any

from ipamd.errors import Problem
from ipamd.lab.cloud.model import DropConnection

log = logging.getLogger(__name__)

_LARGEST_BODY = 1 << 20


@dataclass(frozen=True)
class Request:
    source: IPv4Address | IPv6Address
    method: str
    path: str
    query: str
    headers: dict[str, str]  # with names in lower case
    body: bytes


@dataclass(frozen=True)
class Reply:
    status: int
    text: str
    content_type: str = "text/plain"
    headers: dict[str, str] = field(default_factory=dict)


class Server(socketserver.ThreadingTCPServer):
    """Serves from construction until `stop`.

    It is not an HTTPServer, because that looks its own name up in DNS, which the lab lacks.
    """

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, host: str, port: int, answer: Callable[[Request], Reply]) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise Problem(
                f"the lab cannot listen on {host}:{port}: {error.strerror}",
                "choose a free port, and an address of this network namespace",
            ) from error
        self.answer = answer
        in_url = f"[{host}]" if ":" in host else host
        self.url = f"http://{in_url}:{self.server_address[1]}"
        self.stopped = False
        threading.Thread(target=self.serve_forever, args=(60,), name="cloud", daemon=True).start()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):
            log.exception("The lab's cloud failed on a request from %s", client_address[0])

    def stop(self) -> None:
        """Connections that are still open are dropped at their next request."""
        self.stopped = True
        # Shutting the listening socket down wakes the loop, which therefore need not poll.
        self.socket.shutdown(socket.SHUT_RDWR)
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def do_GET(self) -> None:
        length = self.headers.get("Content-Length", "0")
        if not (length.isdecimal() and len(length) < 10 and int(length) <= _LARGEST_BODY):
            self.send_error(HTTPStatus.BAD_REQUEST, "Content-Length is invalid or too large")
            return
        path, _, query = self.path.partition("?")
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(length))
        source = ip_address(self.client_address[0])
        try:
            # A truncated form can be a valid call, but not the one that the client meant.
            if len(body) < int(length) or self.server.stopped:
                raise DropConnection
            self._send(
                self.server.answer(Request(source, self.command, path, query, headers, body))
            )
        except DropConnection:
            self.close_connection = True

    do_POST = do_PUT = do_GET

    def _send(self, reply: Reply) -> None:
        body = reply.text.encode()
        headers = {"Content-Type": reply.content_type, "Content-Length": len(body), **reply.headers}
        lines = [f"HTTP/1.1 {reply.status} {HTTPStatus(reply.status).phrase}"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        self.wfile.write("\r\n".join([*lines, "", ""]).encode() + body)

    def log_message(self, format: str, *args: Any) -> None:
        log.debug(format, *args)
