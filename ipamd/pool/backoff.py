"""When to retry a failed step, and how many blocks to ask of a subnet that is running out."""

from collections.abc import Iterator
from typing import NamedTuple

from ipamd.errors import SHORTAGES, THROTTLED, Ec2Error
from ipamd.pool.steps import GROWTH, Assign, AssignPrefix6, Attach, Create, Describe, Reclaim, Step

_FIRST_SECONDS = 0.5
_TRANSIENT_SECONDS = 30.0
_OUTAGE_SECONDS = 120.0  # the longest pause, once failures have lasted this long
_URGENT_SECONDS = 5.0  # the longest pause while a pod waits
_LASTING_SECONDS = 300.0
# A lasting refusal is retried for each pod that finds no address, but at most this often.
_RETEST_SECONDS = 1.0
# All nodes of a full subnet keep retrying. So after this many failures, or this long after the
# first, a node retries only this often.
_QUICK_RETESTS, _QUICK_SECONDS, _SLOW_RETEST_SECONDS = 8, 45.0, 60.0
# For this long after a call was throttled, the pool makes as few calls as it can.
_THROTTLED_SECONDS = 240.0
# A Create replaces a throttled Assign only this often, since nodes with full ENIs need that rate.
_CREATE_INSTEAD_SECONDS = 60.0


BackoffKey = tuple[type, object]


def backoff_key(step: Step) -> BackoffKey:
    """Steps with the same key share a backoff. A refusal on one ENI does not delay others."""
    match step:
        case Describe():
            return Describe, None
        case Attach():  # what stops one attach would stop a new ENI's on that card too
            return Attach, step.place.card or None
        case Create():
            return Create, (step.pool, step.subnet.id, step.groups)
        case Reclaim():
            return Reclaim, step.block
        case AssignPrefix6() if step.wanted:
            return Reclaim, step.wanted
    return type(step), step.eni_id


def pause(failures: int, jitter: float, longest: float = _TRANSIENT_SECONDS) -> float:
    """Doubles with each failure. `jitter`, from 0 to 1, keeps nodes from retrying together."""
    return min(longest, _FIRST_SECONDS * 2.0 ** min(failures - 1, 20)) * (0.5 + jitter)


class Failure(NamedTuple):
    error: Ec2Error
    at: float
    failures: int
    jitter: float
    since: float  # the time of the first failure
    # For a shortage: the most blocks that are still worth asking for.
    most: int = 0
    repeats: int = 1  # how many of the latest failures had this error's code

    def due(self, last_waiter: float | None) -> float:
        """When to retry. `last_waiter` is when the newest waiting pod arrived."""
        if self.error.transient and last_waiter is not None:
            return self.at + pause(self.failures, self.jitter, _URGENT_SECONDS)
        if self.error.transient:  # no pod waits, so the pause doubles twice with each failure
            longest = min(max(_TRANSIENT_SECONDS, self.at - self.since), _OUTAGE_SECONDS)
            return self.at + pause(2 * self.failures - 1, self.jitter, longest)
        if last_waiter is not None and last_waiter > self.at:
            return self.at + self._retest()
        return self.at + pause(self.failures + 4, self.jitter, _LASTING_SECONDS)

    def applies_to(self, arrived: float) -> bool:
        """Whether a pod that arrived then fails with this error, without waiting for a retry."""
        return arrived <= self.at or arrived + _RETEST_SECONDS < self.at + self._retest()

    def _retest(self) -> float:
        is_new = self.failures <= _QUICK_RETESTS and self.at - self.since < _QUICK_SECONDS
        is_quick = is_new or self.error.code not in SHORTAGES
        return _RETEST_SECONDS if is_quick else _SLOW_RETEST_SECONDS


class Backoff:
    def __init__(self) -> None:
        self.refusals: dict[BackoffKey, Failure] = {}
        # By subnet ID, and by whether it is prefixes that the subnet lacks.
        self.shortages: dict[tuple[str, bool], Failure] = {}
        self.throttled_until = float("-inf")

    def refused(self, step: Step, error: Ec2Error, now: float, jitter: float) -> None:
        last = self.refusals.get(backoff_key(step))
        self.refusals[backoff_key(step)] = _after(last, error, now, jitter)
        if error.code == THROTTLED and isinstance(step, (Describe, *GROWTH)):
            self.throttled_until = now + _THROTTLED_SECONDS * (0.5 + jitter)

    def throttles(self, key: BackoffKey) -> bool:
        """Whether the last try was throttled."""
        return key in self.refusals and self.refusals[key].error.code == THROTTLED

    def favours_create(self, eni_id: str, now: float) -> bool:
        """Whether to try Create instead of Assign. EC2 limits the rate of each separately."""
        return self.throttles((Assign, eni_id)) and not any(
            kind is Create and now < failure.at + _CREATE_INSTEAD_SECONDS
            for (kind, _), failure in self.refusals.items()
        )

    def ran_out(
        self, subnet_id: str, prefixes: bool, most: int, error: Ec2Error, now: float, jitter: float
    ) -> None:
        last = self.shortages.get((subnet_id, prefixes))
        if last and now - last.at > 2 * _LASTING_SECONDS:
            last = None  # longer than any pause between retries, so this is a new shortage
        self.shortages[subnet_id, prefixes] = _after(last, error, now, jitter)._replace(most=most)

    def forget(self, now: float) -> None:
        """Drops old transient failures of steps that were never retried."""
        for key, failure in list(self.refusals.items()):
            if failure.error.transient and failure.at + _LASTING_SECONDS <= now:
                del self.refusals[key]

    def in_backoff(self, now: float, last_waiter: float | None) -> dict[BackoffKey, Failure]:
        return {key: each for key, each in self.refusals.items() if each.due(last_waiter) > now}

    def ceilings(self, now: float, last_waiter: float | None) -> dict[tuple[str, bool], int]:
        """The most blocks to ask for now, with the same keys as `shortages`."""
        ceilings = {}
        for (subnet_id, prefixes), shortage in self.shortages.items():
            # A pod that single addresses can serve is no reason to try for a prefix again.
            if shortage.due(None if prefixes else last_waiter) > now:
                ceilings[subnet_id, prefixes] = shortage.most
            elif prefixes and not shortage.most:
                ceilings[subnet_id, prefixes] = 1  # test with one; singles are used until it works
        return ceilings

    def times(self, last_waiter: float | None) -> Iterator[float]:
        yield self.throttled_until
        for failure in self.refusals.values():
            yield failure.due(last_waiter)
            if failure.error.transient:
                yield failure.at + _LASTING_SECONDS
        for (_, prefixes), shortage in self.shortages.items():
            yield shortage.due(None if prefixes else last_waiter)


def _after(last: Failure | None, error: Ec2Error, now: float, jitter: float) -> Failure:
    failures, since = (last.failures, last.since) if last else (0, now)
    repeats = last.repeats if last and last.error.code == error.code else 0
    return Failure(error, now, failures + 1, jitter, since, repeats=repeats + 1)
