"""Runs a program in a pod's container, as `kubectl exec` does: a WebSocket to the API server."""

import asyncio
import json
from collections.abc import Sequence
from typing import NamedTuple, Self

import httpx2
from httpx2 import websockets

from ipamd import __version__
from ipamd.errors import printable
from ipamd.kube.access import Access, Credential, read
from ipamd.kube.errors import ApiError

# The first byte of each message names its stream. The last message is a Status.
_PROTOCOL = "v4.channel.k8s.io"
_STDOUT, _STDERR, _STATUS = b"\1", b"\2", b"\3"
_LARGEST_MESSAGE = 1 << 20
_LARGEST_OUTPUT = 64 << 20


class Ended(NamedTuple):
    status: int
    stdout: bytes
    stderr: bytes


class PodExec:
    """Many programs may run at once. Use it with `async with`."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._lock = asyncio.Lock()  # so that concurrent requests run a credential plugin once

    async def __aenter__(self) -> Self:
        access = self._access
        self._http = httpx2.AsyncClient(
            base_url=str(access.server),
            headers={"User-Agent": f"routed-eni/{__version__}"},
            timeout=httpx2.Timeout(None, connect=10),
            limits=httpx2.Limits(max_connections=None),
            trust_env=False,
            verify=access.tls(read(access.authorities), await self._credential()),
            proxy=access.proxy.url if access.proxy else None,
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    async def run(self, pod: str, container: str, command: Sequence[str]) -> Ended:
        """`pod` is the pod's path in the API. Raises ApiError if the program does not finish."""
        credential = await self._credential()
        query = {"container": container, "command": command, "stdout": "true", "stderr": "true"}
        try:
            async with self._http.websocket(
                f"{pod}/exec",
                params=query,
                subprotocols=[_PROTOCOL],
                headers=credential.headers(),
                extensions={"sni_hostname": self._access.tls_name},
                max_message_size_bytes=_LARGEST_MESSAGE,
                keepalive_ping_timeout_seconds=None,
            ) as session:
                # An exception that leaves this block would be wrapped in an ExceptionGroup.
                result = await _receive(session)
        except websockets.WebSocketUpgradeError as error:
            raise _refusal(error.response.status_code) from None
        except (httpx2.RequestError, websockets.HTTPXWSException, OSError) as error:
            raise _broken(str(error)) from None
        if isinstance(result, ApiError):
            raise result
        return result

    async def _credential(self) -> Credential:
        async with self._lock:
            return await self._access.source.current()


async def _receive(session: websockets.AsyncWebSocketSession) -> Ended | ApiError:
    streams = {_STDOUT: bytearray(), _STDERR: bytearray()}
    while sum(map(len, streams.values())) <= _LARGEST_OUTPUT:
        try:
            message = await session.receive_bytes()
        except websockets.HTTPXWSException:
            return _broken("it ended before the program did")
        stream, data = message[:1], message[1:]
        if stream == _STATUS and data:
            return _ended(data, bytes(streams[_STDOUT]), bytes(streams[_STDERR]))
        if stream in streams:
            streams[stream] += data
    return ApiError(f"the program printed more than {_LARGEST_OUTPUT >> 20} MiB", "report it")


def _ended(document: bytes, stdout: bytes, stderr: bytes) -> Ended | ApiError:
    try:
        status = dict(json.loads(document))
        if status.get("status") == "Success":
            return Ended(0, stdout, stderr)
        for cause in status.get("details", {}).get("causes", ()):
            if cause.get("reason") == "ExitCode":
                return Ended(int(cause["message"]), stdout, stderr)
    except (ValueError, TypeError, KeyError, AttributeError):
        return _broken("its last message is not a Status")
    message = printable(str(status.get("message"))[:300])
    return ApiError(f"the container runtime could not run it ({message})", "try again")


def _broken(reason: str) -> ApiError:
    return ApiError(
        f"the connection through the API server failed ({printable(reason) or 'no answer'})",
        "check that `kubectl exec` works with the same kubeconfig and context",
    )


def _refusal(status: int) -> ApiError:
    if status == 401:
        return ApiError(
            "the API server does not accept your credentials",
            "renew them, or choose others with --context",
            status,
        )
    if status == 403:
        return ApiError(
            "you may not run commands in the aws-node pods",
            "use a context that may get and create pods/exec in their namespace",
            status,
        )
    return ApiError(
        f"the API server answered {status} to the exec request",
        "check that the pod runs, and that the API server reaches the node's kubelet on port 10250",
        status,
    )
