"""Tells the pool of pods that are scheduled here, so that it grows before the runtime calls."""

import math

from ipamd.agent.addresses.warm_pool import Queue
from ipamd.agent.cluster.pool_choice import Placer
from ipamd.agent.wakeup import Wakeup, now
from ipamd.kube.pods import PodState
from ipamd.kube.watch import Watch
from ipamd.model import NODE_POOL, Pod

# A pod that has brought no ADD by then is stuck on something else, such as a volume. Counting it
# for ever would keep the pool from shrinking.
_EXPECT_SECONDS = 120.0
_STAND_IN = Pod("", "")


class Forecast:
    def __init__(self, queue: Queue, pods: Watch[PodState], placer: Placer) -> None:
        self._placer = placer
        self._queue = queue
        self._coming: dict[Pod, float] = {}  # with the time at which we stop expecting each
        self._wakeup = Wakeup()
        pods.on_change(self._note)
        placer.on_rules(self._reconsider)

    def want_one_more(self, wanted: bool) -> None:
        """A pool that keeps no spare would never learn that EC2 has addresses again."""
        if wanted != (_STAND_IN in self._coming):
            self._set(_STAND_IN, math.inf if wanted else None)

    async def run(self) -> None:
        while True:
            await self._wakeup.wait(min(self._coming.values(), default=math.inf))
            self._coming = {pod: until for pod, until in self._coming.items() if until > now()}
            pools = {
                pod: NODE_POOL if pod == _STAND_IN else self._placer.foresee(pod)
                for pod in self._coming
            }
            self._queue.expect({pod: pool for pod, pool in pools.items() if pool is not None})

    def _reconsider(self) -> None:
        if self._coming:
            self._wakeup.notify()

    def _note(self, old: PodState | None, new: PodState | None) -> None:
        if new and new.needs_address:
            if not (old and old.uid == new.uid and old.needs_address):
                self._set(new.pod, now() + _EXPECT_SECONDS)
            elif old.requests != new.requests:
                self._reconsider()
        elif old and old.pod in self._coming:
            self._set(old.pod, None)

    def _set(self, pod: Pod, until: float | None) -> None:
        if until is None:
            del self._coming[pod]
        else:
            self._coming[pod] = until
        self._wakeup.notify()
