"""An ADD's wait for something that a watch has yet to bring."""

from collections.abc import Callable
from typing import Any, TypeVar

from ipamd.agent.wakeup import Wakeup, now
from ipamd.config import Settings
from ipamd.errors import NoAddress
from ipamd.kube.watch import Watch

T = TypeVar("T")

# The kubelet may hear of a pod a moment before we do, and a new daemon has yet to list.
_PATIENCE_SECONDS = 10.0


class Unseen(NoAddress):
    def __init__(self, consequence: str, what: str, watch: Watch[Any]) -> None:
        cause = f"{consequence}, since ipamd has not seen {what}"
        if watch.failure:
            super().__init__(f"{cause}: {watch.failure.cause}", watch.failure.remedy)
        elif watch.live:
            super().__init__(cause, "check that it exists, and that the API server answers")
        else:
            super().__init__(cause, "see in ipamd's log whether it reaches the API server")


class CacheWait:
    def __init__(self, settings: Settings) -> None:
        self._patience = min(_PATIENCE_SECONDS, settings.add_timeout)
        self._waiting: set[Wakeup] = set()

    def wake(self) -> None:
        """For each watch's news."""
        for wakeup in self._waiting:
            wakeup.notify()

    async def until_seen(self, decide: Callable[[], T]) -> T:
        """Suspends only while `decide` raises Unseen, and in the end lets that through."""
        deadline = now() + self._patience
        while True:
            try:
                return decide()
            except Unseen:
                if now() >= deadline:
                    raise
            self._waiting.add(wakeup := Wakeup())
            try:
                await wakeup.wait(deadline)
            finally:
                self._waiting.remove(wakeup)
