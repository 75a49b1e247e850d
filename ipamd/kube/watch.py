"""A copy of the objects that match a selector, kept current by list and watch."""

import asyncio
import logging
import random
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from ipamd.kube import listing
from ipamd.kube.backoff import Backoff
from ipamd.kube.client import Client, Json, Resource, decode, refusal
from ipamd.kube.errors import ApiError

log = logging.getLogger(__name__)

T = TypeVar("T")
Key = tuple[str, str]  # namespace and name

_PAGE = 100
_PAGE_OF_MANY = 250
_GRACE_SECONDS = 30
# A watch that has lasted this long was sound, however it ended.
_SOUND_SECONDS = 5
# By then a resumed watch has brought what was missed, or been told that its version is too old.
_CATCH_UP_SECONDS = 0.25


class Watch(Generic[T]):
    """Keeps of each object only what `reduce` returns, and nothing if that is None.

    The server is asked to end each watch after one to two times `seconds`. One that outlasts that
    is taken for dead, which finds a proxy that holds the connection open and passes nothing on.

    `paged` is for objects that may be many: each list is then a current one, read in pages. Else
    the server's cache may answer, which is cheaper, but may be behind and comes in one piece.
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
        self.synced = False  # a list has been read; since then, `objects` may have fallen behind
        self.live = False  # `objects` is current, as far as can be known
        self.failure: ApiError | None = None  # of the last try, until one goes well
        self._client = client
        self._resource = resource
        self._reduce = reduce
        selectors = {"fieldSelector": fields, "labelSelector": labels}
        self._selectors = {name: value for name, value in selectors.items() if value}
        self._seconds = seconds
        self._paged = paged
        self._listeners: list[Callable[[T | None, T | None], None]] = []
        self._list_listeners: list[Callable[[], None]] = []
        self._news_listeners: list[Callable[[], None]] = []
        self._version = "0"
        self._must_list = True
        self._backoff = Backoff()

    def on_change(self, listener: Callable[[T | None, T | None], None]) -> None:
        """Called with what an object was and what it now is, whenever the two differ."""
        self._listeners.append(listener)

    def on_list(self, listener: Callable[[], None]) -> None:
        """Called after each whole list, even an empty one."""
        self._list_listeners.append(listener)

    def on_news(self, listener: Callable[[], None]) -> None:
        """Called after a change, a list or a failure, and never with a list half taken in."""
        self._news_listeners.append(listener)

    async def run(self) -> None:
        while True:
            try:
                if self._must_list:
                    await self._list()
                if await self._follow():
                    continue
            except ApiError as error:
                self._failed(error)
            except (KeyError, TypeError, AttributeError) as error:
                odd = f"the API server's {self._resource} have an unexpected form ({error!r})"
                self._client.complain(odd, ApiError(odd, "check the server's address"))
                self._must_list = True
            await self._backoff.pause()

    def _failed(self, error: ApiError) -> None:
        log.debug("the watch of %s ended: %s", self._resource, error.cause)
        if error.status == 404:
            unknown = f"the API server has no {self._resource.path}"
            self._client.complain(unknown, ApiError(unknown, "install its definition", 404))
            self._must_list = True
        # Our version is too old for the server; or too new, as after etcd was restored.
        if error.status == 410 or "Too large resource version" in error.cause:
            if self._must_list or error.status != 410:
                self._version = ""
            self._must_list = True
        else:
            self.failure = error
            self._announce()

    def _announce(self) -> None:
        for listener in self._news_listeners:
            listener()

    async def _list(self) -> None:
        size = _PAGE
        if self._paged:
            self._version, size = "", _PAGE_OF_MANY
        # Any version but "" lets the server answer from its cache. Asked to page from a given
        # version, it would instead read the whole cluster's objects from etcd, for every node.
        query: dict[str, object] = {"limit": size} if self._version in ("", "0") else {}
        if self._version:
            query |= {"resourceVersion": self._version, "resourceVersionMatch": "NotOlderThan"}
        found: dict[Key, T | None] = {}

        def take(item: Json) -> None:
            key, value = _key(item), self._reduce(item)
            known = self.objects.get(key)
            found[key] = known if known == value else value  # so as not to hold everything twice

        while True:
            query |= self._selectors
            async with self._client.open("list", self._resource, query=query) as connection:
                page = listing.read(await connection.body(), take)
            if not (more := page["metadata"].get("continue")):
                break
            query = {"limit": size, "continue": more}
        self._version, self._must_list = page["metadata"]["resourceVersion"], False
        for key, value in (dict.fromkeys(self.objects) | found).items():
            self._put(key, value)
        self.synced, self.live, self.failure = True, True, None
        log.debug("listed %d %s", len(found), self._resource)
        for listener in self._list_listeners:
            listener()
        self._announce()

    async def _follow(self) -> bool:
        """True if the watch ran its time, so that the next can begin at once."""
        seconds = random.randint(self._seconds, 2 * self._seconds)
        query = self._selectors | {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": self._version,
            "timeoutSeconds": str(seconds),
        }
        patience = seconds + min(seconds, _GRACE_SECONDS)
        try:
            async with self._client.open("watch", self._resource, None, query, patience) as stream:
                began, self.failure = time.monotonic(), None
                timer = asyncio.get_running_loop().call_later(_CATCH_UP_SECONDS, self._caught_up)
                try:
                    async for line in stream.lines():
                        self._take(decode(line))
                finally:
                    timer.cancel()
                    if time.monotonic() - began >= min(_SOUND_SECONDS, self._seconds):
                        self._backoff.reset()
        finally:
            self.live = False
        return time.monotonic() - began >= seconds

    def _caught_up(self) -> None:
        if not self.live:
            self.live = True
            self._announce()

    def _take(self, event: Json) -> None:
        kind, item = event["type"], event["object"]
        if kind == "ERROR":
            raise refusal(f"watch {self._resource}", item.get("code", 500), item.get("message", ""))
        if kind != "BOOKMARK":
            self._put(_key(item), None if kind == "DELETED" else self._reduce(item))
            self._announce()
        self._version = item["metadata"]["resourceVersion"]

    def _put(self, key: Key, new: T | None) -> None:
        old = self.objects.get(key)
        if new == old:
            return
        if new is None:
            del self.objects[key]
        else:
            self.objects[key] = new
        for listener in self._listeners:
            listener(old, new)


def _key(item: Json) -> Key:
    return item["metadata"].get("namespace", ""), item["metadata"]["name"]
