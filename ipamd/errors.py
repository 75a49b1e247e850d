"""The failures that people get to read. Each says what went wrong and what to do about it."""

from collections.abc import Sequence

# EC2's codes for a call that is over the account's rate, and for a subnet that has run out.
THROTTLED = "RequestLimitExceeded"
SHORTAGES = ("InsufficientFreeAddressesInSubnet", "InsufficientCidrBlocks")


class Problem(Exception):
    """A failure with its cause and the way out."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}; {remedy}")
        self.cause = cause
        self.remedy = remedy


class SettingsError(Problem):
    """A setting has a value that the daemon cannot work with."""


class NoAddress(Problem):
    """The pool has no address for a pod, and waiting longer would not help."""


class BadNamespace(Problem):
    """A path does not lead to a pod's network namespace."""


class KernelError(Problem):
    """The kernel or iptables refused a change, or holds something other than it should."""

    def __init__(self, cause: str, remedy: str, errno: int = 0) -> None:
        super().__init__(cause, remedy)
        self.errno = errno


class AddressClaimed(KernelError):
    """A link that is no sandbox's of ours holds a pod's address on its ENI."""


class StoreError(Problem):
    """The state folder cannot be read or written."""


class MetadataError(Problem):
    """Instance metadata gave no usable answer."""


class Ec2Error(Problem):
    """An EC2 call failed.

    `uncertain` means that the call may have taken effect all the same, and `transient` that
    repeating it later may work with nobody's help.
    """

    def __init__(
        self, cause: str, remedy: str, *, code: str, transient: bool, uncertain: bool
    ) -> None:
        super().__init__(cause, remedy)
        self.code = code
        self.transient = transient
        self.uncertain = uncertain


def some(items: Sequence[object], most: int = 3, between: str = ", ") -> str:
    """For a message: the first few, and how many more there are."""
    more = f", and {len(items) - most} more" if len(items) > most else ""
    return between.join(map(str, items[:most])) + more


def printable(value: object) -> str:
    """Escapes control characters, so that a name from a user cannot control the terminal."""
    text = str(value)
    return text if text.isprintable() else text.encode("unicode_escape").decode()
