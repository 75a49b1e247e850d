"""The addresses that DNS gave each local pod, and until when. It mirrors the kernel's sets."""

from collections.abc import Iterable
from typing import NamedTuple

from ipamd.policy.api import Packed
from ipamd.policy.ruleset import Set

MOST_OF_A_POD = 5_000
MOST_OF_THE_NODE = 50_000
# A client must be able to use an answer whose TTL is 0.
SHORTEST_SECONDS = 5
LONGEST_SECONDS = 86_400
# A resolver counts a TTL down in whole seconds. With this margin, its repeated answers need no
# change in the kernel.
_MARGIN_SECONDS = 2


class Entry(NamedTuple):
    """An element of one domain's set."""

    domain: Set
    pod: Packed
    address: Packed

    @property
    def key(self) -> bytes:
        return self.pod + self.address


class LearntAddresses:
    def __init__(self) -> None:
        # When each entry expires. A pod's entries are in the order in which they were last learnt.
        self._by_pod: dict[Packed, dict[Entry, float]] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def has(self, entry: Entry, now: float) -> bool:
        return self._by_pod.get(entry.pod, {}).get(entry, now) > now

    def lacking(self, answered: Iterable[tuple[Entry, int]], now: float) -> dict[Entry, float]:
        """Takes entries with TTLs. Returns those that would expire too early, with new times."""
        found: dict[Entry, float] = {}
        for entry, ttl in answered:
            seconds = min(max(ttl, SHORTEST_SECONDS), LONGEST_SECONDS)
            if not self.has(entry, now + seconds):
                found[entry] = max(seconds + _MARGIN_SECONDS, found.get(entry, 0))
        return found

    def add(self, lifetimes: dict[Entry, float], now: float) -> list[Entry]:
        """Returns what it evicted: at a limit, the pod with most entries loses its oldest."""
        evicted = []
        for entry, seconds in lifetimes.items():
            own = self._by_pod.setdefault(entry.pod, {})
            self._count += own.pop(entry, None) is None
            own[entry] = now + seconds
            if len(own) > MOST_OF_A_POD or self._count > MOST_OF_THE_NODE:
                largest = max(self._by_pod.values(), key=len)
                evicted.append(next(iter(largest)))
                self.remove(evicted[-1:])
        return [entry for entry in evicted if not self.has(entry, now)]

    def remove(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            own = self._by_pod[entry.pod]
            del own[entry]
            self._count -= 1
            if not own:
                del self._by_pod[entry.pod]

    def pods(self) -> list[Packed]:
        return list(self._by_pod)

    def of_pod(self, pod: Packed) -> list[Entry]:
        return list(self._by_pod.get(pod, ()))

    def lifetimes(self, now: float) -> dict[Entry, float]:
        """The seconds that each entry has left."""
        ends = (each for own in self._by_pod.values() for each in own.items())
        return {entry: end - now for entry, end in ends if end > now}

    def all(self) -> list[Entry]:
        return [entry for own in self._by_pod.values() for entry in own]

    def expired(self, now: float) -> list[Entry]:
        return [entry for own in self._by_pod.values() for entry, end in own.items() if end <= now]
