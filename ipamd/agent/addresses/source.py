"""Where a sandbox's addresses come from. Today the only source is `warm_pool.WarmPool`."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol

from ipamd.model import Address, Allocation, Placement, Pod, Sandbox


class Claim(NamedTuple):
    """A sandbox's request for addresses."""

    sandbox: Sandbox
    pod: Pod | None
    placement: Placement
    deadline: float
    allocation_with: Callable[[tuple[Address, ...]], Allocation]


class AddressSource(Protocol):
    def acquire(self, claim: Claim) -> AbstractAsyncContextManager[Allocation]:
        """Waits for addresses and stores the allocation. If the block raises, that is undone.

        Raises NoAddress at the deadline, or as soon as it is clear that waiting will not help.
        """

    def release(self, allocation: Allocation) -> None:
        """For a sandbox that has been disconnected."""
