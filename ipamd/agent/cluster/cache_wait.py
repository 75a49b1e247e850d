"""Lets an ADD wait for a Kubernetes object that is not in the daemon's cache yet."""

from collections.abc import Callable
from typing import Any, TypeVar

from ipamd.agent.wakeup import Wakeup, now
from ipamd.errors import NoAddress
from ipamd.kube.watch import Watch

T = TypeVar("T")

# The kubelet may learn of a pod just before we do, and a new daemon needs time for its first lists.
_LONGEST_SECONDS = 10.0


class Unseen(NoAddress):
    def __init__(self, consequence: str, what: str, watch: Watch[Any]) -> None:
        cause = f"{consequence}, since ipamd has not seen {what}"
        if error := watch.failure or watch.nameless or next(iter(watch.unreadable.values()), None):
            super().__init__(f"{cause}: {error.cause}", error.remedy)
        elif watch.live:
            super().__init__(cause, "check that it exists, and that the API server answers")
        else:
            super().__init__(cause, "see in ipamd's log whether it reaches the API server")


class CacheWait:
    def __init__(self) -> None:
        self._waiting: set[Wakeup] = set()

    def wake(self) -> None:
        """Call this whenever a watch has changed."""
        for wakeup in self._waiting:
            wakeup.notify()

    async def until_seen(self, decide: Callable[[], T], deadline: float) -> T:
        """Calls `decide` until it no longer raises Unseen. If time runs out, that is raised."""
        deadline = min(deadline, now() + _LONGEST_SECONDS)
        while True:
            try:
                return decide()
            except Unseen:
                if now() >= deadline:
                    raise
            await self.until_changed(deadline)

    async def until_changed(self, deadline: float) -> None:
        self._waiting.add(wakeup := Wakeup())
        try:
            await wakeup.wait(deadline)
        finally:
            self._waiting.remove(wakeup)
