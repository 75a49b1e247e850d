"""Writes Warning events. A repeated event updates the count of one Event, less and less often."""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from typing import NamedTuple

from ipamd.kube.backoff import Backoff
from ipamd.kube.client import Client, Resource
from ipamd.kube.errors import ApiError

_MOST_SERIES = 256
_MESSAGE_CHARACTERS = 1024
_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 300.0
# If an event repeats after a longer gap than this, it gets a new Event object.
_SERIES_SECONDS = 600.0
# The node's rate limit: a burst of _BURST events, then one event every _SPACING seconds.
_BURST, _SPACING = 25, 2.0


class Subject(NamedTuple):
    kind: str
    namespace: str
    name: str
    uid: str
    apiVersion: str = "v1"  # named as in an Event


@dataclass
class _Series:
    name: str
    first: str
    last: str = ""
    message: str = ""
    count: int = 0
    written: int = 0
    exists: bool = False
    seen: float = 0.0
    due: float = 0.0
    pause: float = _FIRST_PAUSE


def timestamp() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


class Recorder:
    def __init__(self, client: Client, node: str) -> None:
        # The kubelet's events use a Node's name as its UID, and `kubectl describe` expects that.
        self.node = Subject("Node", "", node, node)
        self._client = client
        self._series: dict[tuple[Subject, str], _Series] = {}  # least recently seen first
        self._queued = asyncio.Event()

    def warn(self, subject: Subject, reason: str, message: str) -> None:
        """Queues the event and returns at once. `run` writes it."""
        at = time.monotonic()
        series = self._series.pop((subject, reason), None)
        if series is None or at - series.seen > _SERIES_SECONDS:
            name = f"{subject.name[:230].rstrip('.-')}.{time.time_ns():x}"
            series = _Series(name, timestamp(), due=at)
        series.count += 1
        series.seen, series.last, series.message = at, timestamp(), message[:_MESSAGE_CHARACTERS]
        self._series[subject, reason] = series
        if len(self._series) > _MOST_SERIES:
            del self._series[next(iter(self._series))]
        self._queued.set()

    async def run(self) -> None:
        backoff, limited_until = Backoff(), 0.0
        while True:
            (subject, reason), series = await self._next_due()
            limited_until = max(limited_until, time.monotonic()) + _SPACING
            await asyncio.sleep(limited_until - _BURST * _SPACING - time.monotonic())
            count = series.count
            try:
                await self._write(subject, reason, series)
            except ApiError as error:
                if error.transient:
                    await backoff.pause()
                    continue
            backoff.reset()
            series.written, series.due = count, time.monotonic() + series.pause
            series.pause = min(2 * series.pause, _LONGEST_PAUSE)

    async def _next_due(self) -> tuple[tuple[Subject, str], _Series]:
        while True:
            self._queued.clear()
            unwritten = (item for item in self._series.items() if item[1].written < item[1].count)
            first = min(unwritten, key=lambda item: item[1].due, default=None)
            if first and first[1].due <= time.monotonic():
                return first
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(first[1].due - time.monotonic() if first else None):
                    await self._queued.wait()

    async def _write(self, subject: Subject, reason: str, series: _Series) -> None:
        namespace = subject.namespace or "default"
        update = {"count": series.count, "lastTimestamp": series.last, "message": series.message}
        if series.exists:
            try:
                event = Resource("events", namespace=namespace, name=series.name)
                await self._client.call("patch", event, update)
                return
            except ApiError as error:
                if error.status != 404:  # the server drops an Event after an hour
                    raise
        whole = update | {
            "metadata": {"name": series.name},
            "involvedObject": subject._asdict(),
            "type": "Warning",
            "reason": reason,
            "firstTimestamp": series.first,
            "source": {"component": "routed-eni", "host": self.node.name},
        }
        try:
            await self._client.call("create", Resource("events", namespace=namespace), whole)
        except ApiError as error:
            if error.status != 409:  # an earlier try created it, but the reply was lost
                raise
        series.exists = True
