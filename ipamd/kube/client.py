"""Sends requests to the API server. Obeys Retry-After, and logs a repeated failure only once."""

import asyncio
import logging
import random
import re
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import quote

from ipamd import metrics
from ipamd.errors import printable
from ipamd.kube import listing, shapes
from ipamd.kube.access import Access
from ipamd.kube.errors import ApiError, NotAdmitted, Superseded
from ipamd.kube.transport import Exchange, Transport

log = logging.getLogger(__name__)

Json = dict[str, Any]
Verb = Literal["get", "list", "watch", "create", "patch"]

_CALL_SECONDS = 60
_LONGEST_RETRY_AFTER = 300  # seconds, so that one wrong header cannot stop a watch for days
_METHODS = {"create": "POST", "patch": "PATCH"}
_ALL_REQUESTS = "all requests"
# Callers handle these, so they are not logged: not found, conflict, gone, failed precondition.
_EXPECTED = (404, 409, 410, 422)
_NOT_ADMITTED = re.compile("(admission webhook|ValidatingAdmissionPolicy) .* denied")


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
        """The resource's name in an RBAC rule, such as "nodes/status"."""
        return f"{self.plural}/{self.part}" if self.part else self.plural


class Client:
    def __init__(self, access: Access) -> None:
        self.server = access.server
        self._transport = Transport(access)
        self._logged: dict[str, set[int]] = {}  # the statuses of logged failures, by topic
        self._not_before: dict[str, float] = {}  # from Retry-After, by verb and resource

    async def call(
        self,
        verb: Verb,
        resource: Resource,
        body: Json | None = None,
        query: Mapping[str, object] | None = None,
    ) -> Json:
        """Sends one request. "patch" sends a merge patch. Raises ApiError."""
        async with self.open(verb, resource, body, query) as exchange:
            answer = await exchange.body()
        with self.parsing(resource):
            return decode(answer)

    @contextmanager
    def parsing(self, resource: Resource) -> Iterator[None]:
        """Turns parsing errors into ApiError. Run nothing else inside: it would hide bugs."""
        try:
            yield
        except shapes.FAULTS as fault:
            error = unreadable(f"the API server's answer about {resource}", fault)
            self.log_failure(f"read {resource}", error)
            raise error from None

    @asynccontextmanager
    async def open(
        self,
        verb: Verb,
        resource: Resource,
        body: Json | None = None,
        query: Mapping[str, object] | None = None,
        seconds: float = _CALL_SECONDS,
    ) -> AsyncIterator[Exchange]:
        """Yields once the server has accepted the request. Raises ApiError."""
        what = f"{verb} {resource}"
        if wait := self._not_before.get(what):
            await asyncio.sleep(wait - time.monotonic())
        for last_try in (False, True):  # the second try has fresh credentials
            try:
                exchange = await self._transport.exchange(seconds)
                await exchange.send(_METHODS.get(verb, "GET"), resource.path, query, body)
                await self._check(what, exchange)
                break
            except Superseded:
                if last_try:
                    raise
            except ApiError as error:
                if error.status == 401 and not last_try:
                    continue
                if error.status not in _EXPECTED or isinstance(error, NotAdmitted):
                    self.log_failure(_ALL_REQUESTS if error.status in (0, 401) else what, error)
                raise
        self.recovered(what)
        if self._logged.pop(_ALL_REQUESTS, None):
            log.info("the API server at %s answers again", self.server)
        async with aclosing(exchange.response):
            yield exchange

    def log_failure(self, topic: str, error: ApiError) -> None:
        """Counts a failure. Logs one warning per topic and status, until the topic succeeds."""
        metrics.ERRORS.labels("kubernetes").inc()
        known = self._logged.setdefault(topic, set())
        level = logging.DEBUG if error.status in known else logging.WARNING
        log.log(level, "%s. Running pods are not affected", error)
        known.add(error.status)

    def recovered(self, topic: str) -> None:
        """The topic's next failure is logged again."""
        self._logged.pop(topic, None)

    def retry_after(self, what: str, seconds: object) -> None:
        """Delays the next request for `what`. Like client-go, ignores a date in Retry-After."""
        if str(seconds).isdecimal():
            wait = min(float(str(seconds)), _LONGEST_RETRY_AFTER) * random.uniform(1, 1.25)
            self._not_before[what] = time.monotonic() + wait

    async def _check(self, what: str, exchange: Exchange) -> None:
        if not (response := exchange.response).is_success:
            self.retry_after(what, response.headers.get("Retry-After"))
            async with aclosing(response):
                raise refusal(what, response.status_code, _message(await exchange.body()))


def decode(text: bytes | bytearray) -> Json:
    """Raises ValueError or TypeError."""
    if not isinstance(document := listing.document(text), dict):
        raise TypeError("not a JSON object")
    return document


def unreadable(what: str, fault: Exception) -> ApiError:
    reason = f"{fault} is missing" if isinstance(fault, KeyError) else str(fault)
    return ApiError(
        f"{what} has an unexpected form ({printable(reason[:200])})",
        "if that lasts, check the server's address, and any proxy on the way there",
    )


def refusal(what: str, status: int, message: str) -> ApiError:
    if status == 401:
        return ApiError(
            "the API server does not accept ipamd's credentials",
            "renew them, and check that they are for this cluster",
            status,
        )
    if _NOT_ADMITTED.search(message):
        remedy = "exempt ipamd's service account from that check"
        if what == "patch nodes":  # EKS's own webhook refuses it, and cannot be changed
            remedy = f"turn IPAMD_TAINT_WHEN_FULL off, or {remedy}"
        return NotAdmitted(f"ipamd may not {what} ({message})", remedy, status)
    if status == 403:
        return ApiError(f"ipamd may not {what} ({message})", f"let its ClusterRole {what}", status)
    return ApiError(
        f"the API server answered {status} to {what} ({message})",
        "if that lasts, look at the API server's log",
        status,
    )


def _message(body: bytearray) -> str:
    try:
        return printable(str(decode(body).get("message"))[:400])
    except shapes.FAULTS:
        return printable(body[:100].decode(errors="replace").strip())
