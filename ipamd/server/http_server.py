"""An HTTP server on Tornado, with limits on what a client can cost. See docs/monitoring.md."""

import asyncio
import contextlib
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterable
from http import HTTPStatus
from typing import Any, NamedTuple

from tornado.http1connection import HTTP1Connection, HTTP1ConnectionParameters
from tornado.httputil import HTTPHeaders, HTTPMessageDelegate, ResponseStartLine
from tornado.iostream import IOStream, StreamClosedError, UnsatisfiableReadError

from ipamd import metrics

LOOPBACK = "127.0.0.1"  # where the kubelet's probes come from

_REQUEST_BYTES = 4096
_CONNECTION_SECONDS = 5
_MOST_OPEN, _MOST_OPEN_PER_CLIENT = 64, 8
_MOST_PER_SECOND_PER_CLIENT = 50
_ACCEPTS_AT_ONCE, _ACCEPT_PAUSE_SECONDS = 16, 0.5
_PROBE_BYTES = 256  # the kubelet sends about half of this
_RENDER_SECONDS = 0.2  # of CPU in each second, for one page
_PARAMETERS = HTTP1ConnectionParameters(no_keep_alive=True, max_header_size=_REQUEST_BYTES)


class Reply(NamedTuple):
    status: int
    body: bytes
    content_type: str = "text/plain; version=0.0.4; charset=utf-8"


Page = Callable[[], Reply]
Route = Callable[[str], Reply]  # takes the request's path, and runs on the event loop


def throttled(render: Page) -> Page:
    """Rendering blocks the event loop. Over its budget, a page repeats its last reply."""
    second, spent, reply = 0, 0.0, Reply(503, b"")

    def page() -> Reply:
        nonlocal second, spent, reply
        if (now := int(time.monotonic())) != second:
            second, spent = now, 0.0
        if spent < _RENDER_SECONDS:
            began = time.thread_time()
            reply = render()
            spent += time.thread_time() - began
        return reply

    return page


class Server:
    """Answers one GET request on each connection."""

    def __init__(self, listeners: Iterable[socket.socket], route: Route) -> None:
        self._route = route
        self._open: dict[asyncio.Task[Any], str] = {}  # each connection's client, oldest first
        self._second, self._this_second = 0, Counter[str]()
        for listener in listeners:
            if listener.family != socket.AF_UNIX:
                # The kernel holds a connection back until its first bytes, for about a second.
                # So a prompt client is answered at once, before a later one can displace it.
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 1)
            self._listen(listener)

    def _listen(self, listener: socket.socket) -> None:
        asyncio.get_running_loop().add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        """Tornado's own server would try again without a pause when no file can be opened."""
        loop = asyncio.get_running_loop()
        for _ in range(_ACCEPTS_AT_ONCE):
            try:
                connection, address = listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:
                metrics.ERRORS.labels("http").inc()
                loop.remove_reader(listener)
                loop.call_later(_ACCEPT_PAUSE_SECONDS, self._listen, listener)
                return
            stream = IOStream(connection, 4 * _REQUEST_BYTES, read_chunk_size=_REQUEST_BYTES)
            loop.create_task(self._answer(stream, address))  # noqa: RUF006 (`_open` keeps it)

    async def _answer(self, stream: IOStream, address: Any) -> None:
        client = address[0] if isinstance(address, tuple) else LOOPBACK  # else a Unix socket
        task = asyncio.current_task()
        assert task
        self._make_room(client)
        self._open[task] = client
        try:
            with contextlib.suppress(TimeoutError, StreamClosedError, UnsatisfiableReadError):
                async with asyncio.timeout(_CONNECTION_SECONDS):
                    if self._over_rate(client) and not _may_be_probe(client, stream):
                        await asyncio.sleep(1)
                    connection = HTTP1Connection(stream, is_client=False, params=_PARAMETERS)
                    await connection.read_response(_Request(connection, self._route))
        finally:
            self._open.pop(task, None)
            stream.close()

    def _make_room(self, client: str) -> None:
        """Closes an old connection rather than the new one, so that slow clients block nobody."""
        held = Counter(self._open.values())
        if held[client] < _MOST_OPEN_PER_CLIENT:
            if len(self._open) < _MOST_OPEN:
                return
            [(client, _)] = held.most_common(1)
        oldest = next(task for task, owner in self._open.items() if owner == client)
        del self._open[oldest]
        oldest.cancel()

    def _over_rate(self, client: str) -> bool:
        """Counts one more connection of that client."""
        if (second := int(time.monotonic())) != self._second:
            self._second, self._this_second = second, Counter()
        self._this_second[client] += 1
        return self._this_second[client] > _MOST_PER_SECOND_PER_CLIENT


def _may_be_probe(client: str, stream: IOStream) -> bool:
    """Host-network pods share the kubelet's address, so this also asks for a short request."""
    try:
        sent = stream.socket.recv(_PROBE_BYTES + 1, socket.MSG_PEEK)
    except OSError:  # nothing has arrived, or the client has gone
        return False
    return client == LOOPBACK and len(sent) <= _PROBE_BYTES


class _Request(HTTPMessageDelegate):
    """Answers as soon as the headers are in. Tornado then closes without waiting for a body."""

    def __init__(self, connection: HTTP1Connection, route: Route) -> None:
        self._connection, self._route = connection, route

    def headers_received(self, start_line: Any, headers: HTTPHeaders) -> None:
        reply = Reply(501, b"")
        if start_line.method == "GET":
            reply = self._route(start_line.path.partition("?")[0])
        status = ResponseStartLine("HTTP/1.1", reply.status, HTTPStatus(reply.status).phrase)
        fields = {"Content-Type": reply.content_type, "Content-Length": str(len(reply.body))}
        self._connection.write_headers(status, HTTPHeaders(fields), reply.body)
        self._connection.finish()
