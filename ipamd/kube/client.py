"""Requests to the API server, with the current credentials. A lasting failure is logged once.

The usual clients each add 10 MiB or more to the daemon; docs/performance.md has the figures.
"""

import asyncio
import json
import logging
import ssl
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import quote, urlencode

from ipamd import __version__, metrics
from ipamd.kube.access import Access, Credential, read
from ipamd.kube.connection import Connection
from ipamd.kube.errors import ApiError, Superseded

log = logging.getLogger(__name__)

Json = dict[str, Any]
Verb = Literal["get", "list", "watch", "create", "patch"]

_CALL_SECONDS = 60
_METHODS = {"create": "POST", "patch": "PATCH"}
_EVERYTHING = "everything"
# Answers that callers expect, and act on: not found, conflict, gone, and a failed precondition.
_ORDINARY = (404, 409, 410, 422)


@dataclass(frozen=True)
class Resource:
    """A collection, such as Resource("networkpolicies", "/apis/networking.k8s.io/v1")."""

    plural: str
    root: str = "/api/v1"
    namespace: str = ""
    name: str = ""
    part: str = ""  # a subresource

    @property
    def path(self) -> str:
        scope = ("namespaces", self.namespace) if self.namespace else ()
        steps = (*scope, self.plural, self.name, self.part)
        return self.root + "".join(f"/{quote(step, safe='')}" for step in steps if step)

    def __str__(self) -> str:
        """As RBAC names it."""
        return f"{self.plural}/{self.part}" if self.part else self.plural


class Client:
    def __init__(self, access: Access) -> None:
        self.server = access.server
        self._access = access
        self._turn = asyncio.Lock()
        self._credential = Credential()
        self._tls: tuple[tuple[bytes, ...], ssl.SSLContext] | None = None
        self._expiry: asyncio.TimerHandle | None = None
        self._open: set[Connection] = set()
        self._failing: dict[str, set[int]] = {}

    async def call(
        self,
        verb: Verb,
        resource: Resource,
        body: Json | None = None,
        query: Mapping[str, object] | None = None,
    ) -> Json:
        """A patch is a strategic merge patch. Raises ApiError."""
        async with self.open(verb, resource, body, query) as connection:
            answer = await connection.body()
        try:
            return decode(answer)
        except ApiError as error:
            self.complain(error.cause, error)
            raise

    @asynccontextmanager
    async def open(
        self,
        verb: Verb,
        resource: Resource,
        body: Json | None = None,
        query: Mapping[str, object] | None = None,
        seconds: float = _CALL_SECONDS,
    ) -> AsyncIterator[Connection]:
        """The connection, once the server has accepted the request."""
        what = f"{verb} {resource}"
        target = quote(self.server.prefix, safe="/%") + resource.path
        target += f"?{urlencode(query)}" if query else ""
        try:
            try:
                connection = await self._ask(verb, what, target, body, seconds)
            except ApiError as error:
                if error.status != 401 and not isinstance(error, Superseded):
                    raise
                connection = await self._ask(verb, what, target, body, seconds)
        except ApiError as error:
            if error.status not in _ORDINARY and not isinstance(error, Superseded):
                self.complain(_EVERYTHING if error.status in (0, 401) else what, error)
            raise
        self._failing.pop(what, None)
        if self._failing.pop(_EVERYTHING, None):
            log.info("the API server at %s answers again", self.server)
        try:
            yield connection
        finally:
            self._close(connection)

    def complain(self, topic: str, error: ApiError) -> None:
        """Logs a failure, unless one like it has been logged since the topic last went well."""
        metrics.ERRORS.labels("kubernetes").inc()
        known = self._failing.setdefault(topic, set())
        level = logging.DEBUG if error.status in known else logging.WARNING
        log.log(level, "%s. Running pods are not affected", error)
        known.add(error.status)

    async def _ask(
        self, verb: Verb, what: str, target: str, body: Json | None, seconds: float
    ) -> Connection:
        credential, tls = await self._credentials()
        headers = [
            ("Accept", "application/json"),
            ("User-Agent", f"routed-eni/{__version__}"),
        ]
        if credential.token:
            headers.append(("Authorization", f"Bearer {credential.token.decode()}"))
        if body is not None:
            form = "strategic-merge-patch+json" if verb == "patch" else "json"
            headers.append(("Content-Type", f"application/{form}"))
        content = b"" if body is None else json.dumps(body).encode()
        connection = Connection(self._access, tls, seconds)
        self._open.add(connection)
        try:
            status = await connection.send(_METHODS.get(verb, "GET"), target, headers, content)
            if status == 401:
                self._access.source.refused(credential)
            if status >= 300:
                raise refusal(what, status, _message(await connection.body()))
        except BaseException:
            self._close(connection)
            raise
        return connection

    async def _credentials(self) -> tuple[Credential, ssl.SSLContext]:
        async with self._turn:  # so that several requests run a plugin once
            credential = await self._access.source.current()
        made_from = read(self._access.authorities), credential.certificate, credential.key
        if self._tls is None or self._tls[0] != made_from:
            try:
                self._tls = made_from, self._access.tls(made_from[0], credential)
            except ApiError:
                self._access.source.refused(credential)
                if self._tls is None:
                    raise
                # Certificate and key are two files, so we may have come between their changes.
                return self._credential, self._tls[1]
            self._hang_up()
        if credential != self._credential:
            self._credential = credential
            if self._expiry:
                self._expiry.cancel()
            if credential.expires is not None:
                # The server checks a watch's credentials only at its start.
                left = credential.expires - time.time()
                self._expiry = asyncio.get_running_loop().call_later(left, self._expire, credential)
        return credential, self._tls[1]

    def _expire(self, credential: Credential) -> None:
        self._access.source.refused(credential)
        self._hang_up()

    def _hang_up(self) -> None:
        for connection in self._open:
            connection.supersede()

    def _close(self, connection: Connection) -> None:
        self._open.discard(connection)
        connection.close()


def decode(text: bytes | bytearray) -> Json:
    try:
        document = json.loads(text)
    except ValueError:
        document = None
    if not isinstance(document, dict):
        raise ApiError("the API server's answer is not a JSON object", "check the server's address")
    return document


def refusal(what: str, status: int, message: str) -> ApiError:
    if status == 401:
        return ApiError(
            "the API server does not accept ipamd's credentials",
            "renew them, and check that they are for this cluster",
            status,
        )
    if status == 403:
        return ApiError(f"ipamd may not {what} ({message})", f"let its ClusterRole {what}", status)
    return ApiError(
        f"the API server answered {status} to {what} ({message})",
        "if that lasts, look at the API server's log",
        status,
    )


def _message(body: bytearray) -> str:
    try:
        return str(decode(body).get("message"))[:400]
    except ApiError:
        return body[:100].decode(errors="replace").strip()
