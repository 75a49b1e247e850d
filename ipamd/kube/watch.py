"""A cache of the objects that match a selector, kept current by list and watch."""

import asyncio
import logging
import random
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager
from functools import partial
from typing import Generic, TypeVar

from ipamd.kube import listing
from ipamd.kube.backoff import Backoff
from ipamd.kube.client import Client, Json, Resource, decode, refusal
from ipamd.kube.errors import ApiError

log = logging.getLogger(__name__)

T = TypeVar("T")
Key = tuple[str, str]  # namespace and name

_PAGE = 100
_LARGE_PAGE = 250
_GRACE_SECONDS = 30
# A watch that lasts this long resets the backoff, even if it ends with an error.
_STABLE_SECONDS = 5
# Assume that a resumed watch gets its missed events, or a "too old" error, within this time.
_CATCH_UP_SECONDS = 0.25


class Watch(Generic[T]):
    """Caches `reduce(object)` for each object, and skips objects for which it returns None.

    Each watch request asks the server to end it after between `seconds` and twice that. The client
    has a timeout too, because a proxy can keep a connection open and forward nothing.

    Set `paged` if there can be many objects. Each list is then up to date, and is read in pages.
    Otherwise the server may answer from its cache, which is cheaper but can be stale and unpaged.
    """

    def __init__(
        self,
        client: Client,
        resource: Resource,
        reduce: Callable[[Json], T | None],
        *,
        fields: str = "",
        labels: str = "",
        seconds: int = 240,
        paged: bool = False,
    ) -> None:
        self.objects: dict[Key, T] = {}
        self.synced = False  # a list has completed, but `objects` may be stale by now
        self.live = False  # the watch is connected and has caught up
        self.failure: ApiError | None = None  # the last error, until an attempt succeeds
        self._client = client
        self._resource = resource
        self._reduce = reduce
        selectors = {"fieldSelector": fields, "labelSelector": labels}
        self._selectors = {name: value for name, value in selectors.items() if value}
        self._seconds = seconds
        self._paged = paged
        self._listeners: list[Callable[[T | None, T | None], None]] = []
        self._list_listeners: list[Callable[[], None]] = []
        self._update_listeners: list[Callable[[], None]] = []
        self._undelivered: deque[Callable[[], None]] = deque()  # calls to `_listeners`
        self._version = "0"
        self._must_list = True
        self._backoff = Backoff()

    def on_change(self, listener: Callable[[T | None, T | None], None]) -> None:
        """Calls `listener(old, new)` when a cached value changes. None means "not cached"."""
        self._listeners.append(listener)

    def on_list(self, listener: Callable[[], None]) -> None:
        """Calls `listener` after each complete list, even an empty one."""
        self._list_listeners.append(listener)

    def on_update(self, listener: Callable[[], None]) -> None:
        """Calls `listener` after a watch event, a complete list, a failure or a reconnection."""
        self._update_listeners.append(listener)

    async def run(self) -> None:
        """Runs until a listener raises. If restarted, it first repeats the call that failed."""
        self._deliver()
        while True:
            try:
                await self._list_and_follow()
            except ApiError as error:
                self._failed(error)
            await self._backoff.pause()

    async def _list_and_follow(self) -> None:
        try:
            if self._must_list:
                await self._list()
            while await self._follow():
                pass
        finally:
            self.live = False

    @contextmanager
    def _parsing(self) -> Iterator[None]:
        """Turns parsing errors into ApiError. Call no listener inside: it would hide their bugs."""
        try:
            yield
        except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as fault:
            cause = f"the API server's {self._resource} have an unexpected form ({fault!r})"
            error = ApiError(cause, "check the server's address")
            self._client.log_failure(cause, error)
            self._must_list = True
            raise error from None

    def _failed(self, error: ApiError) -> None:
        log.debug("the watch of %s ended: %s", self._resource, error.cause)
        if error.status == 404:
            unknown = f"the API server has no {self._resource.path}"
            self._client.log_failure(unknown, ApiError(unknown, "install its definition", 404))
            self._must_list = True
        # Our resource version is too old for the server, or too new after a restore of etcd.
        if error.status == 410 or "Too large resource version" in error.cause:
            if self._must_list or error.status != 410:
                self._version = ""
            self._must_list = True
        else:
            self.failure = error
            self._notify()

    def _notify(self) -> None:
        for listener in self._update_listeners:
            listener()

    async def _list(self) -> None:
        size = _PAGE
        if self._paged:
            self._version, size = "", _LARGE_PAGE
        # Any version except "" lets the server answer from its cache. However, a limit together
        # with a version other than "0" makes it read the whole cluster's objects from etcd.
        query: dict[str, object] = {"limit": size} if self._version in ("", "0") else {}
        if self._version:
            query |= {"resourceVersion": self._version, "resourceVersionMatch": "NotOlderThan"}
        found: dict[Key, T | None] = {}

        def take(item: Json) -> None:
            key, value = _key(item), self._reduce(item)
            known = self.objects.get(key)
            found[key] = known if known == value else value  # reuse it, to save memory

        version, more = await self._page(query, take)
        while more:
            try:
                _, more = await self._page({"limit": size, "continue": more}, take)
            except ApiError as error:
                if not error.transient:  # such as the 410 for a continue token that has expired
                    raise
                self._failed(error)
                await self._backoff.pause()
        for key, value in (dict.fromkeys(self.objects) | found).items():
            self._put(key, value)
        self.synced, self.live, self.failure = True, True, None
        log.debug("listed %d %s", len(found), self._resource)
        for listener in self._list_listeners:
            listener()
        self._version, self._must_list = version, False
        self._notify()

    async def _page(self, query: Json, take: Callable[[Json], None]) -> tuple[str, str]:
        """Returns the list's resource version, and the continue token if another page follows."""
        async with self._client.open("list", self._resource, None, query | self._selectors) as page:
            answer = await page.body()
        with self._parsing():
            metadata = listing.read(answer, take)["metadata"]
            return metadata["resourceVersion"], metadata.get("continue", "")

    async def _follow(self) -> bool:
        """Returns True if the watch lasted its full time, so the next one can start at once."""
        seconds = random.randint(self._seconds, 2 * self._seconds)
        query = self._selectors | {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": self._version,
            "timeoutSeconds": str(seconds),
        }
        limit = seconds + min(seconds, _GRACE_SECONDS)
        async with (
            self._client.open("watch", self._resource, None, query, limit) as stream,
            aclosing(stream.lines()) as lines,
        ):
            began, self.failure = time.monotonic(), None
            timer = asyncio.get_running_loop().call_later(_CATCH_UP_SECONDS, self._caught_up)
            try:
                async for line in lines:
                    self._handle_event(line)
            finally:
                timer.cancel()
                self.live = False
                if time.monotonic() - began >= min(_STABLE_SECONDS, self._seconds):
                    self._backoff.reset()
        return time.monotonic() - began >= seconds

    def _caught_up(self) -> None:
        if not self.live:
            self.live = True
            self._notify()

    def _handle_event(self, line: bytes) -> None:
        with self._parsing():
            event = decode(line)
            kind, item = event["type"], event["object"]
            if kind == "ERROR":
                what = f"watch {self._resource}"
                self._client.retry_after(what, item.get("details", {}).get("retryAfterSeconds"))
                raise refusal(what, item.get("code", 500), item.get("message", ""))
            self._version = item["metadata"]["resourceVersion"]
            if kind == "BOOKMARK":
                return
            key, value = _key(item), None if kind == "DELETED" else self._reduce(item)
        self._put(key, value)
        self._notify()

    def _put(self, key: Key, new: T | None) -> None:
        old = self.objects.get(key)
        if new == old:
            return
        if new is None:
            del self.objects[key]
        else:
            self.objects[key] = new
        self._undelivered += (partial(listener, old, new) for listener in self._listeners)
        self._deliver()

    def _deliver(self) -> None:
        while self._undelivered:
            self._undelivered[0]()
            self._undelivered.popleft()


def _key(item: Json) -> Key:
    return item["metadata"].get("namespace", ""), item["metadata"]["name"]
