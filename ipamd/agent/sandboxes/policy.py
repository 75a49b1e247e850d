"""What ADD and DEL need from NetworkPolicy. `cluster.policy` provides it when the feature is on."""

from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from ipamd.model import Allocation, Pod


class PodPolicy(Protocol):
    async def until_known(self, pod: Pod | None, uid: str, deadline: float) -> None:
        """Waits until the pod's rules can be worked out. Raises NoAddress."""

    def with_rules(self, allocation: Allocation) -> AbstractContextManager[None]:
        """Puts the pod's rules in the kernel. If the block raises, they are removed again."""

    def update_rules(self, allocation: Allocation) -> None:
        """For a running sandbox whose pod has just become known."""

    def remove_rules(self, allocation: Allocation) -> None:
        """Removes the rules of a pod that has been disconnected."""


class NoPolicy:
    async def until_known(self, pod: Pod | None, uid: str, deadline: float) -> None:
        pass

    def with_rules(self, allocation: Allocation) -> AbstractContextManager[None]:
        return nullcontext()

    def update_rules(self, allocation: Allocation) -> None:
        pass

    def remove_rules(self, allocation: Allocation) -> None:
        pass
