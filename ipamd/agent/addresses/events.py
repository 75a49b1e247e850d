"""What can happen to the node's state. The parts of the agent follow these events, and so need not
call one another.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from ipamd.agent.wakeup import AFTER_REPLY, Wakeup
from ipamd.errors import NoAddress
from ipamd.model import Allocation, Pod


class Event:
    """Subscribe to this class to get every event."""


@dataclass(frozen=True)
class AllocationChanged(Event):
    """A sandbox has got its addresses, has given them up, or has another veth."""

    allocation: Allocation


class AddressesFreed(AllocationChanged):
    """A sandbox has given its addresses up. Usually their cooldown begins."""


class EnisChanged(Event):
    """ENIs, or the addresses of running pods on them, may have changed. Routing must follow."""


@dataclass(frozen=True)
class EniReady(Event):
    """Its link is up and has its routes, so pods can get its addresses."""

    eni_id: str


class VpcChanged(Event):
    """The CIDRs of the VPC or of its peered VPCs have changed."""


class PoolChanged(Event):
    """Anything else that the pool's plan depends on: a step, a target, a cooldown."""


class DemandChanged(Event):
    """More or fewer pods are waiting for an address, or are expected to ask for one."""


@dataclass(frozen=True)
class AddressRefused(Event):
    pod: Pod | None
    pool: str
    error: NoAddress


_Kind = TypeVar("_Kind", bound=Event)


class Events:
    def __init__(self) -> None:
        self._listeners: list[tuple[type[Event], Callable[[Any], None]]] = []
        self._wakeups: WeakKeyDictionary[Wakeup, tuple[type[Event], ...]] = WeakKeyDictionary()

    def subscribe(self, kind: type[_Kind], listener: Callable[[_Kind], None]) -> None:
        """The listener runs inside `publish`. It must not call a command of the state."""
        self._listeners.append((kind, listener))

    def wakeup(self, *kinds: type[Event]) -> Wakeup:
        """It is notified of these events for as long as the caller keeps it.

        Allocations change during CNI calls, so it hears of those only after the reply.
        """
        wakeup = Wakeup()
        self._wakeups[wakeup] = kinds
        return wakeup

    def publish(self, event: Event) -> None:
        for kind, listener in self._listeners:
            if isinstance(event, kind):
                listener(event)
        if isinstance(event, AllocationChanged):
            asyncio.get_running_loop().call_later(AFTER_REPLY, self._wake, event)
        else:
            self._wake(event)

    def _wake(self, event: Event) -> None:
        for wakeup, kinds in self._wakeups.items():
            if isinstance(event, kinds):
                wakeup.notify()
