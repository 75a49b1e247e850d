"""Remembers the repairs that point to a network manager, so that `doctor` can name it."""

from collections import defaultdict, deque
from collections.abc import Iterable

from ipamd.agent.wakeup import now
from ipamd.datapath.routing.drift import Drift

_REMEMBER_SECONDS = 600.0
# One run of a network manager makes many changes, and the daemon undoes them in several rounds.
_SAME_RUN_SECONDS = 1.0


class Interference:
    def __init__(self) -> None:
        self._times: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=100))

    def note(self, repaired: Iterable[Drift]) -> None:
        for sign in {drift.sign for drift in repaired if drift.sign}:
            times = self._times[sign]
            if not times or now() - times[-1] > _SAME_RUN_SECONDS:
                times.append(now())

    def recent(self) -> dict[str, dict[str, float]]:
        at = now()
        return {
            sign: {"times": count, "seconds_ago": round(at - times[-1], 1)}
            for sign, times in self._times.items()
            if (count := sum(at - each < _REMEMBER_SECONDS for each in times))
        }
