"""Annotates each pod with its address, for software that cannot wait for the pod's status."""

import asyncio
import math
import time
from collections import defaultdict

from ipamd.agent.addresses.events import AllocationChanged
from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.wakeup import now
from ipamd.kube import pods
from ipamd.kube.backoff import Backoff
from ipamd.kube.client import Client
from ipamd.kube.errors import ApiError
from ipamd.kube.pods import PodState
from ipamd.kube.watch import Watch
from ipamd.model import Allocation, Pod

# Lets the ADD's reply go first, and makes one pass serve a burst.
_GATHER_SECONDS = 0.05
# How long after a pod's deletion its ADD may still come, or still be waiting.
_LATE_ADD_SECONDS = 300.0
# A webhook may refuse one pod, which must not delay the others.
_REFUSED_SECONDS = 60.0


class Annotator:
    """A pod and its replacement have the same name, so the name does not identify the pod.

    A sandbox belongs to a pod if the runtime gave that pod's UID, or if the pod's status has its
    address. It also does if it was made after the pod appeared, unless an ADD for an earlier pod of
    that name may still have been on its way.
    """

    def __init__(self, client: Client, node_state: NodeState, own_pods: Watch[PodState]) -> None:
        self._client = client
        self._allocations = node_state.allocations
        self._pods = own_pods
        self._wakeup = node_state.events.wakeup(AllocationChanged)
        self._appeared_ns: dict[str, float] = {}  # by UID
        self._late_adds: dict[Pod, float] = {}
        self._written: dict[str, str] = {}  # by UID, until the watch shows it
        self._refused: dict[str, float] = {}  # by UID, with the time of the next try
        own_pods.on_change(self._note)

    async def run(self) -> None:
        backoff = Backoff()
        self._wakeup.notify()
        while True:
            await self._wakeup.wait(min(self._refused.values(), default=math.inf))
            await asyncio.sleep(_GATHER_SECONDS)
            try:
                await self._write_all()
            except ApiError:
                await backoff.pause()
                self._wakeup.notify()
            else:
                backoff.reset()

    async def _write_all(self) -> None:
        self._refused = {uid: until for uid, until in self._refused.items() if until > now()}
        by_pod = defaultdict(list)
        for allocation in self._allocations.values():
            if not allocation.sandbox.position:
                by_pod[allocation.pod].append(allocation)
        for state in list(self._pods.objects.values()):
            address = self._address_of(state, by_pod[state.pod])
            shown = self._written.get(state.uid, state.annotation)
            if address == shown or state.uid in self._refused:
                continue
            try:
                await pods.annotate(self._client, state, address)
            except ApiError as error:
                if error.transient:
                    raise
                self._refused[state.uid] = now() + _REFUSED_SECONDS
            else:
                if state.uid in self._appeared_ns:
                    self._written[state.uid] = address

    def _address_of(self, state: PodState, same_name: list[Allocation]) -> str:
        appeared = self._appeared_ns.get(state.uid, math.inf)
        own = [
            allocation
            for allocation in same_name
            if allocation.pod_uid == state.uid
            or state.address in map(str, allocation.vpc_addresses)
            or allocation.allocated_ns > appeared
        ]
        if own:
            return _text(max(own, key=lambda allocation: allocation.allocated_ns))
        # The last daemon may have written it, for a pod that the kubelet is yet to report.
        held = any(_text(allocation) == state.annotation for allocation in same_name)
        return state.annotation if held else ""

    def _note(self, old: PodState | None, new: PodState | None) -> None:
        same = old and new and old.uid == new.uid
        if old:
            self._written.pop(old.uid, None)
        if old and not same:
            del self._appeared_ns[old.uid]
            self._late_adds = {pod: end for pod, end in self._late_adds.items() if end > now()}
            if not old.address:
                self._late_adds[old.pod] = now() + _LATE_ADD_SECONDS
        if new and not same:
            ambiguous = self._late_adds.get(new.pod, 0) > now()
            self._appeared_ns[new.uid] = math.inf if ambiguous else time.time_ns()
        self._wakeup.notify()


def _text(allocation: Allocation) -> str:
    return ",".join(map(str, allocation.vpc_addresses))
