"""Counts the reasons why ADDs were told to try again later, to explain a missed target."""

from collections import Counter

from scripts.benchmarks.figures import Figure

# The first match counts. A message may match several, as when EC2 refuses and a wait runs out.
_REASONS = {
    "the node is full": "the node was full",
    "ipamd does not answer": "no daemon answered",
    "no address came within": "the wait ran out",
    "free address": "the subnet was full",
    "Too many open files": "the host had run out of something",
    "ec2:": "EC2 refused",
}
_OTHER = "something else was amiss"


class Refusals:
    def __init__(self) -> None:
        self._all: Counter[str] = Counter()
        self._recent: Counter[str] = Counter()
        self._samples: dict[str, str] = {}

    def note(self, node: str, message: str) -> None:
        reason = next((name for words, name in _REASONS.items() if words in message), _OTHER)
        self._all[reason] += 1
        self._recent[key := f"{node}, as {reason}"] += 1
        self._samples[key] = message

    def recent(self) -> list[str]:
        """Since the last call: a line for each node and reason, with the last such message."""
        counts, self._recent = self._recent, Counter()
        return [f"{n} refused on {key}: {self._samples[key]}" for key, n in counts.most_common()]

    def figures(self) -> list[Figure]:
        return [
            Figure(f"refused as {name}", self._all[name]) for name in (*_REASONS.values(), _OTHER)
        ]
