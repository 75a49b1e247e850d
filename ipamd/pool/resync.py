"""When the pool's picture of the node must be checked against EC2, and how thoroughly."""

from ipamd.pool.inventory import SETTLE_SECONDS
from ipamd.pool.steps import Describe

# An ENI that was just created and has gone from a Describe may only be slow to show.
_LATER_LOOKS = (20.0, 60.0, 300.0)
# How long the second half of a thorough look is put off while EC2 throttles.
_PUT_OFF_SECONDS = 300.0


class Resync:
    def __init__(self, now: float, unsettled: bool) -> None:
        # Nothing is changed in EC2 until a Describe has been sent after this time.
        self.since: float | None = now
        # A call of the last daemon's may still land, or be missing from our first Describe.
        self.looks = [now + SETTLE_SECONDS] if unsettled else []
        self._thorough = True
        self._put_off = _PUT_OFF_SECONDS

    def throttled(self, jitter: float) -> None:
        self._put_off = _PUT_OFF_SECONDS * (0.5 + jitter)

    def arise(self, now: float, thorough: bool) -> None:
        self.since = now
        self._thorough |= thorough

    def suspect(self, at: float) -> None:
        if not any(at <= planned < at + 1 for planned in self.looks):
            self.looks.append(at)

    def due(self, now: float, sparing: bool) -> Describe | None:
        """A thorough look takes two calls in a row, which a drained bucket seldom grants."""
        if self.since is None and not (self.looks and min(self.looks) <= now):
            return None
        return Describe(self._thorough and not (sparing and self.since is not None))

    def looking(self, now: float) -> None:
        self.looks = [at for at in self.looks if at > now]

    def looked(
        self, look: Describe, asked: float, now: float, lost_loose: bool, lost_attached: bool
    ) -> None:
        """The last two say whether ENIs of either kind, that we knew of, were missing."""
        if self.since is not None and self.since <= asked:
            self.since = None
        if lost_loose:  # it would leak
            self._thorough = True
            self.looks += [now + seconds for seconds in _LATER_LOOKS]
        if lost_attached and not look.thorough:
            self.arise(now, thorough=True)  # it may still exist, with pods' addresses
        elif self.since is None and not self.looks:
            if look.thorough:
                self._thorough = False
            elif self._thorough:
                self.suspect(now + self._put_off)
