"""How one task wakes another, so that no task has to poll."""

import asyncio
import math

# Work that follows a CNI call is delayed by this many seconds. The plugin may run on the same CPU
# as the daemon, and the pod cannot start until the plugin has exited.
AFTER_REPLY = 0.005


class Wakeup:
    """For one waiting task. If `notify` comes while it is busy, its next `wait` returns at once."""

    def __init__(self) -> None:
        self._notified = False
        self._waiter: asyncio.Future[None] | None = None

    def notify(self) -> None:
        self._notified = True
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def wait(self, until: float = math.inf) -> None:
        """Returns after a `notify`, or when `now()` reaches `until`."""
        if not self._notified:
            loop = asyncio.get_running_loop()
            self._waiter = loop.create_future()
            timer = None if until == math.inf else loop.call_at(until, self.notify)
            try:
                await self._waiter
            finally:
                if timer:
                    timer.cancel()
        self._notified = False


def now() -> float:
    return asyncio.get_running_loop().time()
