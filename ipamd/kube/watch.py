"""A cache of the objects that match a selector, kept current by list and watch."""

import asyncio
import itertools
import logging
import random
import re
import time
from collections import deque
from collections.abc import Callable
from contextlib import aclosing
from functools import lru_cache, partial
from typing import Any, Generic, TypeVar

from ipamd.errors import printable
from ipamd.kube import listing, shapes, streaming
from ipamd.kube.backoff import Backoff
from ipamd.kube.client import Client, Json, Resource, decode, refusal, unreadable
from ipamd.kube.errors import ApiError, TooMany

log = logging.getLogger(__name__)

T = TypeVar("T")
Key = tuple[str, str]  # namespace and name

_PAGE = 100
_LARGE_PAGE = 250
_GRACE_SECONDS = 30
_AT_ONCE = 250  # objects of a list, between checks of its size and between turns of the event loop
# A watch that lasts this long resets the backoff, even if it ends with an error.
_STABLE_SECONDS = 5
# Assume that a resumed watch gets its missed events, or a "too old" error, within this time.
_CATCH_UP_SECONDS = 0.25
# While an object is unreadable, lists are this far apart at first, and then twice as far each time.
_FIRST_RELIST_SECONDS = 2

_REFUSED_VERSION = re.compile("(Too large|invalid) resource version|resourceVersion: Invalid")
_LIST = {"resourceVersion": str, "continue": str}
_STATUS = {"code": int, "message": str, "details": {}}


