"""HTTPS to the API server: an httpx2 connection pool that is replaced when certificates change."""

import asyncio
import json
import math
import os
import socket
import ssl
import time
from collections.abc import AsyncGenerator, Awaitable
from typing import Any, TypeVar

import httpx2

from ipamd import __version__
from ipamd.errors import printable
from ipamd.kube.access import Access, Credential, read
from ipamd.kube.errors import ApiError, Superseded

T = TypeVar("T")

_CONNECT_SECONDS = 10
_HEADERS_SECONDS = 60
_LONGEST_LINE = 16 << 20  # etcd's usual limit for an object is 1.5 MiB
_IDLE = httpx2.Limits(max_keepalive_connections=4, keepalive_expiry=60)
# TCP keepalives let the kernel detect a dead peer within a minute, without waking the daemon.
_KEEPALIVE = (
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3),
)
_HEADERS = {
    "Accept": "application/json",
    "Accept-Encoding": "gzip",
    "User-Agent": f"routed-eni/{__version__}",
}


class Exchange:
    """One request and its response. Its methods raise ApiError on failure, or after `seconds`."""

    response: httpx2.Response

    def __init__(
        self, access: Access, pool: httpx2.AsyncClient, credential: Credential, seconds: float
    ) -> None:
        self._access, self._pool, self._credential = access, pool, credential
        self._deadline = time.monotonic() + seconds

    async def send(self, method: str, path: str, query: Any, body: Any) -> None:
        """Returns when the response's headers have arrived. The caller closes `response`."""
        access, headers = self._access, self._credential.headers()
        if body is not None:
            # Only built-in kinds take a strategic patch. We patch none outside the core group.
            patch = "strategic-merge-patch" if path.startswith("/api/") else "merge-patch"
            form = f"{patch}+json" if method == "PATCH" else "json"
            headers["Content-Type"], body = f"application/{form}", json.dumps(body)
        tls = {"sni_hostname": access.tls_name}
        request = self._pool.build_request(
            method, path, params=query, content=body, headers=headers, extensions=tls
        )
        self.response = await self._wait(self._pool.send(request, stream=True), _HEADERS_SECONDS)
        if self._pool.is_closed:  # closing the pool skips connections that are still opening
            await self.response.aclose()
            raise Superseded
        if self.response.status_code == 401:
            access.source.refused(self._credential)

    async def body(self) -> bytearray:
        whole, chunks = bytearray(), self.response.aiter_bytes()
        while chunk := await self._wait(anext(chunks, b"")):
            whole += chunk
        return whole

    async def lines(self) -> AsyncGenerator[bytes, None]:
        """Splits only at newlines. `aiter_lines` also splits at U+0085, valid in annotations."""
        rest, chunks = b"", self.response.aiter_bytes()
        while chunk := await self._wait(anext(chunks, b"")):
            *lines, rest = (rest + chunk).split(b"\n")
            for line in filter(None, lines):
                yield line
            if len(rest) > _LONGEST_LINE:
                yield rest  # it is not JSON, so the caller ends the watch
                return

    async def _wait(self, step: Awaitable[T], seconds: float = math.inf) -> T:
        # The server checks credentials only when a watch starts, so end the watch when they expire.
        valid_for = (self._credential.expires or math.inf) - time.time()
        seconds = min(seconds, self._deadline - time.monotonic(), valid_for)
        try:
            async with asyncio.timeout(seconds) as limit:
                return await step
        except (httpx2.RequestError, OSError) as error:
            if self._pool.is_closed or (limit.expired() and seconds == valid_for):
                raise Superseded from None
            raise _unreachable(self._access, error) from None


class Transport:
    def __init__(self, access: Access) -> None:
        self._access = access
        self._lock = asyncio.Lock()  # so that concurrent requests run an exec plugin once
        self._pool: httpx2.AsyncClient | None = None
        self._pem: tuple[bytes, ...] = ()  # the CA, certificate and key that the pool uses

    async def exchange(self, seconds: float) -> Exchange:
        async with self._lock:
            credential = await self._access.source.current()
            return Exchange(self._access, await self._pool_for(credential), credential, seconds)

    async def _pool_for(self, credential: Credential) -> httpx2.AsyncClient:
        """A new CA, certificate or key replaces the pool, which ends every open watch."""
        access, old = self._access, self._pool
        pem = read(access.authorities), credential.certificate, credential.key
        if old and pem == self._pem:
            return old
        try:
            tls = access.tls(pem[0], credential)
        except ApiError:
            access.source.refused(credential)
            if old:  # During a rotation, only one of the certificate and the key may be new.
                return old
            raise
        self._pem = pem
        self._pool = httpx2.AsyncClient(
            base_url=str(access.server),
            headers=_HEADERS,
            timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
            trust_env=False,
            transport=httpx2.AsyncHTTPTransport(
                tls,
                limits=_IDLE,
                socket_options=_KEEPALIVE,
                proxy=access.proxy.url if access.proxy else None,
            ),
        )
        if old:
            await old.aclose()
        return self._pool


def _unreachable(access: Access, error: BaseException) -> ApiError:
    server = f"{access.server} through {access.proxy}" if access.proxy else access.server
    match cause := _cause(error):
        case ssl.SSLCertVerificationError():
            return ApiError(
                f"the certificate of the API server at {server} is not trusted "
                f"({cause.verify_message})",
                "use an address that it names, and the cluster's CA",
            )
        case TimeoutError():
            reason = "no answer in time"
        case ssl.SSLError(errno=ssl.SSL_ERROR_SSL) | socket.gaierror():
            reason = str(cause.strerror)
        case OSError(errno=int(errno)) if not isinstance(cause, ssl.SSLError):
            reason = os.strerror(errno)
        case _ if isinstance(error, httpx2.ProxyError):
            reason = f"the proxy answered {printable(str(error)[:100])}"
        case _:
            reason = "the connection broke"
    return ApiError(
        f"cannot reach the API server at {server} ({reason})",
        f"if that lasts, check the proxy, or add {access.server.host} to NO_PROXY"
        if access.proxy and access.proxy.origin != "proxy-url"
        else "if that lasts, check the way there; CLUSTER_ENDPOINT needs no kube-proxy",
    )


def _cause(error: BaseException) -> BaseException:
    """Finds the socket or TLS error, which httpx2 wraps in several other exceptions."""
    if isinstance(error, ExceptionGroup):  # one error for each IP address of the server
        return _cause(error.exceptions[0])
    found = isinstance(error, TimeoutError) or (isinstance(error, OSError) and error.errno)
    inner = error.__cause__ or error.__context__
    return _cause(inner) if inner and not found else error
