"""The state of each ENI, and the one table of its transitions."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto


class EniState(Enum):
    ABSENT = auto()  # not known, or deleted
    CREATED = auto()  # just created, and to be attached next
    DETACHED = auto()  # attached only if a plan needs it
    UNMANAGED = auto()  # attached, but not ours to use
    WAITING_FOR_LINK = auto()  # attached, and its link has never been up
    READY = auto()  # the only state in which new pods get its addresses
    LINK_LOST = auto()
    REMOVING = auto()  # a Remove step is running
    MUST_REMOVE = auto()  # EC2 may be detaching or deleting it, so it is never used again


class Event(Enum):
    CREATE_SUCCEEDED = auto()
    ATTACH_REFUSED = auto()
    FOUND_DETACHED = auto()
    FOUND_UNMANAGED = auto()
    FOUND_ATTACHED = auto()
    FOUND_REATTACHED = auto()  # attached, and it has been READY before
    FOUND_GONE = auto()
    LINK_UP = auto()
    LINK_DOWN = auto()
    REMOVE_BEGAN = auto()
    REMOVE_REFUSED = auto()  # EC2 certainly changed nothing
    REMOVE_UNCERTAIN = auto()


_S = EniState
_UNLINKED = (_S.WAITING_FOR_LINK, _S.LINK_LOST)
_MANAGED = (*_UNLINKED, _S.READY)
_NOT_ATTACHED = (_S.CREATED, _S.DETACHED)
_STAYING = (*_NOT_ATTACHED, _S.UNMANAGED, *_MANAGED)
LEAVING = (_S.REMOVING, _S.MUST_REMOVE)

# For each event: the states that it applies to, and the next state. It changes no other state.
# None stands for the state that the ENI would have if its removal had never begun.
TRANSITIONS: dict[Event, tuple[tuple[EniState, ...], EniState | None]] = {
    Event.CREATE_SUCCEEDED: ((_S.ABSENT, _S.DETACHED, _S.UNMANAGED, *_MANAGED), _S.CREATED),
    Event.ATTACH_REFUSED: ((_S.CREATED,), _S.DETACHED),
    Event.FOUND_DETACHED: ((_S.ABSENT, _S.UNMANAGED, *_MANAGED), _S.DETACHED),
    Event.FOUND_UNMANAGED: ((_S.ABSENT, *_NOT_ATTACHED, *_MANAGED), _S.UNMANAGED),
    Event.FOUND_ATTACHED: ((_S.ABSENT, *_NOT_ATTACHED, _S.UNMANAGED), _S.WAITING_FOR_LINK),
    Event.FOUND_REATTACHED: ((*_NOT_ATTACHED, _S.UNMANAGED), _S.LINK_LOST),
    Event.FOUND_GONE: ((*_STAYING, *LEAVING), _S.ABSENT),
    Event.LINK_UP: (_UNLINKED, _S.READY),
    Event.LINK_DOWN: ((_S.READY,), _S.LINK_LOST),
    Event.REMOVE_BEGAN: (_STAYING, _S.REMOVING),
    Event.REMOVE_REFUSED: ((_S.REMOVING,), None),
    Event.REMOVE_UNCERTAIN: ((_S.ABSENT, *_STAYING, _S.REMOVING), _S.MUST_REMOVE),
}


@dataclass
class _Record:
    state: EniState = EniState.ABSENT
    since: float = 0
    ignoring_removal: EniState = EniState.ABSENT
    was_ready: bool = False


_UNKNOWN = _Record()


class EniStates:
    def __init__(self) -> None:
        self._records: dict[str, _Record] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._records))

    def of(self, eni_id: str) -> EniState:
        return self._records.get(eni_id, _UNKNOWN).state

    def ignoring_removal(self, eni_id: str) -> EniState:
        """An ENI keeps its link until EC2 detaches it, and is used again if EC2 refuses to."""
        return self._records.get(eni_id, _UNKNOWN).ignoring_removal

    def leaving(self) -> frozenset[str]:
        return frozenset(id for id, record in self._records.items() if record.state in LEAVING)

    def unlinked_since(self) -> dict[str, float]:
        return {id: each.since for id, each in self._records.items() if each.state in _UNLINKED}

    def apply(self, eni_id: str, event: Event, now: float) -> bool:
        """Returns whether anything changed."""
        record = self._records.setdefault(eni_id, _Record())
        before = record.state, record.ignoring_removal
        if event is Event.FOUND_ATTACHED and record.was_ready:
            event = Event.FOUND_REATTACHED
        sources, target = TRANSITIONS[event]
        if record.state in sources:
            record.state, record.since = target or record.ignoring_removal, now
        if record.ignoring_removal in sources and target and target not in LEAVING:
            record.ignoring_removal = target
        record.was_ready |= record.ignoring_removal is EniState.READY
        if record.state is EniState.ABSENT:
            del self._records[eni_id]
        return before != (record.state, record.ignoring_removal)
