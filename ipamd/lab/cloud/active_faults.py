"""The faults that are on, and which requests they affect. Used under the cloud's lock."""

from dataclasses import dataclass
from typing import Any

from ipamd.lab.cloud.model import Document, Snapshot


def _target(arguments: dict[str, Any]) -> list[object]:
    return [arguments.get(key) for key in ("action", "instance", "eni", "subnet")]


@dataclass(frozen=True, eq=False)
class ActiveFault:
    name: str
    arguments: dict[str, Any]
    since: float
    # What metadata shows while it is stale.
    frozen: Snapshot | None = None
    # The ENIs that fill a subnet for as long as the fault is on.
    filler_enis: tuple[str, ...] = ()


class ActiveFaults:
    def __init__(self) -> None:
        # Each with the number of requests that it may still affect, or None for no limit.
        self._on: dict[ActiveFault, int | None] = {}

    def turn_on(self, fault: ActiveFault) -> None:
        self._on[fault] = fault.arguments.get("count")

    def turn_off(self, name: str | None, target: dict[str, Any] | None = None) -> list[ActiveFault]:
        """Removes all faults, those of one name, or the one with that name and target."""
        ended = list(self._on) if name is None else self.all_named(name)
        if target is not None:
            ended = [fault for fault in ended if _target(fault.arguments) == _target(target)]
        for fault in ended:
            del self._on[fault]
        return ended

    def all_named(self, name: str) -> list[ActiveFault]:
        return [fault for fault in self._on if fault.name == name]

    def trigger(self, name: str, instance: str | None, action: str = "") -> ActiveFault | None:
        """The fault of that name that applies to this request. Its count goes down by one."""
        for fault in self.all_named(name):
            only = fault.arguments
            if only.get("instance", instance) == instance and only.get("action", action) == action:
                left = self._on[fault]
                if left == 1:
                    del self._on[fault]
                elif left:
                    self._on[fault] = left - 1
                return fault
        return None

    def listing(self) -> list[Document]:
        return [
            {"name": fault.name, **fault.arguments, **({"count": left} if left else {})}
            for fault, left in self._on.items()
        ]
