"""ADD: gives a sandbox its addresses and its interfaces.

Nothing awaits between taking the addresses and wiring the pod, or undoing both. So no other task
ever sees a sandbox that is half made.
"""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from ipamd.agent.addresses.node_state import NodeState
from ipamd.agent.addresses.source import Claim, Sources
from ipamd.agent.sandboxes.lifecycle import Sandboxes
from ipamd.agent.sandboxes.placement import Placer
from ipamd.agent.sandboxes.policy import PodPolicy
from ipamd.agent.sandboxes.wiring import WiredSandbox, Wiring
from ipamd.agent.wakeup import now
from ipamd.config import Settings
from ipamd.datapath.namespace import PodNamespace
from ipamd.model import Address, Allocation, Placement, Pod, Sandbox, pool_of_card


class AddRequest(NamedTuple):
    sandbox: Sandbox
    pod: Pod | None
    network: str
    netns: str
    mtu: int
    pod_uid: str
    annotations: Mapping[str, str] | None  # None if the runtime passes none


@dataclass(frozen=True)
class Adder:
    settings: Settings
    state: NodeState
    place: Placer
    sources: Sources
    policy: PodPolicy
    wiring: Wiring
    sandboxes: Sandboxes

    async def add(self, request: AddRequest) -> list[WiredSandbox]:
        """The interface that was asked for, and then those on further network cards."""
        deadline = now() + self.settings.add_timeout
        with PodNamespace(request.netns) as namespace:
            async with self.sandboxes.adding(request.sandbox), self.wiring.deleter.after_failure():
                if first := await self._add_again(request.sandbox, namespace):
                    others = self.state.on_other_cards(request.sandbox)
                    again = [await self._add_again(each.sandbox, namespace) for each in others]
                    wired = [first, *filter(None, again)]
                else:
                    wired = await self._add_new(request, namespace, deadline)
                await self.wiring.until_usable(wired, namespace)
        return wired

    async def _add_new(
        self, request: AddRequest, namespace: PodNamespace, deadline: float
    ) -> list[WiredSandbox]:
        sandbox, pod, uid = request.sandbox, request.pod, request.pod_uid
        placement = Placement()
        if pod:
            placement = await self.place(pod, uid, request.annotations, deadline)
        await self.policy.until_known(pod, uid, deadline)
        placements = {sandbox: placement}
        if placement.all_cards and sandbox == sandbox.at_position(0):
            for position, card in enumerate(self.state.cards()):
                placements[sandbox.at_position(position)] = Placement(
                    pool_of_card(card), all_cards=True
                )
        self.sandboxes.free_superseded(sandbox, pod, uid, placement)
        await self.wiring.deleter.until_deleted(
            self.wiring.name_for(each, pod, where.branch) for each, where in placements.items()
        )
        claims = []
        for each, where in placements.items():
            allocation_with = partial(self._allocation, request, each, where, namespace.cookie)
            claims.append(Claim(each, pod, where, deadline, allocation_with))
        # If a step fails, each step before it undoes its own work.
        async with self.sources.of(placement).acquire(*claims) as allocations:
            return self._wire(allocations, namespace)

    def _wire(self, allocations: list[Allocation], namespace: PodNamespace) -> list[WiredSandbox]:
        wired = []
        with ExitStack() as rules, ExitStack() as undo:
            for allocation in allocations:
                rules.enter_context(self.policy.with_rules(allocation))
                wired.append(self.wiring.wire(allocation, namespace))
                undo.callback(self.wiring.remove, allocation)
            undo.pop_all()
        return wired

    async def _add_again(self, sandbox: Sandbox, namespace: PodNamespace) -> WiredSandbox | None:
        """None for a new sandbox. A known one keeps its addresses, even if this fails."""
        while allocation := self.state.allocations.get(sandbox):
            _, intact = await self.wiring.inspect(allocation, namespace)
            if self.state.allocations.get(sandbox) is not allocation:
                continue  # it was renamed or collected meanwhile
            if intact:
                return intact
            allocation = replace(allocation, netns=namespace.path, netns_cookie=namespace.cookie)
            self.state.amend(allocation)
            return self.wiring.rewire(allocation, namespace)
        return None

    def _allocation(
        self,
        request: AddRequest,
        sandbox: Sandbox,
        placement: Placement,
        cookie: int,
        addresses: tuple[Address, ...],
    ) -> Allocation:
        needs_veth = placement.branch or placement.all_cards
        return Allocation(
            sandbox=sandbox,
            address=addresses[0],
            second=addresses[1] if len(addresses) > 1 else None,
            veth=self.wiring.name_for(sandbox, request.pod, placement.branch),
            pod=request.pod,
            pod_uid=request.pod_uid,
            network=request.network,
            netns=request.netns,
            netns_cookie=cookie,
            mtu=request.mtu,
            allocated_ns=time.time_ns(),
            sticky_seconds=placement.sticky_seconds,
            pool=placement.pool,
            datapath="veth" if needs_veth else self.settings.datapath,
            branch=placement.branch,
        )
