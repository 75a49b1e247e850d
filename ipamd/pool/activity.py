"""When a pool's pods came and went lately. Sizing by demand predicts the next pods from that."""

import math
from collections import deque

from ipamd.pool.targets import Demand

_RECENT_SECONDS = 30.0
# For this long after a pod has left, another is likely to replace it, unless all have left.
_REPLACING_SECONDS = 300.0
# This many pods within this time are a burst.
_BURST_PODS, _BURST_SECONDS = 3, 1.0


class Activity:
    def __init__(self) -> None:
        self.last_arrival = self._last_departure = -math.inf
        self._arrivals: deque[float] = deque(maxlen=64)  # more than any target counts

    def arrive(self, now: float) -> None:
        self._arrivals.append(now)
        self.last_arrival = now

    def refuse(self) -> None:
        """The kubelet repeats an ADD that failed, and its pod must not count twice."""
        if self._arrivals:
            self._arrivals.pop()

    def depart(self, now: float) -> None:
        self._last_departure = now

    def demand(self, wanted: int, throttled: bool, has_pods: bool, now: float) -> Demand:
        arrivals = self._arrivals
        while arrivals and arrivals[0] + _RECENT_SECONDS <= now:
            arrivals.popleft()
        recent = len(arrivals)
        burst = recent >= _BURST_PODS and now < arrivals[-_BURST_PODS] + _BURST_SECONDS
        active = recent > 0 or (has_pods and now < self._last_departure + _REPLACING_SECONDS)
        return Demand(wanted, recent, throttled, active, burst or wanted >= _BURST_PODS)

    def ends(self) -> tuple[float, float]:
        """When the last arrival and the last departure stop counting."""
        return self.last_arrival + _RECENT_SECONDS, self._last_departure + _REPLACING_SECONDS
