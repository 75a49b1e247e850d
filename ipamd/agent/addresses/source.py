"""Where a sandbox's addresses come from: `warm_pool.WarmPool` or `branches.Branches`."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol

from ipamd.model import Address, Allocation, Placement, Pod, Sandbox


class Claim(NamedTuple):
    """A request for the addresses of one interface."""

    sandbox: Sandbox
    pod: Pod | None
    placement: Placement
    deadline: float
    allocation_with: Callable[[tuple[Address, ...]], Allocation]


class AddressSource(Protocol):
    def acquire(self, *claims: Claim) -> AbstractAsyncContextManager[list[Allocation]]:
        """Waits until it can meet all the claims at once, and stores their allocations.

        If the block raises, that is undone. Raises NoAddress at the deadline, or as soon as it is
        clear that waiting will not help.
        """

    def release(self, allocation: Allocation) -> None:
        """Takes back the addresses of a sandbox that has been disconnected."""


class Sources(NamedTuple):
    pools: AddressSource
    branches: AddressSource

    def of(self, pod: Placement | Allocation) -> AddressSource:
        return self.branches if pod.branch else self.pools
