"""The errors that users see. Each states its cause and how to fix it."""

import errno
from collections.abc import Sequence

# EC2's error codes for throttling, and for a subnet that has no free address or prefix.
THROTTLED = "RequestLimitExceeded"
SHORTAGES = ("InsufficientFreeAddressesInSubnet", "InsufficientCidrBlocks")
DENIED = "UnauthorizedOperation"
ENI_IN_USE = "InvalidNetworkInterface.InUse"
ENI_NOT_FOUND = "InvalidNetworkInterfaceID.NotFound"
# Codes of our own, for errors that EC2 has no code for.
DEVICE_IN_USE = "DeviceIndexInUse"
MALFORMED = "MalformedReply"
# An error that may or may not pass is taken as lasting once it has come this many times in a row.
_LASTING_AFTER = 5


# The host is out of open files, memory, room or processes, or somebody else holds a lock.
_HOST_SHORTAGES = frozenset(
    getattr(errno, name)
    for name in ("EMFILE", "ENFILE", "ENOMEM", "ENOBUFS", "ENOSPC", "EDQUOT", "EAGAIN", "EBUSY")
)


class Problem(Exception):
    """The base of all expected errors. `remedy` tells the user what to do."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}; {remedy}")
        self.cause = cause
        self.remedy = remedy


class SettingsError(Problem):
    """A setting has a value that the daemon cannot work with."""


class NoAddress(Problem):
    """The pool has no address for a pod, and waiting longer would not help."""


class BadNamespace(Problem):
    """A path is not a pod's network namespace."""


class KernelError(Problem):
    """The kernel or iptables rejected a change, or its state is not the declared one."""

    def __init__(self, cause: str, remedy: str, errno: int = 0) -> None:
        super().__init__(cause, remedy)
        self.errno = errno


class AddressClaimed(KernelError):
    """Another link on the ENI already has the pod's address, and no known sandbox owns it."""


class StoreError(Problem):
    """The state folder cannot be read or written."""


class MetadataError(Problem):
    """Instance metadata gave no usable answer."""


class Ec2Error(Problem):
    """An EC2 call failed.

    `uncertain` means that the call may still have taken effect. `transient` means that a later
    retry may succeed without any action by the operator. An error with a `remedy_if_lasting` is
    transient only until it keeps coming.
    """

    def __init__(
        self,
        cause: str,
        remedy: str,
        *,
        code: str,
        transient: bool,
        uncertain: bool,
        remedy_if_lasting: str = "",
    ) -> None:
        super().__init__(cause, remedy)
        self.code = code
        self.transient = transient
        self.uncertain = uncertain
        self.remedy_if_lasting = remedy_if_lasting

    def repeated(self, times: float) -> "Ec2Error":
        """The error as it counts when it has come this many times in a row."""
        if not self.remedy_if_lasting or times < _LASTING_AFTER:
            return self
        return Ec2Error(
            f"{self.cause}, again and again",
            self.remedy_if_lasting,
            code=self.code,
            transient=False,
            uncertain=self.uncertain,
        )


def is_host_shortage(error: BaseException) -> bool:
    """Whether the host lacks something that it may have again soon."""
    if isinstance(error, OSError | KernelError):
        return error.errno in _HOST_SHORTAGES
    return isinstance(error, StoreError | MemoryError)


def some(items: Sequence[object], most: int = 3, between: str = ", ") -> str:
    """Lists the first few items for a message, as in "a, b, c, and 2 more"."""
    more = f", and {len(items) - most} more" if len(items) > most else ""
    return between.join(map(str, items[:most])) + more


def printable(value: object) -> str:
    """Escapes control characters, so that a name from a user cannot control the terminal."""
    text = str(value)
    return text if text.isprintable() else text.encode("unicode_escape").decode()
