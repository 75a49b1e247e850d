"""How long a surplus must last before it is released to EC2."""

_SHORTEST_SECONDS, _LONGEST_SECONDS = 20.0, 900.0
# If new pods make the pool grow this soon after a release, the release was premature. That
# doubles the delay, so that a load that rises and falls soon stops causing EC2 calls.
_PREMATURE_SECONDS = 600.0
_RESET_SECONDS = 1800.0  # the delay resets after this long without a premature release


class ReleaseDelay:
    def __init__(self) -> None:
        self._seconds = _SHORTEST_SECONDS
        self._since: float | None = None
        self._released_at = self._doubled_at = float("-inf")

    @property
    def ends(self) -> float:
        return float("inf") if self._since is None else self._since + self._seconds

    def allows(self, surplus: bool, now: float) -> bool:
        if not surplus:
            self._since = None
            return False
        if self._since is None:
            self._since = now
        if now - self._doubled_at > _RESET_SECONDS:
            self._seconds = _SHORTEST_SECONDS
        if now < self.ends:
            return False
        self._since, self._released_at = None, now
        return True

    def grew(self, last_arrival: float, now: float) -> None:
        if self._released_at < last_arrival and now - self._released_at < _PREMATURE_SECONDS:
            self.double(now)

    def double(self, now: float) -> None:
        self._seconds = min(2 * self._seconds, _LONGEST_SECONDS)
        self._released_at, self._doubled_at = float("-inf"), now
