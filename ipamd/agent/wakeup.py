"""How the daemon's tasks wake one another, so that none of them has to poll."""

import asyncio
import math

# Seconds by which what follows a call is put off. The plugin may be on the daemon's core, and a
# pod is waiting for it to end.
AFTER_REPLY = 0.005


class Wakeup:
    """A notify is remembered until it is heard. For one listener."""

    def __init__(self) -> None:
        self._rung = False
        self._sleeper: asyncio.Future[None] | None = None

    def notify(self) -> None:
        self._rung = True
        if self._sleeper and not self._sleeper.done():
            self._sleeper.set_result(None)

    async def wait(self, until: float = math.inf) -> None:
        """Returns on a notify, or at that time on the loop's clock."""
        if not self._rung:
            loop = asyncio.get_running_loop()
            self._sleeper = loop.create_future()
            alarm = None if until == math.inf else loop.call_at(until, self.notify)
            try:
                await self._sleeper
            finally:
                if alarm:
                    alarm.cancel()
        self._rung = False


def now() -> float:
    return asyncio.get_running_loop().time()
