"""What a check yields: a Finding for each fault, and strings as notes on what it saw."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

# The daemon repairs routing within 2 s, and an ADD or a DEL takes far less.
KERNEL_GRACE = 2.5
# A new ENI's link can take this many seconds to appear. So can a change in EC2's replies.
EC2_GRACE = 12.0

FIX = "run `ipamctl doctor --fix`"
START = "start ipamd"


@dataclass(frozen=True)
class Finding:
    """Findings are equal if subject and cause are equal, so two runs can be compared."""

    subject: str  # a pod, an ENI's ID, or "the node"
    cause: str
    remedy: str = field(compare=False)
    fix: Callable[[], object] | None = field(default=None, compare=False)
    # Report it only if it lasts this many seconds: a running daemon may be in mid-change.
    grace: float = field(default=KERNEL_GRACE, compare=False)
    # The delay comes from EC2 or metadata, so `grace` applies even if no daemon runs.
    lags: bool = field(default=False, compare=False)
    # The affected pods, if the subject is an ENI.
    pods: tuple[str, ...] = field(default=(), compare=False)


class Unjudged(str):
    """A note on something that a check saw and cannot judge. The check is then not `ok`."""


Results = Iterator[Finding | str]
