"""When the pool must compare its inventory with EC2, and whether to include detached ENIs."""

from ipamd.pool.inventory import SETTLE_SECONDS
from ipamd.pool.steps import Describe

# A new ENI that a Describe does not show may still exist, so describe again after these times.
_RECHECK_SECONDS = (20.0, 60.0, 300.0)
# How long the search for detached ENIs is postponed while EC2 throttles.
_POSTPONE_SECONDS = 300.0


class Resync:
    def __init__(self, now: float, in_flight: bool) -> None:
        # Nothing is changed in EC2 until a Describe has been sent after this time.
        self.required_since: float | None = now
        # A call from before the restart may take effect after the first Describe.
        self.scheduled = [now + SETTLE_SECONDS] if in_flight else []
        self._with_detached = True
        self._postpone = _POSTPONE_SECONDS

    def failed(self, jitter: float) -> None:
        self._postpone = _POSTPONE_SECONDS * (0.5 + jitter)

    def require(self, now: float, with_detached: bool) -> None:
        self.required_since = now
        self._with_detached |= with_detached

    def schedule(self, at: float) -> None:
        if not any(at <= planned < at + 1 for planned in self.scheduled):
            self.scheduled.append(at)

    def due(self, now: float, one_call: bool) -> Describe | None:
        """Including detached ENIs takes two calls in a row, which seldom works under throttling."""
        required = self.required_since is not None
        if not required and not any(at <= now for at in self.scheduled):
            return None
        return Describe(self._with_detached and not (one_call and required))

    def began(self, now: float) -> None:
        self.scheduled = [at for at in self.scheduled if at > now]

    def succeeded(
        self, step: Describe, asked: float, now: float, lost_detached: bool, lost_attached: bool
    ) -> None:
        """The last two arguments say whether a known ENI of that kind was missing in the reply."""
        if self.required_since is not None and self.required_since <= asked:
            self.required_since = None
        if lost_detached:  # if it still exists, it would leak
            self._with_detached = True
            self.scheduled += [now + seconds for seconds in _RECHECK_SECONDS]
        if lost_attached and not step.with_detached:
            self.require(now, with_detached=True)  # it may still exist, with pods' addresses
        elif self.required_since is None and not self.scheduled:
            if step.with_detached:
                self._with_detached = False
            elif self._with_detached:
                self.schedule(now + self._postpone)
