"""When a step that failed may be tried again, and how much a short subnet may be asked for."""

from collections.abc import Iterator
from typing import NamedTuple

from ipamd.errors import SHORTAGES, THROTTLED, Ec2Error
from ipamd.pool.steps import GROWTH, Assign, AssignPrefix6, Attach, Create, Describe, Reclaim, Step

_FIRST_SECONDS = 0.5
_TRANSIENT_SECONDS = 30.0
_OUTAGE_SECONDS = 120.0  # the longest pause, once a trouble has lasted twice as long
_URGENT_SECONDS = 5.0  # the longest pause while a pod waits
_LASTING_SECONDS = 300.0
# A refusal that lasts is put to the test again for each pod that finds no address, this often.
_RETEST_SECONDS = 1.0
# A shortage is put to the test less and less often after that many, since all its nodes are asking.
_QUICK_RETESTS, _SLOWEST_RETEST_SECONDS = 6, 30.0
# For this long after a call was throttled, the account's rate counts as scarce.
_CONGESTION_SECONDS = 240.0
# A node that could do with an assign tries for an ENI only this often: others have no choice.
_DETOUR_SECONDS = 60.0


Topic = tuple[type, object]


def topic(step: Step) -> Topic:
    """Steps with one topic share a back-off. A refusal on one ENI does not hold up the others."""
    match step:
        case Describe() | Attach():  # what stops one attach would stop a new ENI's too
            return type(step), None
        case Create():
            return Create, (step.pool, step.subnet.id, step.groups)
        case Reclaim():
            return Reclaim, step.block
        case AssignPrefix6() if step.wanted:
            return Reclaim, step.wanted
    return type(step), step.eni_id


def pause(failures: int, jitter: float, longest: float = _TRANSIENT_SECONDS) -> float:
    """Doubles with each failure. `jitter`, from 0 to 1, keeps nodes from retrying in step."""
    return min(longest, _FIRST_SECONDS * 2.0 ** min(failures - 1, 20)) * (0.5 + jitter)


class Failure(NamedTuple):
    error: Ec2Error
    at: float
    failures: int
    jitter: float
    since: float  # the first of the failures
    # For a shortage: the most blocks that are still worth asking for.
    most: int = 0

    def due(self, last_waiter: float | None) -> float:
        """`last_waiter` is when the newest of the pods that are waiting arrived."""
        if self.error.transient:
            unhurried = min(max(_TRANSIENT_SECONDS, (self.at - self.since) / 2), _OUTAGE_SECONDS)
            longest = unhurried if last_waiter is None else _URGENT_SECONDS
            return self.at + pause(self.failures, self.jitter, longest)
        if last_waiter is not None and last_waiter > self.at:
            return self.at + self._retest()
        return self.at + pause(self.failures + 4, self.jitter, _LASTING_SECONDS)

    def stands_for(self, arrived: float) -> bool:
        """Whether a pod that arrived then is told of it, and does not wait for another try."""
        return arrived <= self.at or arrived + _RETEST_SECONDS < self.at + self._retest()

    def _retest(self) -> float:
        if self.error.code not in SHORTAGES or self.failures <= _QUICK_RETESTS:
            return _RETEST_SECONDS
        return min(2.0 ** min(self.failures - _QUICK_RETESTS, 20), _SLOWEST_RETEST_SECONDS)


class Backoff:
    def __init__(self) -> None:
        self.refusals: dict[Topic, Failure] = {}
        # By subnet ID, and by whether it is prefixes that the subnet lacks.
        self.shortages: dict[tuple[str, bool], Failure] = {}
        self.calm_at = float("-inf")  # until then, calls that change something are scarce

    def refused(self, step: Step, error: Ec2Error, now: float, jitter: float) -> None:
        last = self.refusals.get(topic(step))
        self.refusals[topic(step)] = _after(last, error, now, jitter)
        if error.code == THROTTLED and isinstance(step, (Describe, *GROWTH)):
            self.calm_at = now + _CONGESTION_SECONDS * (0.5 + jitter)

    def throttles(self, key: Topic) -> bool:
        """Whether the last try was throttled."""
        return key in self.refusals and self.refusals[key].error.code == THROTTLED

    def favours_create(self, eni_id: str, now: float) -> bool:
        """Whether a new ENI is worth a try in place of an assign. Each action has its own rate."""
        return self.throttles((Assign, eni_id)) and not any(
            kind is Create and now < failure.at + _DETOUR_SECONDS
            for (kind, _), failure in self.refusals.items()
        )

    def short(
        self, subnet_id: str, prefixes: bool, most: int, error: Ec2Error, now: float, jitter: float
    ) -> None:
        last = self.shortages.get((subnet_id, prefixes))
        self.shortages[subnet_id, prefixes] = _after(last, error, now, jitter)._replace(most=most)

    def forget(self, now: float) -> None:
        """A passing failure of a step that has not been needed since says nothing any longer."""
        for key, failure in list(self.refusals.items()):
            if failure.error.transient and failure.at + _LASTING_SECONDS <= now:
                del self.refusals[key]

    def barred(self, now: float, last_waiter: float | None) -> dict[Topic, Failure]:
        return {key: s for key, s in self.refusals.items() if s.due(last_waiter) > now}

    def ceilings(self, now: float, last_waiter: float | None) -> dict[tuple[str, bool], int]:
        ceilings = {}
        for (subnet_id, prefixes), shortage in self.shortages.items():
            # A pod that single addresses can serve is no reason to try for a prefix again.
            if shortage.due(None if prefixes else last_waiter) > now:
                ceilings[subnet_id, prefixes] = shortage.most
            elif prefixes and not shortage.most:
                ceilings[subnet_id, prefixes] = 1  # only getting one ends the use of singles
        return ceilings

    def times(self, last_waiter: float | None) -> Iterator[float]:
        yield self.calm_at
        for failure in self.refusals.values():
            yield failure.due(last_waiter)
            if failure.error.transient:
                yield failure.at + _LASTING_SECONDS
        for (_, prefixes), shortage in self.shortages.items():
            yield shortage.due(None if prefixes else last_waiter)


def _after(last: Failure | None, error: Ec2Error, now: float, jitter: float) -> Failure:
    failures, since = (last.failures, last.since) if last else (0, now)
    return Failure(error, now, failures + 1, jitter, since)


class HoldDown:
    """How long addresses must be surplus before they go back.

    It doubles each time pods come for what was just released, so a swinging load soon costs no
    more calls, and it relaxes after half an hour without such a regret.
    """

    _SHORTEST, _LONGEST, _REGRET, _CALM = 20.0, 900.0, 600.0, 1800.0

    def __init__(self) -> None:
        self._seconds = self._SHORTEST
        self._since: float | None = None
        self._released = self._regretted = float("-inf")

    @property
    def ends(self) -> float:
        return float("inf") if self._since is None else self._since + self._seconds

    def allows(self, surplus: bool, now: float) -> bool:
        if not surplus:
            self._since = None
            return False
        if self._since is None:
            self._since = now
        if now - self._regretted > self._CALM:
            self._seconds = self._SHORTEST
        if now < self.ends:
            return False
        self._since, self._released = None, now
        return True

    def grew(self, last_arrival: float, now: float) -> None:
        if self._released < last_arrival and now - self._released < self._REGRET:
            self._seconds = min(2 * self._seconds, self._LONGEST)
            self._released, self._regretted = float("-inf"), now
