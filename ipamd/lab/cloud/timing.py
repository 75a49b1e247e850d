"""How long EC2 takes, and how many calls it accepts."""

from dataclasses import dataclass

from ipamd.lab.cloud.model import only_reads


@dataclass(frozen=True)
class Delays:
    """In seconds."""

    read: float = 0
    change: float = 0
    assign: float = 0
    attach: float = 0
    # From the start of the call until the ENI can be deleted.
    detach: float = 0
    # From the attach reply until the link shows.
    link: float = 0
    metadata: float = 0

    def reply(self, action: str) -> float:
        if only_reads(action):
            return self.read
        if action.startswith(("Assign", "Unassign")):
            return self.assign
        return self.attach if action == "AttachNetworkInterface" else self.change


DELAYS = {
    "realistic": Delays(
        read=0.15, change=0.4, assign=0.5, attach=0.75, detach=2.5, link=0.5, metadata=1
    ),
    "none": Delays(),
}


# A bucket's size, and the tokens that it gains each second.
READS, CHANGES = (100.0, 20.0), (50.0, 5.0)


class RateLimits:
    """A token bucket for each action, shared by the whole account."""

    def __init__(self, share: float = 1) -> None:
        """A simulation of part of a fleet gets that share of each bucket."""
        self._share = share
        self._buckets: dict[str, tuple[float, float]] = {}

    def admits(self, action: str, now: float) -> bool:
        size, refill = READS if only_reads(action) else CHANGES
        size, refill = max(size * self._share, 1), refill * self._share
        tokens, then = self._buckets.get(action, (size, now))
        tokens = min(size, tokens + (now - then) * refill)
        admitted = tokens >= 1
        self._buckets[action] = (tokens - admitted, now)
        return admitted
