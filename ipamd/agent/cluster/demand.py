"""Tells the pool of pods that are scheduled here, so that it grows before the runtime calls."""

import math

from ipamd.agent.addresses.warm_pool import WarmPool
from ipamd.agent.cluster.pool_choice import PoolChooser
from ipamd.agent.wakeup import Wakeup, now
from ipamd.kube.pods import PodState
from ipamd.kube.watch import Watch
from ipamd.model import NODE_POOL, Pod

# A pod that has had no ADD by then is stuck on something else, such as a volume. Counting it
# for ever would keep the pool from shrinking.
_EXPECT_SECONDS = 120.0
_PLACEHOLDER = Pod("", "")


class Forecast:
    def __init__(self, warm_pool: WarmPool, pods: Watch[PodState], chooser: PoolChooser) -> None:
        self._chooser = chooser
        self._warm_pool = warm_pool
        self._coming: dict[Pod, float] = {}  # with the time at which we stop expecting each
        self._wakeup = Wakeup()
        pods.on_change(self._note)
        chooser.on_change(self._reconsider)

    def want_one_more(self, wanted: bool) -> None:
        """Without demand, a pool that keeps no spare address would never try EC2 again."""
        if wanted != (_PLACEHOLDER in self._coming):
            self._set(_PLACEHOLDER, math.inf if wanted else None)

    async def run(self) -> None:
        while True:
            self._coming = {pod: until for pod, until in self._coming.items() if until > now()}
            pools = {
                pod: NODE_POOL if pod == _PLACEHOLDER else self._chooser.expected_pool(pod)
                for pod in self._coming
            }
            self._warm_pool.expect({pod: pool for pod, pool in pools.items() if pool is not None})
            await self._wakeup.wait(min(self._coming.values(), default=math.inf))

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