class Watch(Generic[T]):
    """Caches `reduce(object)` for each object, and skips objects for which it returns None.

    Each watch request asks the server to end it after between `seconds` and twice that. The client
    has a timeout too, because a proxy can keep a connection open and forward nothing.

    Set `paged` if there can be many objects. Each list is then up to date, and is streamed, or
    else read in pages. Otherwise the server may answer from its cache, which is cheaper but can be
    stale and unpaged.

    `admit(count)` may raise TooMany. The cache then stays as it is until a later list is admitted.
    If the resource is `optional` and the server lacks it, `run` returns.

    An object that cannot be read holds up no other. The cache gets `substitute(key, object, last
    value)` for it, and the objects are listed again, with a backoff, until it is readable.
    """

    def __init__(
        self,
        client: Client,
        resource: Resource,
        reduce: Callable[[Json], T | None],
        *,
        substitute: Callable[[Key, Json, T | None], T | None] = lambda *_: None,
        namespaced: bool = False,
        fields: str = "",
        labels: str = "",
        seconds: int = 240,
        paged: bool = False,
        optional: bool = False,
        admit: Callable[[int], None] = lambda _: None,
    ) -> None:
        self.objects: dict[Key, T] = {}
        self.synced = False  # a list has completed, but `objects` may be stale by now
        self.live = False  # the watch is connected and has caught up
        self.failure: ApiError | None = None  # the last error, until an attempt succeeds
        self.unreadable: dict[Key, ApiError] = {}
        self.nameless: ApiError | None = None  # the last list had an object with no readable name
        self._client = client
        self._resource = resource
        self._reduce = reduce
        self._substitute = substitute
        self._namespaced = namespaced
        self._topic = f"read {resource}"
        self._relist_seconds = _FIRST_RELIST_SECONDS
        selectors = {"fieldSelector": fields, "labelSelector": labels}
        self._selectors = {name: value for name, value in selectors.items() if value}
        self._seconds = seconds
        self._paged = paged
        self._optional = optional
        self._admit = admit
        self._listed = 0  # objects of the list that is being read
        self._listeners: list[Callable[[T | None, T | None], None]] = []
        self._list_listeners: list[Callable[[], None]] = []
        self._update_listeners: list[Callable[[], None]] = []
        self._undelivered: deque[Callable[[], None]] = deque()  # calls to `_listeners`
        self._version = "0"
        self._must_list = True
        self._backoff = Backoff()

    @property
    def size(self) -> int:
        """How many objects it holds in memory."""
        return max(len(self.objects), self._listed)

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
                if error.status == 404 and self._optional:
                    return
            if isinstance(self.failure, TooMany):
                await asyncio.sleep(self.failure.seconds * random.uniform(1, 2))
            await self._backoff.pause()

    async def _list_and_follow(self) -> None:
        try:
            while True:
                if self._must_list:
                    await self._list()
                if not await self._follow():
                    return
        finally:
            self.live, self._listed = False, 0

    def _failed(self, error: ApiError) -> None:
        log.debug("the watch of %s ended: %s", self._resource, error.cause)
        self._must_list |= error.status == 404 or isinstance(error, TooMany)
        if error.status == 404 and not self._optional:
            unknown = f"the API server has no {self._resource.path}"
            self._client.log_failure(unknown, ApiError(unknown, "install its definition", 404))
        # Our resource version is too old for the server, too new after a restore of etcd, or was
        # garbled on its way to us.
        if error.status == 410 or (self._version and _REFUSED_VERSION.search(error.cause)):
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
        # To save memory, an object that has not changed is in neither of these once it is listed.
        found: dict[Key, T | None] = {}
        unlisted = self.objects.copy()
        faults: dict[Key, ApiError] = {}
        nameless = None

        def take(item: Any) -> None:
            nonlocal nameless
            try:
                key = self._key(item)
            except shapes.FAULTS as fault:
                nameless = self._report(f"one of the {self._resource}", fault)
                return
            unlisted.pop(key, None)
            value = self._read(key, item, faults)
            if value != found.get(key, self.objects.get(key)):
                found[key] = value
            if value is not None:
                self._listed += 1
                if not self._listed % _AT_ONCE:
                    self._admit(self._listed)

        version = None
        if self._paged:
            version = await streaming.read(self._client, self._resource, self._selectors, take)
        if version is None:
            found, unlisted, faults, nameless, self._listed = {}, self.objects.copy(), {}, None, 0
            version = await self._pages(take)
        self._admit(self._listed)
        # A cached object that the list seems to lack may be the one without a name.
        gone = () if nameless else unlisted
        self.unreadable, self.nameless = faults, nameless
        changes = itertools.chain(((key, None) for key in gone), found.items())
        for count, (key, value) in enumerate(changes, 1):
            self._put(key, value)
            if self._paged and not count % _AT_ONCE:
                await asyncio.sleep(0)
        self.synced, self.live, self.failure, self._listed = True, True, None, 0
        log.debug("listed %d %s", len(self.objects), self._resource)
        for listener in self._list_listeners:
            listener()
        self._version, self._must_list = version, bool(faults or nameless)
        self._notify()

    async def _pages(self, take: Callable[[Json], None]) -> str:
        """Returns the list's resource version."""
        size = _PAGE
        if self._paged:
            self._version, size = "", _LARGE_PAGE
        # Any version except "" lets the server answer from its cache. However, a limit together
        # with a version other than "0" makes it read the whole cluster's objects from etcd.
        query: dict[str, object] = {"limit": size} if self._version in ("", "0") else {}
        if self._version:
            query |= {"resourceVersion": self._version, "resourceVersionMatch": "NotOlderThan"}
        version, more = await self._page(query, take)
        while more:
            try:
                _, more = await self._page({"limit": size, "continue": more}, take)
            except ApiError as error:
                if not error.transient:  # such as the 410 for a continue token that has expired
                    raise
                self._failed(error)
                await self._backoff.pause()
        return version

    async def _page(self, query: Json, take: Callable[[Json], None]) -> tuple[str, str]:
        """Returns the list's resource version, and the continue token if another page follows."""
        async with self._client.open("list", self._resource, None, query | self._selectors) as page:
            answer = await page.body()
        with self._client.parsing(self._resource):
            shapes.check(metadata := listing.read(answer, take)["metadata"], _LIST, "metadata")
            if query.get("continue", "") == metadata.get("continue") != "":
                raise ValueError("it repeats the token of the page before")
            return metadata["resourceVersion"], metadata.get("continue", "")

    async def _follow(self) -> bool:
        """Returns True if the watch lasted its full time, so the next one can start at once."""
        least = self._seconds
        if self._must_list:
            least = min(least, self._relist_seconds)
            self._relist_seconds = 2 * least
        seconds = random.randint(least, 2 * least)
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
        lasted = time.monotonic() - began >= seconds
        if lasted and not self._must_list:
            self._relist_seconds = _FIRST_RELIST_SECONDS
            self._client.recovered(self._topic)
        return lasted

    def _caught_up(self) -> None:
        if not self.live:
            self.live = True
            self._notify()

    def _handle_event(self, line: bytes) -> None:
        """Raises ApiError to end the watch."""
        with self._client.parsing(self._resource):
            must_list, self._must_list = self._must_list, True  # in case the event is unreadable
            event = decode(line)
            kind, item = event["type"], event["object"]
            if kind == "ERROR":
                shapes.check(item, _STATUS)
                what, self._must_list = f"watch {self._resource}", must_list
                self._client.retry_after(what, item.get("details", {}).get("retryAfterSeconds"))
                raise refusal(what, item.get("code", 500), printable(item.get("message", "")))
            if kind not in ("ADDED", "MODIFIED", "DELETED", "BOOKMARK"):
                raise ValueError("the event has an unknown type")
            shapes.check(item["metadata"], _LIST, "metadata")
            key = None if kind == "BOOKMARK" else self._key(item)
            self._version, self._must_list = item["metadata"]["resourceVersion"], must_list
        if key is None:
            return
        self.unreadable.pop(key, None)
        value = None if kind == "DELETED" else self._read(key, item, self.unreadable)
        if value is not None and key not in self.objects:
            self._admit(len(self.objects) + 1)
        self._put(key, value)
        self._notify()
        if key in self.unreadable and not self._must_list:
            self._must_list = True
            raise self.unreadable[key]

    def _key(self, item: Any) -> Key:
        metadata = item["metadata"]
        shapes.check(metadata, {"namespace": str, "name": str}, "metadata")
        namespace = metadata["namespace"] if self._namespaced else metadata.get("namespace", "")
        return _shared(namespace), metadata["name"]

    def _read(self, key: Key, item: Json, faults: dict[Key, ApiError]) -> T | None:
        try:
            shapes.check(item["metadata"], shapes.METADATA, "metadata")
            return self._reduce(item)
        except shapes.FAULTS as fault:
            name = printable("/".join(filter(None, key))[:320])
            faults[key] = self._report(f"{name}, one of the {self._resource},", fault)
            return self._substitute(key, item, self.objects.get(key))

    def _report(self, what: str, fault: Exception) -> ApiError:
        self._client.log_failure(self._topic, error := unreadable(what, fault))
        return error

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


@lru_cache(maxsize=256)
def _shared(namespace: str) -> str:
    """So that the keys of one namespace hold one copy of its name."""
    return namespace
